"""One host copy of the experts for all the ranks of a machine."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from .._errors import MismatchError, StorageError
from .._memory import load, save
from .._options import Path
from . import _arguments
from ._group import Ranks


def share(
    experts: int,
    read: Callable[[int], Mapping[str, Any]],
    *,
    group: Any = None,
    folder: Path = "/dev/shm",
    framework: Literal["numpy", "torch"] = "torch",
) -> dict[str, list[Any]]:
    """Put the weights of one layer's `experts` in memory that the ranks of each machine share.

    All ranks call it together. `read(expert)` gives that expert's weights by name, and is called for
    each expert on just one rank of each machine. Every rank gets, by name, a tensor for each expert.
    The files in `folder` that hold them are unlinked before this returns, so the memory is freed with
    the last process that uses it.
    """
    ranks, experts = Ranks(group), _arguments.whole("experts", experts)
    [token] = ranks.sum([int.from_bytes(os.urandom(7)) if ranks.rank == 0 else 0])
    meeting = os.path.join(folder, f"weightplane-experts-{token:014x}")
    try:
        with _together(ranks):
            os.makedirs(meeting, mode=0o700, exist_ok=True)
            os.mkdir(os.path.join(meeting, str(ranks.rank)))
        with _together(ranks):
            # The ranks of one machine are those that see each other's folders.
            local = sorted(map(int, os.listdir(meeting)))
            files = {rank: os.path.join(meeting, str(rank), "experts.safetensors") for rank in local}
            own = range(local.index(ranks.rank), experts, len(local))
            weights = {f"{expert}/{name}": each for expert in own for name, each in read(expert).items()}
            save(weights, files[ranks.rank])
        with _together(ranks):
            mapped: dict[str, Any] = {}
            for file in list(files.values())[:experts]:
                mapped |= load(file, mmap=True, framework=framework)
    finally:
        shutil.rmtree(meeting, ignore_errors=True)
    names = sorted({key.partition("/")[2] for key in mapped})
    keys = {name: [f"{expert}/{name}" for expert in range(experts)] for name in names}
    if missing := [key for each in keys.values() for key in each if key not in mapped]:
        expert, _, name = missing[0].partition("/")
        raise MismatchError(f"expert {expert} has no weight {name!r}, which others have")
    return {name: [mapped[key] for key in each] for name, each in keys.items()}


@contextlib.contextmanager
def _together(ranks: Ranks) -> Iterator[None]:
    """End a step on all ranks at once. If it fails on one, it fails on all."""
    try:
        yield
    except Exception:
        ranks.sum(int(rank == ranks.rank) for rank in range(ranks.size))
        raise
    if 1 in (failed := ranks.sum([0] * ranks.size)):
        raise StorageError(f"rank {failed.index(1)} could not share its experts")
