"""Arrays and settings, as the native module takes and gives them."""

import functools
import importlib.util
import numbers
import operator
import os
import sys
from collections.abc import Iterable
from typing import Any

from .._errors import UsageError
from .._memory import _adapter, _lend, _like
from .._options import count


def whole(name: str, value: int) -> int:
    if value is None or (checked := count(name, value)) is None or checked >= 1 << 63:
        raise UsageError(f"{name} must be a whole number below 2**63, not {value!r}")
    return checked


def real(name: str, value: float | None) -> float | None:
    if value is not None and not isinstance(value, numbers.Real):
        raise UsageError(f"{name} must be a number, not {value!r}")
    return None if value is None else float(value)


def cluster(
    gpus: int, slots: int, nodes: int | None, groups: int | None, dead: Iterable[int]
) -> dict[str, Any]:
    if groups is not None and nodes is None:
        raise UsageError("groups keeps runs of experts on one node each; give nodes too, or leave groups out")
    given = dead.tolist() if hasattr(dead, "tolist") else dead
    if not isinstance(given, Iterable):
        raise UsageError(f"dead must list the numbers of GPUs, not be {dead!r}")
    listed = list(given)
    if any(isinstance(each, bool) for each in listed):
        raise UsageError("dead must list the numbers of GPUs, not a flag for each")
    return {
        "gpus": whole("gpus", gpus),
        "slots": whole("slots", slots),
        "nodes": None if nodes is None else whole("nodes", nodes),
        "groups": None if groups is None else whole("groups", groups),
        "dead": [whole("a dead GPU", gpu) for gpu in listed],
    }


def policy(
    decay: float, updates_per_iteration: int, warmup: int, tolerance: float | None, noise: float | None
) -> dict[str, Any]:
    return {
        "decay": real("decay", decay),
        "updates_per_iteration": whole("updates_per_iteration", updates_per_iteration),
        "warmup": whole("warmup", warmup),
        "tolerance": real("tolerance", tolerance),
        "noise": real("noise", noise),
    }


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def framework_of(value: object) -> str:
    """Results are torch tensors where the input was one, or where there is no NumPy."""
    torch = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(value, torch.Tensor)
    return (
        "torch"
        if is_torch or ("numpy" not in sys.modules and not importlib.util.find_spec("numpy"))
        else "numpy"
    )


# Routing is too quick to make an example each time.
like = functools.cache(_like)


def adopt(exported: Any, framework: str) -> Any:
    return exported if framework == "torch" else _adapter("numpy").adopt({"": exported})[""]


def as_array(values: Any, framework: str) -> Any:
    _adapter(framework)
    return sys.modules[framework].asarray(values, device="cpu")


def lend(name: str, value: Any) -> object:
    """An array, or nested lists of numbers."""
    if isinstance(value, list | tuple | range):
        try:
            value = as_array(value, framework_of(value))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{name} must be rows of numbers, all of one length") from error
    return _lend({name: value}, writable=False)


def loads(value: Any, first_layer: int | None = None) -> object:
    paths = [value] if is_path(value) else value
    are_paths = isinstance(paths, list | tuple) and paths and all(map(is_path, paths))
    source = [os.fspath(each) for each in paths] if are_paths else lend("loads", value)
    return source, None if first_layer is None else whole("first_layer", first_layer)


def row(value: Any) -> list[int]:
    try:
        ids = [operator.index(each) for each in (value.tolist() if hasattr(value, "tolist") else value)]
    except TypeError as error:
        raise UsageError("a table is made from one row of a placement, which has whole numbers") from error
    return [max(-1, min(each, 1 << 30)) for each in ids]
