"""Exact patches between two versions of a model."""

import os
import sys
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, TypeAlias, Unpack

from . import _layouts, _native, _options, reports
from ._errors import PartialWrite, UnsupportedError, UsageError
from ._layouts import Layout
from ._memory import HasStateDict, _as_dict, _device_of, _hand_back, _lend, _like
from ._options import Path, Size
from ._state import framework

__all__ = ["Layout", "apply", "apply_file", "make", "make_file"]

Tensors: TypeAlias = Mapping[str, Any] | HasStateDict


def make(
    old: Tensors,
    new: Tensors,
    *,
    layouts: Layout | Iterable[Layout] = (),
    config: Path | None = None,
    threads: int | None = None,
    **layout: Unpack[Layout],
) -> bytes:
    """The patch that turns `old` into `new`, bit for bit. Each is a dict of tensors or arrays, or a module.

    Args:
        layout: How the receivers divide the model, as in `tp=2, pp=2`. Tiles are cut at its boundaries.
        layouts: More of those, as dicts.
        config: The model's `config.json`, which `tp` and `ep` need. The patch carries it.
        threads: The number of threads, if not one for each core.
    """
    options = _making(layouts, layout, None, config)
    lent = (_lend(_as_dict(tensors), writable=False) for tensors in (old, new))
    return _native.patch.make(next(lent), next(lent), _threads(threads), options)


def apply(
    tensors: Tensors,
    patch: bytes | bytearray | memoryview | Path,
    *,
    rank: int | None = None,
    config: Path | None = None,
    threads: int | None = None,
    **layout: Unpack[Layout],
) -> None:
    """Turn `tensors` into the result of `patch`, in place.

    Every tile is checked first. The wrong base, a second apply or a damaged patch raises, and changes
    nothing. A dict gains, loses and replaces tensors as the patch says; a module cannot, and is refused.

    Args:
        patch: The patch, or its path or URL. Of a file, only the tiles of `tensors` are read.
        layout, rank: The share that `tensors` are, as for `wp.load`.
        config: The model's `config.json`, if the patch has none.
        threads: As for `make`.
    """
    if not isinstance(patch, bytes | bytearray | memoryview | str | os.PathLike):
        raise UsageError(f"a patch is bytes, a path or a URL, not a {type(patch).__name__}")
    own = _as_dict(tensors)
    options = {
        "share": _layouts.share(layout, rank, config),
        "fixed_names": not isinstance(tensors, MutableMapping),
    }
    like = _like("torch", _device_of(next(iter(own.values()), None))) if _are_torch(own) else None
    given = bytes(patch) if isinstance(patch, bytearray | memoryview) else patch
    added, removed = _native.patch.apply(_lend(own, writable=True), given, like, _threads(threads), options)
    if isinstance(tensors, MutableMapping):
        try:
            tensors.update(framework("numpy").adopt(added) if added and like is None else added)
        except UnsupportedError as error:
            raise PartialWrite(f"{error}; the others were patched") from error
        for name in removed:
            del tensors[name]
    _hand_back(tensors, own, own)


def make_file(
    old: Path,
    new: Path,
    output: Path,
    *,
    layouts: Layout | Iterable[Layout] = (),
    key: str | None = None,
    config: Path | None = None,
    force: bool = False,
    **layout: Unpack[Layout],
) -> reports.Patch:
    """Write the patch that turns the model `old` into `new`, as `weightplane patch make` does."""
    options = _making(layouts, layout, key, config) | {"force": force}
    report: reports.Patch = _native.patch.make_file(old, new, output, options)
    return report


def apply_file(
    old: Path,
    patch: Path,
    output: Path,
    *,
    key: str | None = None,
    config: Path | None = None,
    max_shard_size: Size | None = None,
    force: bool = False,
) -> reports.Written:
    """Write the model that the file `patch` makes of `old`, as `weightplane patch apply` does."""
    options = {
        "open": _options.opening(key, config),
        "max_shard_size": _options.size(max_shard_size),
        "force": force,
    }
    report: reports.Written = _native.patch.apply_file(old, patch, output, options)
    return report


def _making(
    layouts: Layout | Iterable[Layout], layout: Layout, key: str | None, config: Path | None
) -> dict[str, Any]:
    every = [_layouts.resolve(layout), *_layouts.resolve_all(layouts)]
    return {"open": _options.opening(key, config), "layouts": every}


def _threads(threads: int | None) -> int | None:
    if threads == 0:
        raise UsageError("threads must be at least 1")
    return _options.count("threads", threads)


def _are_torch(tensors: dict[str, Any]) -> bool:
    """Whether new tensors among these should be torch's."""
    torch = sys.modules.get("torch")
    return torch is not None and (
        not tensors or any(isinstance(each, torch.Tensor) for each in tensors.values())
    )
