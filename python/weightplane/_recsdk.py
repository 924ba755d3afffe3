"""Moves keyed tables between a store and RecSDK's folders, as `weightplane checkpoint` does."""

import os
from collections.abc import Iterable, Mapping

from . import _native, _options, reports
from ._errors import UsageError
from ._options import Path


def import_recsdk(
    folder: Path,
    store: Path,
    *,
    step: int | None = None,
    name: str | None = None,
    ignore_index: bool = False,
    ssd_paths: Path | Iterable[Path] = (),
    no_ssd: bool = False,
) -> reports.Imported:
    """Add the saves in RecSDK's `folder` to `store`, each as its step. The options are the command's."""
    paths = [ssd_paths] if isinstance(ssd_paths, str | os.PathLike) else ssd_paths
    options = {
        "step": _options.count("step", step),
        "name": name,
        "ignore_index": ignore_index,
        "ssd_paths": [os.fspath(path) for path in paths],
        "no_ssd": no_ssd,
    }
    report: reports.Imported = _native.import_recsdk(folder, store, options)
    return report


def export_recsdk(
    store: Path,
    output: Path,
    *,
    step: int | None = None,
    since: int | None = None,
    columns: Mapping[str, str] | None = None,
    skip_unsupported: bool = False,
    ssd_ranks: int | None = None,
    ssd_from_key: int | None = None,
    force: bool = False,
) -> reports.Exported:
    """Write a step of `store`, and those that it builds on, as RecSDK's folder `output`.

    With `ssd_ranks`, rows go to the SSD tier of that many ranks. The other options are the command's.
    """
    if ssd_ranks is None and ssd_from_key is not None:
        raise UsageError("ssd_from_key needs ssd_ranks, the number of ranks that will read the SSD tier")
    options = {
        "step": _options.count("step", step),
        "since": _options.count("since", since),
        "columns": dict(columns or {}),
        "skip_unsupported": skip_unsupported,
        "ssd": None if ssd_ranks is None else {"ranks": ssd_ranks, "from_key": ssd_from_key},
        "force": force,
    }
    report: reports.Exported = _native.export_recsdk(store, output, options)
    return report
