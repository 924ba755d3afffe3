"""Two clients and two rounds in NVFlare's simulator: `nvflare_job.py FOLDER`."""

import sys
from pathlib import Path

from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.client.config import ExchangeFormat
from nvflare.recipe import SimEnv
from task import Net

from weightplane.nvflare import ModelAggregator

if __name__ == "__main__":
    recipe = FedAvgRecipe(
        name="job",
        model=Net(),
        min_clients=2,
        num_rounds=2,
        train_script=str(Path(__file__).with_name("nvflare_client.py")),
        aggregator=ModelAggregator(aggregation_weights={"site-1": 2}),
        server_expected_format=ExchangeFormat.PYTORCH,
    )
    recipe.execute(SimEnv(num_clients=2, workspace_root=sys.argv[1]))
