"""What torch's asynchronous calls return."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .._errors import GroupError

if TYPE_CHECKING:
    from .._native_group import Work as Native


class Work(dist.Work):
    """Collectives that end in the order given. With none, it has completed."""

    def __init__(self, parts: "Sequence[Native]", result: list[torch.Tensor]) -> None:
        super().__init__()
        self._parts, self._result, self._source = parts, result, -1
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        # torch says "no limit" with zero.
        limit = timeout.total_seconds() if timeout and timeout > timedelta() else None
        for part in self._parts:
            if (source := part.wait(limit)) is None:
                raise GroupError(f"Timed out after {limit} s waiting for a call, which goes on")
            self._source = source
        return True

    def is_completed(self) -> bool:
        return all(part.is_done() for part in self._parts)

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        return self._result

    def source_rank(self) -> int:
        return self._source

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self._future is None:
            ended: torch.futures.Future[Any] = torch.futures.Future()
            # DDP sees a failure only if a callback raised it: it would take `set_exception` for a result.
            self._future = ended.then(lambda _: self.wait() and self._result)  # type: ignore[arg-type,return-value]
            self._when_done(ended)
        return self._future

    def _when_done(self, ended: torch.futures.Future[Any]) -> None:
        if self._parts:
            self._parts[-1].then(lambda: ended.set_result(None))
        else:
            ended.set_result(None)


class Message(Work):
    """A send or a receive."""

    def _when_done(self, ended: torch.futures.Future[Any]) -> None:
        import threading

        # The thread that moves messages must never run users' callbacks, which may wait for a message.
        threading.Thread(target=ended.set_result, args=[None], name="weightplane-future").start()
