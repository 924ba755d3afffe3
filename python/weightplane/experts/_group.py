"""The one thing that balancing needs from a group of ranks: a sum of integers."""

import sys
from array import array
from collections.abc import Iterable
from typing import Any

from .._errors import UsageError
from .._group import Group
from .._memory import _adapter
from .._ranks import _distributed, place
from ._arguments import framework_of


class Ranks:
    """A `wp.Group`, a torch process group, or with None torch's default group or else this process alone."""

    rank: int
    size: int

    def __init__(self, group: Any) -> None:
        self._group = group
        self._is_torch, torch = not isinstance(group, Group), _distributed()
        if self._is_torch and group is not None and not (torch and isinstance(group, torch.ProcessGroup)):
            raise UsageError(
                f"group must be a wp.Group or a torch process group that has this rank, not {group!r}"
            )
        self.rank, self.size = place(group) if self._is_torch else (group.rank, group.size)

    def sum_in_place(self, values: bytearray) -> None:
        """Add up 64-bit integers."""
        if self.size == 1:
            return
        if not self._is_torch:
            _adapter(framework := framework_of(None))
            module = sys.modules[framework]
            self._group.all_reduce(module.frombuffer(values, dtype=module.int64))
            return
        torch = sys.modules["torch"]
        on_host = torch.frombuffer(values, dtype=torch.int64)
        # NCCL takes only device memory.
        summed = on_host.to(torch.distributed.distributed_c10d._get_object_coll_device(self._group))
        torch.distributed.all_reduce(summed, group=self._group)
        on_host.copy_(summed)

    def sum(self, values: Iterable[int]) -> list[int]:
        packed = bytearray(array("q", values))
        self.sum_in_place(packed)
        return array("q", packed).tolist()
