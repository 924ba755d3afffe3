"""Routing."""

from typing import Any

from .. import _native
from .._memory import _device_of
from . import _arguments


class Table:
    """Where each expert of one layer is, from that layer's `row` of a placement.

    The int32 arrays are those of TensorRT-LLM's kernel: expert `e` is in the slots
    `slots[starts[e] : starts[e] + counts[e]]`, ascending.
    """

    def __init__(self, row: Any, experts: int) -> None:
        self._native = _native.experts.Table(_arguments.row(row), _arguments.whole("experts", experts))
        framework = _arguments.framework_of(row)
        arrays = self._native.arrays(_arguments.like(framework))
        self.counts, self.starts, self.slots = (_arguments.adopt(each, framework) for each in arrays)

    def route(self, picks: Any, rank: int = 0) -> Any:
        """The slot for each of `picks`, in their shape and dtype.

        The k-th pick of an expert goes to its replica `(k + rank) % replicas`. A pick that is no expert's
        number gets the number of slots.
        """
        framework, lent = _arguments.framework_of(picks), _arguments.lend("picks", picks)
        like = _arguments.like(framework, _device_of(picks))
        slots = self._native.route(lent, _arguments.whole("rank", rank), like)
        return _arguments.adopt(slots, framework)
