"""Keeps a replica up to date with a store."""

import time
from collections.abc import Mapping
from typing import Any

from . import _native, reports
from ._errors import NotFoundError, PartialWrite, UsageError
from ._filling import Filling
from ._group import Group
from ._state import Flat, is_stateful


class Follower:
    """What `Checkpoints.follow` returns. It has no thread: the target changes only inside `poll`.

    Attributes:
        last: What the last poll that reached a step did.
    """

    def __init__(self, native: Any, into: object, restore: dict[str, Any], group: Group | None) -> None:
        if not (is_stateful(into) or (isinstance(into, Mapping) and into)):
            raise UsageError(f"into must be a module, or a dict of what to follow; not {into!r:.80}")
        if group is not None and not isinstance(group, Group):
            raise UsageError(f"group must be a wp.Group, not a {type(group).__name__}")
        self._native, self._into, self._restore, self._group = native, into, restore, group
        # The target's memory is known by its addresses, which nothing else may get meanwhile.
        self._filled: Flat | None = None
        self.last: reports.Followed | None = None

    @property
    def step(self) -> int | None:
        """The step that the target has. `None` before the first, and after `PartialWrite`."""
        step: int | None = self._native.step
        return step

    def poll(self) -> int | None:
        """Bring the target to the latest step, and return that. `None` if there is nothing new.

        Call it between two forward passes. A failure leaves the target as it was, unless it is
        `PartialWrite`; the next poll then reads everything again.
        """
        followed: reports.Followed | None = self._native.poll(self._group, self._fill)
        self.last = followed or self.last
        return followed["step"] if followed else None

    def wait(self, step: int, *, timeout: float = 300, interval: float = 0.05) -> int:
        """Poll every `interval` seconds until the target has `step` or a later one, and return that."""
        deadline = time.monotonic() + timeout
        while True:
            self.poll()
            if (reached := self.step) is not None and reached >= step:
                return reached
            if time.monotonic() >= deadline:
                raise NotFoundError(
                    f"step {step} did not come within {timeout} s; the target has step {reached}"
                )
            time.sleep(interval)

    def _fill(self, version: _native.Version) -> None:
        def load_into(flat: Flat, restore: dict[str, Any]) -> Any:
            outcomes = self._native.fill(version, flat, restore)
            self._filled = flat
            return outcomes

        filling = Filling(version, self._restore, load_into)
        # A model alone stands for the entry `model` of a state that has more.
        names = self._into if isinstance(self._into, Mapping) else ()
        is_model = filling.has_entry("model", nested=True) and not any(map(filling.has_entry, names))
        before = self._filled
        try:
            filling.run({"model": self._into} if is_model else self._into)
        except Exception as error:
            if self._filled is before:
                raise
            raise PartialWrite(f"the step was read, but the target did not take it: {error}") from error
