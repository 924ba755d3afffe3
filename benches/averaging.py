"""Averages and diffs, beside NVFlare, Flower, torch and NumPy."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from harness import Bench, Work, call, command

import weightplane as wp

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
Model = dict[str, torch.Tensor]


def made(clients: int, tensors: int, elements: int, dtype: torch.dtype) -> list[Model]:
    return [
        {f"t{index}": torch.randn(elements).to(dtype) for index in range(tensors)} for _ in range(clients)
    ]


def in_torch(models: list[Model], weights: list[int]) -> Model:
    result, total = {}, sum(weights)
    for name, first in models[0].items():
        mean = first.float() * (weights[0] / total)
        for model, weight in zip(models[1:], weights[1:], strict=True):
            mean.add_(model[name], alpha=weight / total)
        result[name] = mean.to(first.dtype)
    return result


def in_nvflare(models: list[Model], weights: list[int]) -> Any:
    from nvflare.app_common.aggregators.weighted_aggregation_helper import WeightedAggregationHelper

    helper = WeightedAggregationHelper()
    for site, (model, weight) in enumerate(zip(models, weights, strict=True)):
        helper.add(model, float(weight), str(site), 0)
    return helper.get_result()


def in_aggregator(models: list[Model], weights: list[int]) -> Model:
    total = wp.Aggregator()
    for model, weight in zip(models, weights, strict=True):
        total.add(model, weight)
    return total.result()


def strategies(models: list[Model], weights: list[int]) -> Callable[[str], Work]:
    """Times Flower's strategy of a name, or ours for the name of a rule, on the same replies."""
    import logging

    from flwr.app import Message, Metadata, MetricRecord, RecordDict
    from flwr.serverapp import strategy

    from weightplane.flower import Strategy, to_record

    logging.getLogger("flwr").setLevel(logging.ERROR)
    records = [to_record(model) for model in models]

    def work(name: Any) -> Work:
        def run() -> object:
            # Some of Flower's strategies empty the records that they are given.
            contents = [
                RecordDict(
                    {"arrays": type(record)(dict(record)), "metrics": MetricRecord({"num-examples": weight})}
                )
                for record, weight in zip(records, weights, strict=True)
            ]
            message: Any = Message
            metadata = Metadata(0, "", 1, 0, "", "", time.time(), 60, "train")
            chosen = Strategy(name) if name.islower() else getattr(strategy, name)()
            return chosen.aggregate_train(1, [message(content=each, metadata=metadata) for each in contents])

        return call(run)

    return work


def one_shape(bench: Bench, clients: int, tensors: int, elements: int, dtype: torch.dtype) -> None:
    models, weights = made(clients, tensors, elements, dtype), list(range(1, clients + 1))
    label = f"{clients} x {tensors * elements / 1e6:g}M in {tensors} tensors, {str(dtype)[6:]}"
    flower = strategies(models, weights) if dtype == torch.float32 else None
    nvflare = {"NVFlare": call(lambda: in_nvflare(models, weights))}
    peers = nvflare | {"torch loop": call(lambda: in_torch(models, weights))}
    peers |= {"Flower": flower("FedAvg")} if flower else {}
    bench.compare(f"Mean, {label}", call(lambda: wp.average(models, weights)), peers)
    if flower and (clients, tensors) == (8, 50):
        bench.compare("The same by `Aggregator`", call(lambda: in_aggregator(models, weights)), nvflare)
        bench.compare("The same by the Flower strategy", flower("mean"), {"Flower": flower("FedAvg")})
    if flower:
        once = Bench(bench.folder, 2, bench.gigabytes)
        once.compare(
            f"Median, {label}",
            call(lambda: wp.average(models, rule="median")),
            {"Flower": flower("FedMedian")},
        )
        trimmed = call(lambda: wp.average(models, rule="trimmed"))
        once.compare(f"Trimmed mean, {label}", trimmed, {"Flower": flower("FedTrimmedAvg")})


def averages(bench: Bench) -> None:
    one_shape(bench, 8, 50, 10**6, torch.float32)
    one_shape(bench, 8, 50, 10**6, torch.bfloat16)
    for clients, tensors, elements in [
        (3, 20, 250_001),
        (33, 20, 100_001),
        (200, 20, 25_001),
        (8, 10_000, 100),
    ]:
        one_shape(bench, clients, tensors, elements, torch.float32)


def diffs(bench: Bench) -> None:
    import numpy as np

    models = made(8, 50, 10**6, torch.float32)
    local, reference = ({name: each.numpy() for name, each in model.items()} for model in models[:2])

    def in_numpy() -> object:
        update = {name: local[name] - reference[name] for name in reference}
        return update, any(np.isnan(each).any() for each in update.values())

    bench.compare("Diff of 50M, checked", call(lambda: wp.diff(local, reference)), {"NumPy": call(in_numpy)})
    files, output = (
        [bench.folder / f"client{index}.safetensors" for index in range(8)],
        bench.outputs / "o.safetensors",
    )
    for model, file in zip(models, files, strict=True):
        wp.save(model, file, force=True)

    def script(paths: list[Any]) -> Work:
        from harness import sync
        from safetensors.torch import load_file, save_file

        def run() -> None:
            save_file(in_torch([load_file(path) for path in paths], [1] * len(paths)), output)
            sync(output)

        return call(run)

    for paths in (files, files * 25):
        ours, peers = command("average", *paths, "-o", output), {"safetensors + torch": script(paths)}
        bench.compare(f"`average` of {len(paths)} files of 200 MB, synced", ours, peers, files)


SUITES: list[Callable[[Bench], None]] = [averages, diffs]
