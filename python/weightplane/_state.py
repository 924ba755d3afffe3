"""A nested state as the list of its leaves, and back."""

import collections
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from . import _values
from ._errors import UsageError
from ._memory import _adapter, _lend
from ._tables import PerRank, Table, TableBatches, TableUpdate

# A key of a dict, or a position as `("list", 3)` or `("tuple", 3)`.
Key: TypeAlias = str | int | tuple[str, int]
Keys: TypeAlias = tuple[Key, ...]


# The key that marks where in a path a `PerRank` is.
PER_RANK = "@rank"


class Shards(NamedTuple):
    """This rank's boxes of a larger tensor, each with its offsets."""

    like: Any
    shape: Sequence[int]
    boxes: list[tuple[Sequence[int], Any]]


def framework(name: str) -> Any:
    """What checkpoints need of torch or of NumPy."""
    return _adapter(name, "_state")


def name_of(path: Keys) -> str:
    return ".".join([str(key[1] if isinstance(key, tuple) else key) for key in path])


def path_of(leaf: Mapping[str, Any]) -> Keys:
    return tuple(next(iter(key.items())) if isinstance(key, dict) else key for key in leaf["path"])


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None))


def is_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__") and not _is_numpy_scalar(value)


def _is_numpy_scalar(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].generic)


def _is_numpy(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def has_data(value: object, depth: int = 0) -> bool:
    if isinstance(value, int | float | str) or depth > _values.MAX_DEPTH:
        return False
    if (
        isinstance(value, Table | TableUpdate | TableBatches | PerRank)
        or is_array(value)
        or is_stateful(value)
    ):
        return True
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return any(has_data(item, depth + 1) for item in items)


def children(value: object) -> list[tuple[Key, Any]] | None:
    """What is in `value`, if it is a container of leaves and not one itself."""
    if isinstance(value, Mapping) and value and type(value) is not collections.Counter:
        are_keys = all(type(key) is str or (type(key) is int and -(2**63) <= key < 2**63) for key in value)
        return list(value.items()) if are_keys else None
    if type(value) not in (list, tuple) or not isinstance(value, list | tuple):
        return None
    # A list of dicts is opened too, so that `param_groups` has the names that DCP gives it.
    if has_data(value) or (isinstance(value, list) and any(isinstance(item, Mapping) for item in value)):
        return [((type(value).__name__, index), item) for index, item in enumerate(value)]
    return None


def leaves(value: object, path: Keys = (), *, per_rank: bool = False) -> Iterator[tuple[Keys, Any, bool]]:
    """Each leaf under `value`, with its path and whether it is per rank."""
    if len(path) > _values.MAX_DEPTH:
        _values.check_depth(len(path), name_of(path))
    if is_array(value):
        yield path, value, per_rank
    elif isinstance(value, PerRank):
        yield from leaves(value.value, (*path, PER_RANK), per_rank=True)
    elif is_stateful(value):
        yield from leaves(getattr(value, "state_dict")(), path, per_rank=per_rank)  # noqa: B009
    elif (items := children(value)) is not None:
        for key, item in items:
            yield from leaves(item, (*path, key), per_rank=per_rank)
    else:
        yield path, value, per_rank


def nest(flat: Iterable[tuple[Keys, Any]]) -> Any:
    """The containers that have these leaves."""

    class Branch(dict[Key, Any]):
        pass

    def build(node: Any) -> Any:
        if not isinstance(node, Branch):
            return node
        positions = [key for key in node if isinstance(key, tuple)]
        if not positions or len(positions) < len(node):
            return {key[1] if isinstance(key, tuple) else key: build(item) for key, item in node.items()}
        kind, count = positions[0][0], max(index for _, index in positions) + 1
        items = [build(node.get((kind, index))) for index in range(count)]
        return tuple(items) if kind == "tuple" else items

    root = Branch()
    for path, value in flat:
        branch = root
        for key in ("", *path)[:-1]:
            # One rank's empty dict gives way to what another has in it.
            if not isinstance(branch.get(key), Branch):
                branch[key] = Branch()
            branch = branch[key]
        branch.setdefault(("", *path)[-1], value)
    return build(root.get("", {}))


class Flat:
    """Leaves as the native module takes them: their tensors are kept apart, by label."""

    def __init__(
        self, flat: Iterable[tuple[Keys, Any, bool]], files: Mapping[str, bytes] | None = None
    ) -> None:
        self.files = dict(files or {})
        self.batches: list[Any] = []
        self.tables: list[Table | TableUpdate] = []
        self._tensors: dict[str, Any] = {}
        self.leaves = [self._leaf(*leaf) for leaf in flat]

    def lend(self, writable: bool) -> tuple[dict[str, Any], dict[str, str]]:
        return _lend(self._tensors, writable=writable)

    def _leaf(self, path: Keys, value: Any, per_rank: bool) -> dict[str, Any]:
        keys = [{key[0]: key[1]} if isinstance(key, tuple) else key for key in path]
        is_table = isinstance(value, Table | TableUpdate)
        numpy = _is_numpy(next(iter(value.columns.values()), value.keys) if is_table else value)
        return {
            "path": keys,
            "rank": 0 if per_rank else None,
            "numpy": numpy,
            "entry": self._entry(name_of(path), value),
        }

    def _label(self, label: str, tensor: Any) -> str | None:
        if tensor is None:
            return None
        if label in self._tensors:
            raise UsageError(f"two entries of the state are both named {label!r}")
        self._tensors[label] = tensor
        return label

    def _entry(self, name: str, value: Any) -> dict[str, Any]:
        if is_array(value) and "torch" in sys.modules:
            value = framework("torch").local_shards(name, value) or value
        if isinstance(value, Shards):
            boxes = [
                (list(at), self._label(f"{name} (shard {index})", box))
                for index, (at, box) in enumerate(value.boxes)
            ]
            return {
                "shards": {"like": self._label(name, value.like), "shape": list(value.shape), "shards": boxes}
            }
        if is_array(value):
            return {"tensor": self._label(name, value)}
        if isinstance(value, TableBatches):
            self.batches.append(_next_batch(name, value))
            return {"batches": len(self.batches) - 1}
        if not isinstance(value, Table | TableUpdate):
            return {"value": _values.encode(value, name)}
        self.tables.append(value)
        if isinstance(value, Table):
            return {"table": {"rows": self._rows(name, value), "len": None}}
        removed = self._label(f"{name} (removed)", _as_keys(value.removed))
        return {"update": {"rows": self._rows(name, value), "removed": removed}}

    def _rows(self, name: str, table: Table | TableUpdate) -> dict[str, Any]:
        keys, columns, slots = _as_keys(table.keys), table.columns, table.rows
        if keys is None:
            keys = _numbers().row_numbers(max(map(len, columns.values()), default=0))
        if slots is not None and getattr(slots, "ndim", 0) == 0 and not isinstance(slots, list):
            count, slots = operator.index(slots), None
            if not 0 <= count <= len(keys):
                raise UsageError(f"table {name!r} has {len(keys)} keys, so {count} rows cannot be occupied")
            keys, columns = keys[:count], {column: tensor[:count] for column, tensor in columns.items()}
        return {
            "keys": self._label(f"{name} (keys)", keys),
            "columns": {
                column: self._label(f"{name} (column {column})", tensor) for column, tensor in columns.items()
            },
            "slots": self._label(f"{name} (rows)", _as_keys(slots)),
        }


def _next_batch(name: str, table: TableBatches) -> Callable[[], "Flat | None"]:
    """It is called on another thread, where torch would have another GPU and stream."""
    torch, batches = sys.modules.get("torch"), (_one_table(name, each) for each in table.batches)
    if torch is None or not torch.cuda.is_initialized():
        return functools.partial(next, batches, None)
    stream = torch.cuda.current_stream()

    def on_callers_stream() -> "Flat | None":
        # The thread ends with the call, and the batch is borrowed after this returns.
        torch.cuda.set_stream(stream)
        return next(batches, None)

    return on_callers_stream


def _one_table(name: str, batch: object) -> Flat:
    if not isinstance(batch, Table):
        raise UsageError(f"a batch of {name!r} is a {type(batch).__name__}, not a Table")
    return Flat([((name,), batch, False)])


def _as_keys(keys: Any) -> Any:
    """Lists, sets and ranges of keys, as a tensor."""
    if not isinstance(keys, list | tuple | set | frozenset | range):
        return keys
    return _numbers().int64s(list(map(operator.index, keys)))


def _numbers() -> Any:
    """A framework to make keys with."""
    return framework("torch" if "torch" in sys.modules else "numpy")
