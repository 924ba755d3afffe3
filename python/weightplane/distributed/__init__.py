"""The `weightplane` backend of torch.distributed, which torch finds through this package's entry point."""

from datetime import timedelta
from typing import Any

from .._errors import UnsupportedError


def register() -> None:
    """Make `init_process_group("weightplane")` work. torch calls this itself if the package is installed."""
    import torch.distributed as dist

    if "weightplane" not in dist.Backend.backend_list:
        dist.Backend.register_backend("weightplane", create, devices=["cpu", "cuda"])


def create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """The backend of one process group."""
    import torch

    if torch.__version__ < "2.16.0.dev0":
        raise UnsupportedError(
            f"the weightplane backend needs torch 2.16 or later, and this is {torch.__version__}; "
            "weightplane.Group works with this one"
        )
    from .. import _membership, _ranks
    from ._backend import Backend

    seconds = timeout.total_seconds()
    board = _ranks.Board(store, "weightplane/group/", rank, size, seconds)
    return Backend(_membership.through(board, {"timeout": seconds}), store, timeout)
