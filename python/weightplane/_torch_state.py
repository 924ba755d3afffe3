"""What checkpoints need to know of torch's sharded tensors, modules and optimizers."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ._errors import UnsupportedError
from ._state import Shards


def int64s(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def row_numbers(count: int) -> torch.Tensor:
    return torch.arange(count, device="cpu")


def is_optimizer(value: object) -> bool:
    return isinstance(value, torch.optim.Optimizer)


def is_module(value: object) -> bool:
    return isinstance(value, torch.nn.Module)


def _is_a(value: object, module: str, name: str) -> bool:
    # A module that is not imported has made no instances, and these are slow to import.
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_dtensor(value: object) -> bool:
    return _is_a(value, "torch.distributed.tensor", "DTensor")


def local_shards(name: str, tensor: Any) -> Shards | None:
    """This rank's part of a DTensor or ShardedTensor. `None` for any other."""
    if type(tensor) is torch.Tensor:
        return None
    if is_dtensor(tensor):
        _check_is_box(name, tensor)
        is_member = tensor.device_mesh.get_coordinate() is not None
        boxes = [(tensor.__create_chunk_list__()[0].offsets, tensor._local_tensor)] if is_member else []
    elif _is_a(tensor, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
        boxes = [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
    else:
        return None
    return Shards(torch.empty(0, dtype=tensor.dtype, device="cpu"), tensor.size(), boxes)


def _check_is_box(name: str, tensor: Any) -> None:
    placements = tensor.placements
    for index, placement in enumerate(placements):
        # FSDP2 over TP is strided by just what the later axes of the mesh cut, which leaves a box.
        later = [
            axis
            for axis in range(index + 1, len(placements))
            if getattr(placements[axis], "dim", -1) == getattr(placement, "dim", None)
        ]
        stride = getattr(placement, "split_factor", None)
        if placement.is_partial() or stride not in (None, 1, math.prod(map(tensor.device_mesh.size, later))):
            raise UnsupportedError(
                f"tensor {name!r} is placed as {placement}; redistribute it to Shard or Replicate"
            )


def new_tensor(dtype_name: str, shape: Sequence[int]) -> torch.Tensor:
    if not hasattr(torch, dtype_name):
        raise UnsupportedError(f"torch has no {dtype_name}")
    return torch.empty(shape, dtype=getattr(torch, dtype_name), device="cpu")
