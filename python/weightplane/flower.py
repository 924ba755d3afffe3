"""A strategy for Flower's ServerApp."""

import io
import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from ._average import Aggregator, average
from ._errors import CorruptError, Error, UsageError
from ._outer import OuterOptimizer

# Flower's own arrays are `.npy` files, which have no bf16 or fp8. These are bare little-endian values.
_RAW = "weightplane.raw"


def to_record(tensors: Mapping[str, Any]) -> ArrayRecord:
    """As `ArrayRecord(tensors)`, for torch tensors or NumPy arrays of any dtype."""
    return ArrayRecord({name: _to_array(tensor) for name, tensor in tensors.items()})


def _to_array(tensor: Any) -> Array:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if not dtype.startswith(("bfloat", "float8")):
        return Array(tensor.detach().cpu().numpy() if hasattr(tensor, "detach") else np.asarray(tensor))
    shape = tuple(tensor.shape)
    if hasattr(tensor, "detach"):
        import torch

        tensor = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return Array(dtype=dtype, shape=shape, stype=_RAW, data=tensor.tobytes())


def from_record(record: ArrayRecord) -> dict[str, np.ndarray]:
    """Read-only views of a record's arrays, to give to `load_into`. bf16 and fp8 need `ml_dtypes`."""
    return {name: _view(name, array) for name, array in record.items()}


def _view(name: str, array: Array) -> np.ndarray:
    try:
        if array.stype == _RAW:
            import ml_dtypes  # noqa: F401

            return np.frombuffer(array.data, array.dtype).reshape(array.shape)
        # `Array.numpy` would copy.
        header = io.BytesIO(array.data)
        if np.lib.format.read_magic(header) != (1, 0):
            return array.numpy()
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(header)
        values = np.frombuffer(array.data, dtype, math.prod(shape), header.tell())
        return values.reshape(shape, order="F" if is_fortran else "C")
    except (TypeError, ValueError) as error:
        raise CorruptError(f"cannot read array {name!r}: {error}") from error


class Strategy(FedAvg):
    """FedAvg that keeps dtypes, matches arrays by name, and logs and leaves out a client that is unsound.

    Args:
        rule, trim: As for `wp.average`. Only the mean is weighted.
        clip: Scale down each client's diff to at most this L2 norm, for the mean.
        optimizer: Steps the global weights towards the average.
        options: Those of Flower's `FedAvg`.
    """

    def __init__(
        self,
        rule: Literal["mean", "median", "trimmed"] = "mean",
        *,
        trim: float | None = None,
        clip: float | None = None,
        optimizer: OuterOptimizer | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if clip is not None and rule != "mean":
            raise UsageError("only the mean clips")
        # Bad settings should not cost a round of training.
        average([{"w": np.zeros(1)}], rule=rule, trim=trim)
        Aggregator(clip=clip)
        self.rule, self.trim, self.clip, self.optimizer = rule, trim, clip, optimizer
        self._current: dict[str, np.ndarray] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._current = from_record(arrays)
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        total, accepted = Aggregator(self._current or None, clip=self.clip), []
        # Replies come in any order, and the last bit of a sum depends on it.
        for reply in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
            try:
                accepted.append((self._accept(reply, total), reply.content))
            except Error as error:
                logging.getLogger("flwr").error("left out node %s: %s", reply.metadata.src_node_id, error)
        if not accepted:
            return None, None
        models, contents = zip(*accepted, strict=True)
        metrics = [next(iter(content.metric_records.values())) for content in contents]
        has_weight = any(each[self.weighted_by_key] for each in metrics)
        if self.rule == "mean" and not has_weight:
            logging.getLogger("flwr").error("no reply has a %s above 0", self.weighted_by_key)
            return None, None
        result = total.result() if self.rule == "mean" else average(models, rule=self.rule, trim=self.trim)
        if self.optimizer:
            result = self.optimizer.step(self._current, result)
        # Flower's mean of metrics counts a missing one as 0, and fails on lists of other lengths.
        forms = {frozenset((key, np.shape(value)) for key, value in each.items()) for each in metrics}
        if len(forms) > 1 or not has_weight:
            logging.getLogger("flwr").error("left out the metrics, which differ in form or have no weight")
            return to_record(result), None
        return to_record(result), self.train_metrics_aggr_fn(list(contents), self.weighted_by_key)

    def _accept(self, reply: Message, total: Aggregator) -> dict[str, np.ndarray]:
        if reply.has_error():
            raise UsageError(reply.error.reason)
        arrays, metrics = (
            list(reply.content.array_records.values()),
            list(reply.content.metric_records.values()),
        )
        weight = metrics[0].get(self.weighted_by_key) if len(metrics) == 1 else None
        if len(arrays) != 1 or not isinstance(weight, int | float):
            raise UsageError(
                f"a reply needs one ArrayRecord, and one MetricRecord with {self.weighted_by_key!r}"
            )
        if not 0 <= weight < math.inf:
            raise UsageError(f"its {self.weighted_by_key} is {weight}")
        model = from_record(arrays[0])
        # At weight 0 a client is only checked.
        total.add(model, weight if self.rule == "mean" else 0, name=str(reply.metadata.src_node_id))
        return model
