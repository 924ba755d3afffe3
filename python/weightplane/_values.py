"""Plain values as JSON, so that nothing is pickled. What JSON lacks is `{"$": TYPE, "v": VALUE}`."""

import base64
import collections
import enum
import importlib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from ._errors import CorruptError, UsageError

MAX_DEPTH = 100


def encode(value: object, name: str) -> str:
    return json.dumps(_to_json(value, name, 0), separators=(",", ":"))


def decode(text: str) -> Any:
    try:
        return json.loads(text, object_hook=lambda it: _DECODERS[it["$"]](it["v"]) if "$" in it else it)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise CorruptError(f"a stored value cannot be read: {error!r}") from error


def check_depth(depth: int, name: str) -> None:
    if depth > MAX_DEPTH:
        raise UsageError(f"{name[:80]!r} is nested more than {MAX_DEPTH} deep, or holds itself")


def _to_json(value: Any, name: str, depth: int) -> Any:
    check_depth(depth, name)

    def inner(item: object) -> Any:
        return _to_json(item, name, depth + 1)

    def tagged(kind: str, payload: object) -> dict[str, Any]:
        return {"$": kind, "v": payload}

    kind = type(value)
    if kind.__module__ == "numpy" and getattr(value, "shape", None) == () and value.dtype.kind in "biufc":
        return tagged("numpy", [value.dtype.str, value.tobytes().hex()])
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device", "Size"):
        return tagged(f"torch.{kind.__name__}", list(value) if kind.__name__ == "Size" else str(value))
    if isinstance(value, float) and not math.isfinite(value):
        return tagged("float", repr(value))
    if value is None or (isinstance(value, int | float | str) and not isinstance(value, enum.Enum)):
        return value
    if kind is list:
        return [inner(item) for item in value]
    if kind is tuple:
        return tagged("tuple", [inner(item) for item in value])
    if kind in (set, frozenset):
        return tagged(kind.__name__, sorted(map(inner, value), key=json.dumps))
    if kind is bytes:
        return tagged("bytes", base64.b64encode(value).decode())
    if kind is complex:
        return tagged("complex", [inner(value.real), inner(value.imag)])
    if isinstance(value, Mapping):
        if kind is not collections.Counter and all(type(key) is str and key != "$" for key in value):
            return {key: inner(item) for key, item in value.items()}
        pairs = [[inner(key), inner(item)] for key, item in value.items()]
        return tagged("Counter" if kind is collections.Counter else "dict", pairs)
    raise UsageError(
        f"{name!r} holds a {kind.__qualname__}, which a checkpoint cannot hold, since nothing is pickled; "
        "give numbers, text, bytes, lists, tuples, sets or dicts"
    )


def _torch_dtype(name: str) -> object:
    torch = importlib.import_module("torch")
    return {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}[name]


_DECODERS: dict[str, Callable[[Any], object]] = {
    "float": float,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "bytes": base64.b64decode,
    "complex": lambda parts: complex(*parts),
    "dict": dict,
    "Counter": lambda pairs: collections.Counter(dict(pairs)),
    "numpy": lambda parts: importlib.import_module("numpy").frombuffer(bytes.fromhex(parts[1]), parts[0])[0],
    "torch.dtype": _torch_dtype,
    "torch.device": lambda name: importlib.import_module("torch").device(name),
    "torch.Size": lambda extents: importlib.import_module("torch").Size(extents),
}
