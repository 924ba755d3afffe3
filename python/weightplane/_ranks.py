"""How ranks reach each other for a checkpoint: through torch's store, never through its process group."""

import itertools
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from ._errors import StorageError


class Board(NamedTuple):
    """The keys of one call."""

    store: Any
    prefix: str
    rank: int
    world: int
    timeout: float

    def post(self, key: str, value: bytes) -> None:
        self._ask("set", self.prefix + key, value)

    def fetch(self, key: str) -> bytes | None:
        # `get` would wait for the key, and hold up the job's own use of the store meanwhile.
        key = self.prefix + key
        return bytes(self._ask("get", key)) if self._ask("check", [key]) else None

    def remove(self, key: str) -> None:
        self._ask("delete_key", self.prefix + key)

    def _ask(self, method: str, *args: object) -> Any:
        try:
            return getattr(self.store, method)(*args)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise StorageError(f"cannot reach the other ranks; has rank 0 died? {cause}") from error


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def place(group: object) -> tuple[int, int]:
    """This process's rank in `group`, and the group's size."""
    distributed = _distributed()
    return (distributed.get_rank(group), distributed.get_world_size(group)) if distributed else (0, 1)


def board(prefix: str, rank: int, world: int, timeout: float) -> Board:
    return Board(
        _distributed().distributed_c10d._get_default_store(), f"weightplane/{prefix}/", rank, world, timeout
    )


# By job and members: a prefix that only these processes use, and a count of their calls.
_sessions: dict[tuple[int, ...], tuple[object, str, Iterator[int]]] = {}


def next_board(group: object, timeout: float) -> Board | None:
    """The board for the next call that the ranks of `group` make together."""
    rank, world = place(group)
    if world == 1:
        return None
    job = _distributed().group.WORLD
    members = tuple(_distributed().get_process_group_ranks(group or job))
    if members not in _sessions or _sessions[members][0] is not job:
        _sessions[members] = (
            job,
            _meet(board(f"meet-{hash(members)}", rank, world, timeout)),
            itertools.count(),
        )
    _, session, calls = _sessions[members]
    return board(f"{session}/{next(calls)}", rank, world, timeout)


def _welcome(board: Board, rank: int, session: str) -> bool:
    """Whether `rank` has heard of `session`. If not, answer its latest hello."""
    if board.fetch(f"heard/{rank}") == session.encode():
        return True
    if hello := board.fetch(f"hello/{rank}"):
        board.post(f"welcome/{rank}", hello + session.encode())
    return False


def _meet(board: Board) -> str:
    """Agree on a new prefix. A store can outlive a job's processes, and still hold what they posted."""
    own = os.urandom(8).hex()
    board.post(f"hello/{board.rank}", own.encode())
    deadline, pause = time.monotonic() + board.timeout, 0.001
    absent = [0] if board.rank else list(range(1, board.world))
    while time.monotonic() < deadline:
        if board.rank == 0:
            absent = [rank for rank in absent if not _welcome(board, rank, own)]
            if not absent:
                return own
        elif (welcome := (board.fetch(f"welcome/{board.rank}") or b"").decode()).startswith(own):
            session = welcome.removeprefix(own)
            board.post(f"heard/{board.rank}", session.encode())
            return session
        time.sleep(pause := min(2 * pause, 0.05))
    raise StorageError(
        f"rank {absent[0]} has been silent for {board.timeout:.0f} s: it has died, or did not make this "
        "call. To save from one rank alone, open the store with world=1"
    )
