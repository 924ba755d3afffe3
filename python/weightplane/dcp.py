"""Lets `torch.distributed.checkpoint` keep its checkpoints in a store.

dcp.save(state, storage_writer=StorageWriter("runs/a", step=100))
dcp.load(state, storage_reader=StorageReader("runs/a"))
"""

import dataclasses
import io
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.distributed.checkpoint import planner as dcp_planner
from torch.distributed.checkpoint import storage
from torch.futures import Future

from . import _pending, _ranks, _values
from ._checkpoints import Checkpoints
from ._errors import UsageError
from ._options import Path
from ._state import Flat, Keys, Shards, name_of, path_of

# Marks what the planner pickled because it is no plain value. Only DCP's own loader unpickles it.
_PICKLED = "pickled by torch.distributed.checkpoint"


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class _OnStore:
    def __init__(self, store: Checkpoints | Path, step: int | None = None) -> None:
        self._store = store if isinstance(store, Checkpoints) else Checkpoints(store)
        self._step = step

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None and Checkpoints(checkpoint_id).path != self._store.path:
            self._store = Checkpoints(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return bool(os.fspath(checkpoint_id))


class StorageWriter(_OnStore, storage.StorageWriter):
    """Saves as `step` of `store`, or else as the step after its latest."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True) and _ranks.place(None)[1] > 1:
            raise UsageError(
                "a version commits for all ranks at once, so use_collectives=False cannot be used"
            )

    def prepare_local_plan(self, plan: dcp_planner.SavePlan) -> dcp_planner.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp_planner.SavePlan]) -> list[dcp_planner.SavePlan]:
        step = self._step if self._step is not None else max(self._store.steps(), default=-1) + 1
        # This may run on a background thread, so the ranks are given a board rather than counting calls.
        call = os.urandom(8).hex()
        return [
            dataclasses.replace(plan, storage_data=(step, call, rank, len(plans)))
            for rank, plan in enumerate(plans)
        ]

    def write_data(
        self, plan: dcp_planner.SavePlan, planner: dcp_planner.SavePlanner
    ) -> Future[list[storage.WriteResult]]:
        step, call, rank, world = plan.storage_data
        board = _ranks.board(call, rank, world, self._store._timeout) if world > 1 else None
        _, saved = self._store._save(step, lambda: _leaves(plan, planner), None, "error", board, False)
        _pending.announce(self._store.path, saved)
        return _done(
            [storage.WriteResult(item.index, item.tensor_storage_size() or 0, step) for item in plan.items]
        )

    def finish(self, metadata: dcp_metadata.Metadata, results: list[list[storage.WriteResult]]) -> None:
        """The version was committed once every rank had written its data."""


def _leaves(plan: dcp_planner.SavePlan, planner: Any) -> Iterator[tuple[Keys, Any, bool]]:
    found: dict[str, Any] = {}
    for item in plan.items:
        name = item.index.fqn
        if item.tensor_data is None:
            found[name] = _plain_value(item, planner)
            continue
        like = torch.empty(0, dtype=item.tensor_data.properties.dtype, device="cpu")
        shards = found.setdefault(name, Shards(like, item.tensor_data.size, []))
        data = planner.resolve_data(item).detach()
        shards.boxes.append((item.tensor_data.chunk.offsets, data if data.is_cuda else data.cpu()))
    for name, value in found.items():
        keys = plan.planner_data.get(name, (name,)) if isinstance(plan.planner_data, dict) else (name,)
        path = tuple(("list", key) if isinstance(key, int) else key for key in keys)
        yield path if name_of(path) == name else (name,), value, False


def _plain_value(item: dcp_planner.WriteItem, planner: Any) -> object:
    try:
        value = planner.lookup_object(item.index)
        _values.encode(value, item.index.fqn)
        return value
    except (AttributeError, UsageError):
        return {_PICKLED: planner.resolve_data(item).getvalue()}


class StorageReader(_OnStore, storage.StorageReader):
    """Loads `step` of `store`, or else its latest. It also reads what `Checkpoints.save` wrote."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp_metadata.Metadata:
        self._version = self._store._version(self._step)
        listed = [
            leaf
            for leaf in self._version.select({})
            if leaf["rank"] is None and (leaf["tensor"] or leaf["value"])
        ]
        self._leaves = {name_of(path_of(leaf)): leaf for leaf in listed}
        paths = {
            name: tuple(key[1] if isinstance(key, tuple) else str(key) for key in path_of(leaf))
            for name, leaf in self._leaves.items()
        }
        return dcp_metadata.Metadata(
            {name: _describe(leaf) for name, leaf in self._leaves.items()}, planner_data=paths
        )

    def set_up_storage_reader(
        self, metadata: dcp_metadata.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """`read_metadata` has opened the version."""

    def prepare_local_plan(self, plan: dcp_planner.LoadPlan) -> dcp_planner.LoadPlan:
        return dataclasses.replace(plan, storage_data=self._version.id)

    def prepare_global_plan(self, plans: list[dcp_planner.LoadPlan]) -> list[dcp_planner.LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise UsageError(
                "the ranks found different latest steps, as a save was committed meanwhile; name the step"
            )
        return plans

    def read_data(self, plan: dcp_planner.LoadPlan, planner: dcp_planner.LoadPlanner) -> Future[None]:
        tensors = []
        for item in plan.items:
            text = self._leaves[item.storage_index.fqn]["value"]
            if text is None:
                tensors.append(item)
            else:
                planner.load_bytes(item, _pickle(_values.decode(text)))
        at_once = getattr(planner, "supports_batched_resolve", type(planner).__name__ == "DefaultLoadPlanner")
        for items in [tensors] if at_once else [[item] for item in tensors]:
            self._read_tensors(items, planner)
        return _done(None)

    def _read_tensors(self, items: list[dcp_planner.ReadItem], planner: dcp_planner.LoadPlanner) -> None:
        wanted: dict[str, Shards] = {}
        resolved = []
        for item in items:
            name = item.storage_index.fqn
            dtype, shape = self._leaves[name]["tensor"]
            like, target = (
                torch.empty(0, dtype=getattr(torch, dtype), device="cpu"),
                planner.resolve_tensor(item).detach(),
            )
            # DCP's callers expect it to cast, and to copy to their devices.
            is_direct = target.dtype == like.dtype and target.device.type in ("cpu", "cuda")
            filled = target if is_direct else like.new_empty(target.shape)
            wanted.setdefault(name, Shards(like, shape, [])).boxes.append((item.storage_offsets, filled))
            resolved.append((item, target, filled))
        self._version.load_into(
            Flat(((name,), shards, False) for name, shards in wanted.items()), {"allow_unused": True}
        )
        for item, target, filled in resolved:
            planner.commit_tensor(item, target if filled is target else target.copy_(filled))


def _describe(leaf: dict[str, Any]) -> dcp_metadata.STORAGE_TYPES:
    if leaf["tensor"] is None:
        return dcp_metadata.BytesStorageMetadata()
    dtype, shape = leaf["tensor"]
    # The store cuts any box out of a tensor, so the planner is shown one chunk.
    whole = dcp_metadata.ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
    return dcp_metadata.TensorStorageMetadata(
        dcp_metadata.TensorProperties(getattr(torch, dtype)), whole.sizes, [whole]
    )


def _pickle(value: object) -> io.BytesIO:
    if isinstance(value, dict) and _PICKLED in value:
        return io.BytesIO(value[_PICKLED])
    pickled = io.BytesIO()
    torch.save(value, pickled)
    pickled.seek(0)
    return pickled
