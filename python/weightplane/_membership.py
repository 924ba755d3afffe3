"""Joining a group through torch's store, and leaving every group when the process ends."""

import atexit
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any

from . import _native
from ._ranks import Board

if TYPE_CHECKING:
    from ._native_group import Group

_open: "weakref.WeakSet[Group]" = weakref.WeakSet()
_hooked: set[int] = set()


def keep(group: "Group") -> "Group":
    """Have `group` say goodbye at exit, so that the other ranks do not take that for a death."""
    _open.add(group)
    if os.getpid() not in _hooked:
        _hooked.add(os.getpid())
        # The workers of `multiprocessing` end without running `atexit`.
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, _leave_all, exitpriority=0)
    return group


# Registered on import, so that it runs after the hooks of a program that imports this first.
@atexit.register
def _leave_all() -> None:
    for group in list(_open):
        group.abandon()


def through(board: Board | None, settings: dict[str, Any]) -> "Group":
    store = board.store if board else None
    while hasattr(store, "underlying_store"):
        store = getattr(store, "underlying_store", None)
    master = getattr(store, "host", None) or os.environ.get("MASTER_ADDR")
    return keep(_native.group.Group.through(board, master, settings))
