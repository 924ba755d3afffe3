"""The planner as a policy of vLLM 0.36's load balancer."""

import torch
from vllm.distributed.eplb.policy import EPLB_POLICIES, AbstractEplbPolicy, EplbStats

from ._engines import replan


class WeightplanePolicy(AbstractEplbPolicy):  # type: ignore[misc]
    """Plans from the old placement. It keeps no state, since vLLM pickles it into a subprocess."""

    def __init__(self, *, tolerance: float | None = None, budget: int | None = None) -> None:
        self.tolerance, self.budget = tolerance, budget

    def rebalance_experts(
        self, stats: EplbStats, old_global_expert_indices: torch.Tensor | None = None
    ) -> torch.Tensor:
        return replan(
            stats.global_expert_load_window,
            old_global_expert_indices,
            gpus=stats.num_gpus,
            slots=stats.num_replicas,
            nodes=stats.num_nodes,
            groups=stats.num_groups,
            tolerance=self.tolerance,
            budget=self.budget,
        )


def install() -> None:
    """Take the place of the default policy in this process. vLLM accepts no other name on CUDA or ROCm."""
    EPLB_POLICIES["default"] = WeightplanePolicy
