"""What a checkpoint's state may hold beside tensors and plain values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from ._errors import MismatchError

# A store's path, and the id of a version in it.
VersionName: TypeAlias = tuple[str, str]


class _Rows:
    def __init__(self, keys: Any, columns: Mapping[str, Any], rows: Any) -> None:
        self.keys = keys
        self.columns = dict(columns)
        self.rows = rows
        # For a tracker. The store that is given this sets the first, which says as which version it was
        # committed, and checks the second, the version that the changes are counted from.
        self._saved_as: Callable[[], VersionName | None] = lambda: None
        self._since: VersionName | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(columns={list(self.columns)})"


class Table(_Rows):
    """int64 `keys` of any value, and a row for each in every one of `columns`.

    Args:
        keys: `None` if row `i` has key `i`, as in an `nn.Embedding`. Every rank restores all of such a table.
        rows: For columns that are larger buffers: the number of occupied rows at their start, or the
            row of each key as an int64 tensor. A restore sets it to the number of rows filled.
    """

    def __init__(self, keys: Any, columns: Mapping[str, Any], rows: Any = None) -> None:
        super().__init__(keys, columns, rows)


class TableUpdate(_Rows):
    """The rows touched, and the keys `removed`, since the previous save. `rows` is as for `Table`."""

    def __init__(self, keys: Any, columns: Mapping[str, Any], removed: Any = None, rows: Any = None) -> None:
        super().__init__(keys, columns, rows)
        self.removed = removed


class TableBatches:
    """A table larger than memory, as `Table`s with different keys. They are written one by one."""

    def __init__(self, batches: Iterable[Table]) -> None:
        self.batches = batches


class PerRank:
    """Something that is meant to differ between ranks, such as a generator's or a data loader's state.

    On as many ranks as saved it, a restore gives each its own `value`. On another number there is no
    right one, so `value` raises, and `by_rank` has every saved rank's.
    """

    def __init__(self, value: Any = None) -> None:
        self._value = value
        self.by_rank: Sequence[Any] | None = None

    @property
    def value(self) -> Any:
        if self.by_rank is not None:
            raise MismatchError(
                f"this was saved on {len(self.by_rank)} ranks, not as many as now; choose from by_rank"
            )
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._value, self.by_rank = value, None

    def __repr__(self) -> str:
        return f"PerRank({self._value!r})" if self.by_rank is None else f"PerRank(by_rank={self.by_rank!r})"
