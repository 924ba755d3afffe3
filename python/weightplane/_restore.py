"""Gives a version's leaves back in new containers like those that they came from."""

from typing import Any

from . import _native, _values
from ._memory import _like
from ._state import (
    PER_RANK,
    Keys,
    framework,
    nest,
    path_of,
)
from ._tables import PerRank, Table


def like_for(wanted: str | None, listed: list[dict[str, Any]]) -> object | None:
    """A torch tensor, if any of `listed` is to be one."""
    needs_torch = any(not leaf["numpy"] and leaf["value"] is None for leaf in listed)
    if wanted is None and not needs_torch:
        return None
    like: object | None = _like(wanted or "torch")
    return like


def decode(
    exported: tuple[list[dict[str, Any]], dict[str, Any], dict[str, Any]],
) -> list[tuple[dict[str, Any], Any]]:
    """Each exported leaf, with its value."""
    flat, tensors, arrays = exported
    tensors |= framework("numpy").adopt(arrays) if arrays else {}

    def value(entry: dict[str, Any]) -> Any:
        if "value" in entry:
            return _values.decode(entry["value"])
        if "tensor" in entry:
            return tensors[entry["tensor"]]
        rows, count = entry["table"]["rows"], entry["table"]["len"]
        keys, columns = (
            tensors[rows["keys"]],
            {name: tensors[label] for name, label in rows["columns"].items()},
        )
        return Table(keys, columns, rows=None if count == len(keys) else count)

    return [(leaf, value(leaf["entry"])) for leaf in flat]


def load(version: _native.Version, restore: dict[str, Any], wanted: str | None) -> Any:
    like = like_for(wanted, version.select(restore))
    flat: list[tuple[Keys, Any]] = []
    per_rank: dict[Keys, dict[int, list[tuple[Keys, Any]]]] = {}
    for leaf, value in decode(version.load(restore, like, wanted == "torch")):
        path = path_of(leaf)
        if leaf["rank"] is None:
            flat.append((path, value))
            continue
        start = path.index(PER_RANK) if PER_RANK in path else len(path)
        if path[:start] not in per_rank:
            flat.append((path[:start], PerRank()))
        per_rank.setdefault(path[:start], {}).setdefault(leaf["rank"], []).append((path[start + 1 :], value))
    for path, wrapper in flat:
        if isinstance(wrapper, PerRank):
            values = {rank: nest(own) for rank, own in per_rank[path].items()}
            if restore["rank_and_world"][1] == version.world:
                (wrapper.value,) = values.values()
            else:
                wrapper.by_rank = [values.get(rank) for rank in range(version.world)]
    return nest(flat)
