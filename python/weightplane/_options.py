"""Keyword arguments, as the native module takes them."""

import operator
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

from ._errors import UsageError

Path: TypeAlias = str | os.PathLike[str]
Size: TypeAlias = int | str


def path(value: Path | None) -> str | None:
    return None if value is None else os.fspath(value)


def size(value: Size | None) -> str | None:
    return None if value is None else str(value)


def count(name: str, value: int | None) -> int | None:
    if value is None:
        return None
    if not hasattr(value, "__index__") or value < 0:
        raise UsageError(f"{name} must be a whole number that is not negative, not {value!r}")
    return operator.index(value)


def opening(key: str | None, config: Path | None) -> dict[str, Any]:
    return {"key": key, "config": path(config)}


def layout(
    memory: Size | Sequence[Size] | None, topology: Path | None, families: Path | None, **counts: int | None
) -> dict[str, Any]:
    sizes = str(memory).split(",") if isinstance(memory, int | str) else memory
    return {
        "memory": None if sizes is None else [size(each) for each in sizes],
        "topology": path(topology),
        "families": path(families),
        **{name: count(name, value) for name, value in counts.items()},
    }
