"""Two clients and two rounds under Flower, first with its own FedAvg and then with ours."""

import numpy as np
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import weightplane as wp
from weightplane.flower import Strategy, from_record, to_record

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    site, arrays = context.node_config["site"], from_record(message.content["arrays"])
    trained = {name: array + (site - array) / (2 + site) for name, array in arrays.items()}
    content = {"arrays": to_record(trained), "metrics": MetricRecord({"num-examples": 1 + 2 * site})}
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid, context):
    start = to_record({"w": np.linspace(-1, 1, 1000, dtype=np.float32)})
    for name, strategy in [("stock", FedAvg), ("ours", Strategy)]:
        result = strategy(fraction_evaluate=0).start(grid, start, num_rounds=2)
        wp.save(from_record(result.arrays), f"{context.run_config['folder']}/{name}.safetensors")
