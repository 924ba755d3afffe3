"""The ways to give a model to compute with, and the kind of tensor that comes back."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from ._errors import UsageError
from ._memory import HasStateDict, _adapter, _as_dict, _device_of, _lend
from ._options import Path

Weights: TypeAlias = Mapping[str, Any] | HasStateDict | Path
Framework: TypeAlias = Literal["torch", "numpy"]
_MAX_DEPTH = 32


def flat(state: Mapping[str, Any] | HasStateDict, depth: int = 0) -> dict[str, Any]:
    """The tensors of nested dicts, under names such as `outer.inner`."""
    tensors = _as_dict(state)
    if not any(issubclass(kind, Mapping) for kind in set(map(type, tensors.values()))):
        return tensors
    if depth == _MAX_DEPTH:
        raise UsageError(f"the weights are nested over {_MAX_DEPTH} deep, or hold themselves")
    flattened = {}
    for outer, value in tensors.items():
        inner = flat(value, depth + 1) if isinstance(value, Mapping) else {None: value}
        for part, tensor in inner.items():
            if (name := outer if part is None else f"{outer}.{part}") in flattened:
                raise UsageError(f"two tensors are both named {name!r}")
            flattened[name] = tensor
    return flattened


class Given(NamedTuple):
    """A model as the native module takes it."""

    native: object
    #: None for a file.
    framework: Framework | None
    device: object = "cpu"

    @classmethod
    def of(cls, weights: Weights) -> "Given":
        if isinstance(weights, str | os.PathLike):
            return cls(os.fspath(weights), None)
        tensors, torch = flat(weights), sys.modules.get("torch")
        first = next(iter(tensors.values()), None)
        is_torch = torch is not None and isinstance(first, torch.Tensor)
        return cls(_lend(tensors, writable=False), "torch" if is_torch else "numpy", _device_of(first))


def framework_of(inputs: Iterable[Given], chosen: Framework | None = None) -> Framework:
    """As the first input in memory is. Files load as torch."""
    return chosen or next((each.framework for each in inputs if each.framework), "torch")


def device_of(inputs: Iterable[Given], framework: Framework) -> object:
    """That of the first tensor of the first input in memory."""
    return next((each.device for each in inputs if each.framework and framework == "torch"), "cpu")


def adopt(tensors: dict[str, Any], framework: Framework) -> dict[str, Any]:
    return tensors if framework == "torch" else dict(_adapter("numpy").adopt(tensors))


def in_order(tensors: dict[str, Any], model: Given) -> dict[str, Any]:
    """Results come sorted by name, but Flower and others pair tensors by their position."""
    names = model.native[0] if isinstance(model.native, tuple) else ()
    return {name: tensors[name] for name in names if name in tensors} | tensors
