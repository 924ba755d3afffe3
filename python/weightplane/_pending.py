"""Saves that run in the background."""

import atexit
import os
import sys
import warnings
from collections.abc import Callable
from typing import cast

from . import _native, reports
from ._errors import Error

# By store, the save whose outcome nobody has heard yet.
_unheard: dict[str, "Pending"] = {}


class Pending:
    """A save in the background. If it fails, that is raised by `wait`, by the next save, or at exit."""

    def __init__(self, path: str, store: _native.Store, on_commit: Callable[[reports.Saved], object]) -> None:
        self._on_commit = on_commit
        self._path, self._process = path, os.getpid()
        self._store: _native.Store | None = store
        self._outcome: reports.Saved | Error | None = None
        _unheard[path] = self
        _hook_worker_exit()

    def wait(self) -> reports.Saved:
        """Return once the version is committed, or raise why it was not."""
        self._has_succeeded()
        if _unheard.get(self._path) is self:
            del _unheard[self._path]
        if isinstance(self._outcome, Error):
            raise self._outcome
        return cast(reports.Saved, self._outcome)

    def _version(self) -> tuple[str, str] | None:
        return (self._path, cast(reports.Saved, self._outcome)["id"]) if self._has_succeeded() else None

    def _has_succeeded(self) -> bool:
        if self._store is not None:
            try:
                self._outcome = announce(self._path, self._store.wait())
                self._on_commit(self._outcome)
            except Error as error:
                self._outcome = error
            self._store = None
        return not isinstance(self._outcome, Error)


def _own(path: str) -> Pending | None:
    """A forked process has its parent's entries, but not the threads behind them."""
    pending = _unheard.get(path)
    return pending if pending and pending._process == os.getpid() else None


def settle(path: str) -> None:
    """Let a save in the background end, and leave its failure to be raised where it would have been."""
    if pending := _own(path):
        pending._has_succeeded()


def wait_for(path: str) -> None:
    if _own(path):
        _unheard[path].wait()


def announce(path: str, saved: reports.Saved) -> reports.Saved:
    # Imported here, as it would double the time that importing this package takes.
    import logging

    phases = ", ".join(f"{phase} {seconds:.3f} s" for phase, seconds in saved["phases"])
    facts = (saved["step"], path, saved["kind"], saved["bytes"], phases)
    logging.getLogger("weightplane").info("saved step %d in %s as a %s of %d bytes: %s", *facts)
    if saved["warning"]:
        warnings.warn(saved["warning"], stacklevel=3)
    return saved


_hooked: set[int] = set()


def _hook_worker_exit() -> None:
    """The workers of `multiprocessing` end without running `atexit`."""
    if "multiprocessing.util" in sys.modules and os.getpid() not in _hooked:
        _hooked.add(os.getpid())
        sys.modules["multiprocessing.util"].Finalize(None, _wait_at_exit, exitpriority=100)


@atexit.register
def _wait_at_exit() -> None:
    own = [pending for path in _unheard if (pending := _own(path))]
    failures = [pending._outcome for pending in own if not pending._has_succeeded()]
    if failures:
        # An exception here would be printed, but the process would still report success.
        print(*(f"weightplane: {failure}" for failure in failures), sep="\n", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)
