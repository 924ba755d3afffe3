"""Collects the rows of a table that change between saves."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ._errors import UsageError
from ._tables import Table, TableUpdate, VersionName

# Reported ids are reduced to distinct ones when this many more have come.
_SLACK = 1 << 20


class RowTracker:
    """Makes `TableUpdate`s from an `nn.Embedding` or `nn.EmbeddingBag`, or from ids that you report.

    An embedding's rows count as touched when an optimizer steps with a gradient for them or, if none
    does, when they are looked up in training. An optimizer that also moves other rows, through momentum
    or weight decay, touches them all. Keys are forgotten only once a save of them has been committed.
    """

    def __init__(self, embedding: Any = None) -> None:
        import numpy

        self._np = numpy
        # Keys, and whether each was removed, oldest first.
        self._log: list[tuple[Any, Any]] = []
        self._logged, self._limit = 0, _SLACK
        self._issued: tuple[Table | TableUpdate, Any, Any] | None = None
        self._since: VersionName | None = None
        self._watch: Any = None
        self._unhook: Callable[[], None] = lambda: None
        if embedding is not None:
            from ._torch_training import RowWatch

            self._watch = RowWatch(embedding, weakref.WeakMethod(self.touch))
            self._unhook = weakref.finalize(self, self._watch.close)

    def touch(self, ids: Any) -> None:
        """Note that the rows of `ids`, of any shape, were changed or added."""
        self._add(ids, removed=False)

    def remove(self, ids: Any) -> None:
        """Note that `ids` were evicted."""
        self._add(ids, removed=True)

    def table(self, columns: Mapping[str, Any], keys: Any = None, rows: Any = None) -> Table:
        """The whole table, for a base. Without `keys`, row `i` has key `i`."""
        table = Table(keys, columns, rows)
        self._issued = table, *self._take()
        return table

    def update(self, columns: Mapping[str, Any], rows: Callable[[Any], Any] | None = None) -> TableUpdate:
        """What has changed since the last save. `columns` are the whole buffers, and are not copied.

        `rows` maps a tensor of keys to their rows in the buffers. Without it, key `i` is in row `i`.
        """
        keys, is_removed = self._take()
        touched, removed = self._like(columns, keys[~is_removed]), self._like(columns, keys[is_removed])
        update = TableUpdate(touched, columns, removed=removed, rows=rows(touched) if rows else touched)
        update._since = self._since
        self._issued = update, keys, is_removed
        return update

    def clear(self) -> None:
        """Forget all keys, as after going back to an earlier step."""
        self._log, self._logged, self._issued, self._since = [], 0, None, None

    def close(self) -> None:
        """Stop watching the embedding."""
        self._unhook()

    def _add(self, ids: Any, *, removed: bool) -> None:
        ids = self._np.asarray(
            ids.detach().cpu() if hasattr(ids, "detach") else [*ids] if isinstance(ids, set) else ids
        )
        if ids.size and ids.dtype.kind not in "iu":
            raise UsageError(f"ids must be integers, not {ids.dtype}")
        self._log.append((ids.astype(self._np.int64).ravel(), self._np.full(ids.size, removed)))
        self._logged += ids.size + 64
        if self._logged > self._limit:
            self._log = [self._latest(self._log)]
            self._logged = len(self._log[0][0])
            self._limit = 2 * self._logged + _SLACK

    def _take(self) -> tuple[Any, Any]:
        """All that has not been committed."""
        if self._watch:
            self._watch.flush()
        saved_as = self._issued[0]._saved_as() if self._issued else None
        latest = self._latest(([self._issued[1:]] if self._issued and not saved_as else []) + self._log)
        since = saved_as or self._since
        self.clear()
        self._since = since
        return latest

    def _latest(self, log: list[tuple[Any, Any]]) -> tuple[Any, Any]:
        np = self._np
        keys = np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in log)])
        is_removed = np.concatenate([np.empty(0, bool), *(flags for _, flags in log)])
        distinct, last = np.unique(keys[::-1], return_index=True)
        return distinct, is_removed[::-1][last]

    def _like(self, columns: Mapping[str, Any], keys: Any) -> Any:
        """`keys` in the framework of `columns`."""
        if all(isinstance(column, self._np.ndarray) for column in columns.values()):
            return keys
        import torch

        return torch.from_numpy(keys)
