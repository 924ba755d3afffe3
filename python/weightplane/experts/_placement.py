"""Placements, and their files."""

import os
import struct
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from .. import _native
from .._options import Path
from . import _arguments

Source = Literal["same_node", "other_node", "host"]
_SOURCES: tuple[Source, ...] = ("same_node", "other_node", "host")


class Move(NamedTuple):
    """One expert to copy into one slot. `layer` is a row of the placement.

    `source_slot` and `source_gpu` are in the old placement, and None for the host. Another move may
    overwrite that slot, so read a layer's sources before writing its slots.
    """

    layer: int
    expert: int
    slot: int
    gpu: int
    source: Source
    source_slot: int | None
    source_gpu: int | None


@dataclass(frozen=True, eq=False)
class Placement:
    """The expert in each slot, and how well that serves the loads that it was planned for."""

    slots: Any
    """int64 `[layers, slots]`. The slots of dead GPUs hold -1."""
    gpus: int | None = None
    layer_ids: list[int] | None = field(default=None, repr=False)
    """Each row's index among the model's layers, if that is known."""
    imbalance: float = float("nan")
    """The top GPU load over the mean, averaged over the layers with any load. NaN if read from a file."""
    layer_imbalance: list[float] = field(default_factory=list, repr=False)
    previous_imbalance: float | None = None
    """That of `current`, if it was given and has every expert on a live GPU."""
    by_node: bool = False
    """Whether the plan kept each group on one node."""
    packed_moves: bytes = field(default=b"", repr=False)

    @cached_property
    def moves(self) -> list[Move]:
        """The copies that lead here from `current`; none if that was not given."""
        return [
            Move(layer, expert, slot, gpu, _SOURCES[source], *(None if at < 0 else at for at in place))
            for layer, expert, slot, gpu, source, *place in struct.iter_unpack("7q", self.packed_moves)
        ]

    @property
    def copied(self) -> float:
        """The moves, as a share of all slots."""
        layers, slots = self.slots.shape
        return float(len(self.moves) / (layers * slots))

    def save(
        self,
        path: Path,
        *,
        format: Literal["json", "tensorrt-llm", "sglang"] | None = None,
        force: bool = False,
    ) -> None:
        """Write the slots. With no `format`, `.yaml` and `.yml` are TensorRT-LLM's, and all else ours."""
        _native.experts.save(lend(self), os.fspath(path), format, force)


def read_placement(path: Path, *, framework: Literal["numpy", "torch"] = "numpy") -> Placement:
    """Read our JSON, TensorRT-LLM's YAML or SGLang's JSON."""
    return adopt(_native.experts.read_placement(os.fspath(path), _arguments.like(framework)), framework)


def adopt(fields: dict[str, Any], framework: str) -> Placement:
    return Placement(**fields | {"slots": _arguments.adopt(fields["slots"], framework)})


def lend(placement: Any) -> object | None:
    """A `Placement`, an array of slots or a file, as the native module takes it."""
    if placement is None:
        return None
    if _arguments.is_path(placement):
        return str(os.fspath(placement))
    if not isinstance(placement, Placement):
        placement = Placement(placement)
    return _arguments.lend("placement", placement.slots), placement.layer_ids, placement.gpus
