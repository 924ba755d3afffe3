"""A store of checkpoints."""

import builtins
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias, Unpack, cast

from . import _layouts, _native, _options, _pending, _ranks, _restore, reports
from ._errors import MismatchError, StorageError, UsageError
from ._filling import Filling
from ._follower import Follower
from ._group import Group
from ._layouts import Layout
from ._options import Path
from ._pending import Pending
from ._selection import Selection, resolve
from ._state import Flat, Keys, children, is_stateful, leaves
from ._tables import Table

Files: TypeAlias = Path | Mapping[str, Path | bytes]
Differences: TypeAlias = Literal["error", "rank0"]


class Checkpoints:
    """Steps of a run, on local disk, S3 or HDFS, that are either whole or not there.

    With `torch.distributed` up, `save`, `save_async` and `resume` must be called by every rank.

    Args:
        keep: Keep only this many of the last steps. By default nothing is removed.
        keep_every: Keep the steps that are multiples of this, beside the last ones.
        group: The process group whose ranks save together. Only its members' numbers are used.
        world: 1 to act alone, though `torch.distributed` is up.
        timeout: The seconds that another rank may be silent. One that is writing is not.
        patches: Write changed tensors as patches of the previous step's. It keeps a copy of them in memory.
        layouts: How followers divide the model, as in `{"tp": 2}`; one or several. Patches are cut for them.
        auto_compact: Fold a table's deltas, and a tensor's patches, when they would make a restore slow.
        world_readable: Leave files' modes to the umask, in place of 0640 and 0750.
    """

    def __init__(
        self,
        path: Path,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        group: object = None,
        world: Literal[1] | None = None,
        timeout: float = 300,
        patches: bool = False,
        layouts: Layout | Iterable[Layout] = (),
        auto_compact: bool = True,
        world_readable: bool = False,
    ) -> None:
        if world not in (None, 1) or not timeout > 0:
            raise UsageError("world may only be 1, and timeout must be positive")
        # A later change of the working folder must not move the store.
        self.path = text if "://" in (text := os.fspath(path)) or not text else os.path.abspath(text)
        # The id of the version that this run last saved or resumed from.
        self._position: str | None = None
        self._retention = _retention(keep, keep_every)
        self._store = _native.Store(
            self.path, {"retention": self._retention, "world_readable": world_readable}
        )
        self._group, self._is_alone, self._timeout = group, world == 1, timeout
        self._saving = {"auto_compact": bool(auto_compact), "patches": patches}
        self._layouts = _layouts.resolve_all(layouts)
        if self._layouts and not patches:
            raise UsageError("layouts say how to cut patches, so they need patches=True")

    def save(
        self, step: int, state: object, *, files: Files | None = None, differences: Differences = "error"
    ) -> reports.Saved:
        """Commit `state` as `step`, which must be above the previous one.

        Args:
            state: A nested dict of tensors, plain values, tables, modules and optimizers.
            files: Side files such as `config.json`: a folder that has them, or their paths or bytes by name.
            differences: `"rank0"` keeps rank 0's copy of what differs between ranks and is not `PerRank`.
        """
        flat, saved = self._save(
            step, lambda: _leaves_of(state), files, differences, self._next_board(), False
        )
        for table in flat.tables:
            table._saved_as = lambda: (self.path, saved["id"])
        return _pending.announce(self.path, saved)

    def save_async(
        self, step: int, state: object, *, files: Files | None = None, differences: Differences = "error"
    ) -> Pending:
        """As `save`, but return once `state` is copied. It first waits for the previous save."""
        flat, _ = self._save(step, lambda: _leaves_of(state), files, differences, self._next_board(), True)
        pending = Pending(self.path, self._store, self._note_commit)
        for table in flat.tables:
            table._saved_as = pending._version
        return pending

    def load(
        self,
        step: int | None = None,
        *,
        into: object = None,
        framework: Literal["torch", "numpy"] | None = None,
        **selection: Unpack[Selection],
    ) -> Any:
        """Read `step`, or the latest. It changes nothing in the store, and needs no other rank.

        Without `into`, tensors come whole, in the framework that they were saved from, and tables as
        this rank's rows in order of key. `into` is filled in place and returned.
        """
        version, restore = self._version(step), self._restore(selection)
        if into is None:
            return _restore.load(version, restore, framework)
        return Filling(version, restore).run(into)

    def resume(
        self, step: int | None = None, *, into: object = None, **selection: Unpack[Selection]
    ) -> int | None:
        """Fill `into` from `step`, or the latest, and return that step. `None` if the store is empty.

        Later saves follow it. The first of them supersedes any later steps.
        """
        board = self._next_board()
        with _telling(board):
            _pending.wait_for(self.path)
            step, restore = _options.count("step", step), self._restore(selection)
        read = []

        def fill(version: _native.Version) -> None:
            read.append(version.id)
            if into is not None:
                Filling(version, restore).run(into)

        resumed = self._store.resume(step, board, fill)
        self._position = read[0] if read else None
        return resumed

    def follow(
        self, *, into: object, group: Group | None = None, config: Path | None = None, **options: Any
    ) -> Follower:
        """A follower that brings `into` to the latest step, in place, each time that it is polled.

        Args:
            into: A module or a dict of tensors, for the entry `model` if there is one; or a dict of the
                entries to follow, tables too. The others are passed over.
            group: A `wp.Group` whose ranks all poll together. Only rank 0 reads the store.
            config: The model's `config.json`, if `tp` or `ep` needs one and the store has none.
            options: The share of the model that `into` is, as in `tp=2, rank=0`; and those of `load`.
        """
        layout = {name: options.pop(name) for name in Layout.__annotations__ if name in options}
        # A rank without a world is the layout's alone, and tables are then followed whole.
        rank = options.get("rank") if "world" in options else options.pop("rank", None)
        share = _layouts.share(layout, rank if layout or "world" not in options else None, config)
        return Follower(self._store.follow(share), into, resolve(cast(Selection, options), 0, 1), group)

    def batches(
        self,
        table: str,
        rows: int = 1 << 20,
        *,
        step: int | None = None,
        framework: Literal["torch", "numpy"] | None = None,
        **selection: Unpack[Selection],
    ) -> Iterator[Table]:
        """This rank's rows of `table`, at most `rows` at a time and in order of key."""
        version = self._version(step)
        restore = self._restore(selection)
        listed = [leaf for leaf in version.select(restore) if leaf["stored_name"] == table]
        reader, like = version.table(table, restore), _restore.like_for(framework, listed)
        while batch := _restore.decode(reader.next(_options.count("rows", rows), like)):
            yield batch[0][1]

    def files(self, step: int | None = None) -> dict[str, bytes]:
        """The side files of `step`, or of the latest."""
        return dict(self._version(step).files())

    def steps(self) -> builtins.list[int]:
        """The steps that are kept, in ascending order."""
        return [version["step"] for version in self.list()]

    def list(self) -> builtins.list[reports.VersionRecord]:
        """The kind, parent, size, time and duration of each step that is kept."""
        _pending.settle(self.path)
        versions: builtins.list[reports.VersionRecord] = self._store.list()
        return versions

    def prune(self, *, keep: int | None = None, keep_every: int | None = None) -> reports.Pruned:
        """On one rank: apply this or the store's retention, and remove what crashes and rollbacks left."""
        _pending.wait_for(self.path)
        is_given = keep is not None or keep_every is not None
        report: reports.Pruned = self._store.prune(
            _retention(keep, keep_every) if is_given else self._retention
        )
        return report

    def compact(self, step: int | None = None) -> reports.VersionRecord:
        """Rewrite `step`, or the latest, as a base. Call it on one rank."""
        _pending.wait_for(self.path)
        record: reports.VersionRecord = self._store.compact(_options.count("step", step))
        return record

    def _version(self, step: int | None) -> _native.Version:
        _pending.settle(self.path)
        return self._store.version(_options.count("step", step))

    def _note_commit(self, saved: reports.Saved) -> None:
        self._position = saved["id"]

    def _next_board(self) -> _ranks.Board | None:
        return None if self._is_alone else _ranks.next_board(self._group, self._timeout)

    def _save(
        self,
        step: int,
        flatten: Callable[[], Iterable[tuple[Keys, Any, bool]]],
        files: Files | None,
        differences: Differences,
        board: _ranks.Board | None,
        background: bool,
    ) -> tuple[Flat, Any]:
        with _telling(board):
            _pending.wait_for(self.path)
            if (number := _options.count("step", step)) is None or number >= 2**63:
                raise UsageError(f"step must be a whole number, not {step!r}")
            if differences not in ("error", "rank0"):
                raise UsageError(f'differences must be "error" or "rank0", not {differences!r}')
            flat = Flat(flatten(), _read_files(files))
            for path, version in filter(None, (table._since for table in flat.tables)):
                if path != self.path or self._position not in (None, version):
                    raise MismatchError(
                        "the tracker has the changes since another version than this save follows. Use one "
                        "tracker for each store, and call its clear() after going back to an earlier step"
                    )
        settings = self._saving | {"differences": differences}
        saved = self._store.save(number, flat, (settings, self._layouts), board, background)
        if not background:
            self._note_commit(saved)
        return flat, saved

    def _restore(self, selection: Selection) -> dict[str, Any]:
        return resolve(selection, *((0, 1) if self._is_alone else _ranks.place(self._group)))


@contextlib.contextmanager
def _telling(board: _ranks.Board | None) -> Iterator[None]:
    """Keep the other ranks from waiting for one that has failed before it reached them."""
    try:
        yield
    except Exception as error:
        _native.Store.fail(board, str(error))
        raise


def _leaves_of(state: object) -> Iterable[tuple[Keys, Any, bool]]:
    if isinstance(state, Mapping) and not state:
        return ()
    if not is_stateful(state) and not (isinstance(state, Mapping) and children(state)):
        raise UsageError(
            f"the state must be a dict with text or integer keys, or a module; not {state!r:.80}"
        )
    return leaves(state)


def _retention(keep: int | None, keep_every: int | None) -> dict[str, int | None]:
    if 0 in (keep, keep_every):
        raise UsageError("keep and keep_every must be at least 1; leave them out to keep every step")
    return {"keep": _options.count("keep", keep), "keep_every": _options.count("keep_every", keep_every)}


def _read_files(files: Files | None) -> dict[str, bytes]:
    if files is None:
        return {}
    if not isinstance(files, Mapping):
        return _native.side_files(files)
    return {name: source if isinstance(source, bytes) else _read(source) for name, source in files.items()}


def _read(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise StorageError(f"cannot read the side file {os.fspath(path)}: {error.strerror}") from error
