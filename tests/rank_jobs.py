"""What each rank runs in test_ranks.py: `rank_jobs.py JOB FOLDER ARGS...`."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import weightplane as wp
from weightplane.dcp import StorageReader, StorageWriter

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cpu", (world,))


def whole(parts):
    moments = {
        f"{key}{number}": state[key]
        for number, state in parts["adam"].state_dict()["state"].items()
        for key in state
    }
    tensors = parts["model"].state_dict() | moments
    return {
        name: tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        for name, tensor in tensors.items()
    }


def fsdp(folder, name, steps, kill_at="0"):
    """Train from wherever the store is, and leave the final state beside it."""
    store = wp.Checkpoints(folder / name, keep=2)
    torch.manual_seed(len(store.steps()))
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    fully_shard(model, mesh=mesh)
    parts = {"model": model, "adam": torch.optim.Adam(model.parameters())}
    for step in range((store.resume(into=parts) or 0) + 1, int(steps) + 1):
        parts["adam"].zero_grad()
        model(
            torch.randn(4, 5, generator=torch.Generator().manual_seed(step * 10 + rank))
        ).square().sum().backward()
        parts["adam"].step()
        pending = store.save_async(step, parts)
        if step == int(kill_at):
            os.kill(os.getpid(), signal.SIGKILL)
        if step == int(steps):
            pending.wait()
    tensors = whole(parts)
    if rank == 0:
        wp.save(tensors, folder / f"{name}-{world}.safetensors")


def own_rows(keys, value):
    keys = [key for key in keys if key % world == rank]
    return keys, {"v": torch.tensor(keys, dtype=torch.float32) + value}


def sharing(folder):
    store, full = wp.Checkpoints(folder / "run"), torch.arange(35.0).reshape(5, 7)
    from torch.distributed._shard import sharded_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    old_style = sharded_tensor.full(
        ChunkShardingSpec(0, [f"rank:{each}/cpu" for each in range(world)]), (5, 2), float(rank)
    )
    state = {
        "columns": distribute_tensor(full, mesh, [Shard(1)]),
        "old": old_style,
        "replica": torch.ones(100_000),
        "loader": wp.PerRank({"position": rank, "order": torch.full((rank + 1,), rank)}),
        "table": wp.Table(*own_rows([0, 2, 4, -6], 0)),
        "shared table": wp.Table([1, 2], {"v": torch.ones(2)}),
    }
    assert store.save(1, state)["bytes"] < 1.01 * state["replica"].nbytes
    target = {"columns": distribute_tensor(0 * full, mesh, [Shard(0)]), "loader": wp.PerRank()}
    store.load(into=target, only=["columns", "loader"])
    assert torch.equal(target["columns"].full_tensor(), full)
    assert target["loader"].value["order"].tolist() == [rank] * (rank + 1)
    loaded = store.load()
    assert loaded["old"][:, 0].tolist() == [0, 0, 0, 1, 1]
    assert (loaded["table"].keys.tolist(), loaded["shared table"].keys.tolist()) == (
        [-6, 0, 2, 4][: 4 - 4 * rank],
        [1, 2],
    )

    for value in (rank, torch.tensor(rank)):
        with pytest.raises(wp.MismatchError, match=r'"loss" differs between ranks 0 and 1.*PerRank.*rank0'):
            store.save(2, {"loss": value})
    with pytest.raises(wp.Error, match="duplicate key 3"):
        store.save(2, {"table": wp.Table([3, 4 + rank], {"v": torch.ones(2)})})
    with pytest.raises(wp.MismatchError, match="disagree on the step"):
        store.save(2 + rank, {})
    with pytest.raises(wp.UnsupportedError, match="redistribute it"):
        store.save(2, {"sum": type(state["columns"]).from_local(full, mesh, [Partial()])})
    with pytest.raises(wp.Error, match="holds a object" if rank else "rank 1 failed.*holds a object"):
        store.save(2, {"a": object() if rank else 1})
    store.save(2, {"loss": torch.tensor(rank), "n": rank}, differences="rank0")
    assert (store.steps(), store.load()) == ([1, 2], {"loss": 0, "n": 0})

    dcp.save({"w": state["columns"], "n": 3}, storage_writer=StorageWriter(store))
    target = {"w": distribute_tensor(0 * full, mesh, [Replicate()]), "n": 0}
    dcp.load(target, storage_reader=StorageReader(folder / "run"))
    assert torch.equal(target["w"].to_local(), full)
    assert (target["n"], store.steps()) == (3, [1, 2, 3])

    store.save(4, {"stages": {f"layer{rank}": torch.tensor(rank + 1)}})
    stage = {"stages": {f"layer{rank}": torch.tensor(0)}}
    assert (store.resume(into=stage), stage["stages"][f"layer{rank}"]) == (4, rank + 1)


def own_disks(folder):
    store = wp.Checkpoints(folder / f"host{rank}", keep=2)
    sharded = distribute_tensor(torch.arange(8.0), mesh, [Shard(0)])
    for step in range(1, 6):
        table = (wp.TableUpdate if step > 1 else wp.Table)(*own_rows(range(step, step + 4), step / 8))
        store.save(step, {"sharded": sharded * step, "replica": torch.ones(3), "table": table})
    target = {"sharded": sharded * 0, "replica": torch.zeros(3), "table": wp.Table(*own_rows(range(8), 0))}
    target["table"].keys = torch.tensor(target["table"].keys)
    assert wp.Checkpoints(store.path).resume(into=target) == 5
    assert torch.equal(target["sharded"].full_tensor(), torch.arange(8.0) * 5)
    assert target["replica"].all()
    assert target["table"].columns["v"].tolist() == [
        key + min(key, 5) / 8 for key in range(1, 9) if key % 2 == rank
    ]


def one_dies(folder):
    store = wp.Checkpoints(folder / "run", timeout=2)
    store.save(1, {"a": 1})

    def batches():
        yield wp.Table([rank], {})
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(wp.StorageError, match="rank 1 has been silent"):
        store.save(2, {"table": wp.TableBatches(batches())})
    assert store.steps() == [1]
    os._exit(0)


def fixture(folder):
    """Wrote tests/fixtures/store-v1, on two ranks."""
    store = wp.Checkpoints(folder)
    state = {
        "sharded": distribute_tensor(torch.arange(12.0).reshape(3, 4), mesh, [Shard(1)]),
        "rng": wp.PerRank(rank),
    }
    state["moments"] = {0: torch.tensor([0.5]).bfloat16()}
    keys = [key for key in (-4, -3, 0, 1, 4, 5) if key % 2 == rank]
    store.save(
        1, state | {"users": wp.Table(keys, {"embedding": torch.tensor([[key] * 2 for key in keys]).float()})}
    )
    update = wp.TableUpdate([4 + rank], {"embedding": torch.full((1, 2), 40.0 + 10 * rank)}, removed=[rank])
    store.save(2, state | {"users": update, "epoch": (2, b"x")}, files={"config.json": b"{}"})


def fixture_in_parts(folder):
    """Wrote tests/fixtures/store-v1-parts, on three ranks."""
    store, weight = wp.Checkpoints(folder, patches=True), torch.arange(768.0).reshape(6, 128)
    for step in (1, 2):
        weight[:4, 0] = -step
        state = {
            "rows": distribute_tensor(weight.clone(), mesh, [Shard(0)]),
            "columns": distribute_tensor(torch.arange(12.0).reshape(2, 6), mesh, [Shard(1)]),
            "whole": torch.ones(2),
        }
        store.save(step, state)


globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
dist.barrier()
# Gloo's threads sometimes free a tensor while Python shuts down, which aborts the process.
os._exit(0)
