"""Calls that go from files to files, as the command's do."""

import os
from collections.abc import Iterable, Mapping, Sequence

from . import _native, _options, reports
from ._options import Path, Size


def inspect(model: Path, *, key: str | None = None) -> reports.Inspection:
    """List what `model` holds. Only headers are read."""
    report: reports.Inspection = _native.inspect(model, _options.opening(key, None))
    return report


def verify(
    model: Path, *, against: Path | None = None, key: str | None = None, against_key: str | None = None
) -> reports.Verified:
    """Read all of `model`, and raise if its structure or a checksum is wrong.

    With `against`, its tensors must also equal that model's, bit for bit.
    """
    options = {
        "open": _options.opening(key, None),
        "against": _options.path(against),
        "against_key": against_key,
    }
    report: reports.Verified = _native.verify(model, options)
    return report


def split(
    model: Path,
    output: Path = "",
    *,
    workers: int | None = None,
    memory: Size | Sequence[Size] | None = None,
    topology: Path | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    worker: str | None = None,
    families: Path | None = None,
    key: str | None = None,
    config: Path | None = None,
    dry_run: bool = False,
    force: bool = False,
) -> reports.Split:
    """Divide `model` into one bundle for each worker, in the folder `output`.

    Args:
        workers: Runs of layers for this many workers, even in bytes.
        memory: Runs of layers that fit workers of these sizes, such as `["8GB", "24GB"]`.
        topology: cake's topology file.
        tp, pp, ep: Degrees of tensor, pipeline and expert parallelism, alone or combined.
        worker: Write only this worker's bundle, beside any that are there.
        families: A YAML file that says how to cut more model families.
        key: Where the weights are inside a nested file.
        config: The model's `config.json`, if it has none.
        dry_run: Report who gets what and write nothing. It needs no `output`.
        force: Replace earlier output.
    """
    options = {
        "open": _options.opening(key, config),
        "layout": _options.layout(memory, topology, families, workers=workers, tp=tp, pp=pp, ep=ep),
        "worker": worker,
        "dry_run": dry_run,
        "force": force,
    }
    report: reports.Split = _native.split(model, output, options)
    return report


def merge(
    bundles: Path | Iterable[Path], output: Path, *, max_shard_size: Size | None = None, force: bool = False
) -> reports.Written:
    """Join a set of bundles into a folder that transformers loads, or into one file.

    `bundles` is a folder of bundles, or several bundles or folders.
    """
    inputs = [bundles] if isinstance(bundles, str | os.PathLike) else list(bundles)
    options = {"max_shard_size": _options.size(max_shard_size), "force": force}
    report: reports.Written = _native.merge(inputs, output, options)
    return report


def convert(
    model: Path,
    output: Path,
    *,
    dtype: object = None,
    only: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    key: str | None = None,
    config: Path | None = None,
    max_shard_size: Size | None = None,
    force: bool = False,
) -> reports.Converted:
    """Write `model` as one `.safetensors`, `.pt` or `.ckpt` file, or else as a folder.

    Args:
        dtype: Cast floats to this type, such as `"bf16"` or `torch.bfloat16`. Quantised weights and
            their scales keep theirs.
        only: Keep only the tensors whose names match one of these globs.
        rename: Old and new dotted parts of the names, replaced in order.
    """
    options = {
        "open": _options.opening(key, config),
        "dtype": None if dtype is None else str(dtype),
        "only": [only] if isinstance(only, str) else list(only),
        "rename": list((rename or {}).items()),
        "max_shard_size": _options.size(max_shard_size),
        "force": force,
    }
    report: reports.Converted = _native.convert(model, output, options)
    return report
