"""Calls that go between files and tensors in memory."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from . import _native, _options, reports
from ._errors import UnsupportedError, UsageError
from ._options import Path, Size


class HasStateDict(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


def load(
    model: Path,
    *,
    workers: int | None = None,
    memory: Size | Sequence[Size] | None = None,
    topology: Path | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    rank: int | None = None,
    worker: str | None = None,
    families: Path | None = None,
    key: str | None = None,
    config: Path | None = None,
    framework: Literal["torch", "numpy"] = "torch",
    device: object = "cpu",
    mmap: bool = False,
    into: Mapping[str, Any] | HasStateDict | None = None,
) -> dict[str, Any]:
    """Read `model`, or one rank's share of it, as a dict from names to tensors.

    Unless `mmap` is set, the tensors own their memory, so the files may change or go afterwards.

    Args:
        workers, memory, topology, tp, pp, ep, families, key, config: As for `split`. For bundles,
            the layout defaults to theirs.
        rank, worker: Whose share to read, by number or by name.
        framework: The kind of tensor to return.
        device: Where to put new tensors: the CPU, or a GPU as torch names it.
        mmap: Map whole tensors and runs of rows of local safetensors files instead of copying them.
            Those files must then not be written in place while the tensors live.
        into: Existing tensors, or a module, to fill and return instead. Names, dtypes and shapes
            must match, and are checked first; a failure after that raises `PartialWrite`.
    """
    options = {
        "open": _options.opening(key, config),
        "layout": _options.layout(memory, topology, families, workers=workers, tp=tp, pp=pp, ep=ep),
        "rank": _options.count("rank", rank),
        "worker": worker,
    }
    if into is None:
        tensors: dict[str, Any] = _adapter(framework).load(model, device, mmap, options)
        return tensors
    targets = _as_dict(into)
    _native.load_into(model, *_lend(targets, writable=True), options)
    _hand_back(into, targets, targets)
    return targets


def save(
    tensors: Mapping[str, Any] | HasStateDict,
    output: Path,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: Size | None = None,
    force: bool = False,
) -> reports.Written:
    """Write torch tensors, NumPy arrays or a module's state, whole and synced or not at all.

    `output` is one file if it ends in `.safetensors`, `.pt` or `.ckpt`, and otherwise a folder. The
    tensors may be views and may share memory. Earlier output is replaced only with `force`.
    """
    options = {
        "metadata": dict(metadata or {}),
        "max_shard_size": _options.size(max_shard_size),
        "force": force,
    }
    report: reports.Written = _native.save(*_lend(_as_dict(tensors), writable=False), output, options)
    return report


def _as_dict(tensors: Mapping[str, Any] | HasStateDict) -> dict[str, Any]:
    if isinstance(tensors, Mapping):
        return dict(tensors)
    if hasattr(tensors, "state_dict"):
        return dict(tensors.state_dict())
    raise UsageError(f"expected a dict of tensors or a module, not {type(tensors).__name__}")


def _hand_back(target: Any, state: dict[str, Any], tensors: dict[str, Any]) -> None:
    """Have `target` take its `state`, whose `tensors` were filled, unless those are its own."""
    if hasattr(target, "load_state_dict") and not _are_its_own(target, tensors):
        target.load_state_dict(state)


def _are_its_own(module: Any, tensors: dict[str, Any]) -> bool:
    """A `state_dict` of the user's own may return copies, which then have to be handed back."""
    if not hasattr(module, "buffers"):
        return False
    own = {tensor.data_ptr() for tensor in (*module.parameters(), *module.buffers())}
    return all(hasattr(tensor, "data_ptr") and tensor.data_ptr() in own for tensor in tensors.values())


def _adapter(framework: str, part: str = "") -> Any:
    if framework not in ("torch", "numpy"):
        raise UsageError(f'framework must be "torch" or "numpy", not {framework!r}')
    try:
        return importlib.import_module(f"._{framework}{part}", __package__)
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"{error.name} is not installed; install it, or choose another framework="
        ) from error


def _like(framework: str, device: object = "cpu") -> object:
    """What the native module needs to make tensors of `framework` on `device`."""
    return _adapter(framework).like(device)


def _device_of(tensor: object) -> object:
    """Where results go that come from `tensor`."""
    return getattr(tensor, "device", "cpu") if getattr(tensor, "is_cuda", False) else "cpu"


def _lend(tensors: dict[str, Any], *, writable: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """Values that DLPack can describe, and the true dtypes of those that it must pass as integers."""
    lent = dict(tensors)
    dtypes: dict[str, str] = {}
    for kind in set(map(type, tensors.values())):
        if not hasattr(kind, "__dlpack__") and not hasattr(kind, "__array_interface__"):
            name = next(name for name, value in tensors.items() if type(value) is kind)
            raise UsageError(f"{name!r} is a {kind.__name__}, not a tensor")
    for framework in ("torch", "numpy"):
        # A framework that is not imported has made no tensors.
        if framework in sys.modules:
            _adapter(framework).lend(lent, dtypes, writable=writable)
    return lent, dtypes
