"""What each rank runs in test_backend.py: `backend_jobs.py JOB FOLDER`."""

import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

folder = Path(sys.argv[2])


def start(backend):
    dist.init_process_group(backend, timeout=timedelta(seconds=120))
    return dist.get_rank(), dist.get_world_size()


def batch(step):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(step * 10 + dist.get_rank()))


def trained(wrap):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(5, 301), torch.nn.Tanh(), torch.nn.Linear(301, 3)))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(4):
        optimizer.zero_grad()
        model(batch(step)).square().sum().backward()
        optimizer.step()
    return model.state_dict()


def results(group, name):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def compressed(model):
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        model.register_comm_hook(power.PowerSGDState(group, start_powerSGD_iter=2), power.powerSGD_hook)
        return model

    mesh = DeviceMesh.from_group(group, "cpu")
    sharded = trained(lambda model: fully_shard(model, mesh=mesh))
    dcp.async_save(sharded, checkpoint_id=folder / name, process_group=group).result()
    loaded = {key: torch.zeros(value.shape) for key, value in sharded.items()}
    dcp.load(loaded, checkpoint_id=folder / name, process_group=group)
    left, right = (
        distribute_tensor(batch(0), mesh, [Shard(1)]),
        distribute_tensor(batch(1).T, mesh, [Shard(0)]),
    )
    product = left @ right
    return {
        "ddp": trained(lambda model: torch.nn.parallel.DistributedDataParallel(model, process_group=group)),
        "compressed": trained(compressed),
        "fsdp": {key: value.full_tensor() for key, value in sharded.items()},
        "dcp": loaded,
        "dtensor": [product.redistribute(mesh, [to]).to_local() + 0 for to in (Replicate(), Shard(0))],
        "resharded": left.redistribute(mesh, [Shard(0)]).to_local() + 0,
    }


def like_gloo():
    start("weightplane")
    assert "weightplane" in sys.modules, "found through the entry point"
    ours, gloo = results(dist.group.WORLD, "ours"), results(dist.new_group(backend="gloo"), "gloo")
    torch.testing.assert_close(ours, gloo, rtol=0, atol=0)
    dist.barrier()
    # Gloo's threads sometimes abort a process that is ending.
    os._exit(0)


def calls():
    import weightplane as wp

    rank, size = start("cpu:weightplane")
    rows, received = torch.full((size * rank, 2), rank), torch.empty(3, 2, dtype=torch.int64)
    dist.all_to_all_single(received, rows, [0, 1, 2], [rank] * size, async_op=True).wait()
    assert received[:, 0].tolist() == [1, 2, 2]
    outputs = [torch.empty(1, dtype=torch.complex128) for _ in range(size)]
    dist.all_to_all(outputs, [torch.tensor([rank + 1j * to], dtype=torch.complex128) for to in range(size)])
    assert torch.cat(outputs).tolist() == [each + 1j * rank for each in range(size)]

    matrix = torch.ones(2, 3, dtype=torch.bfloat16)
    dist.all_reduce(matrix[:, 1], dist.ReduceOp.PREMUL_SUM(rank + 1.0))
    assert matrix.tolist() == [[1, 6, 1]] * 2
    parts, own = torch.ones(size), torch.empty(1)
    dist.reduce_scatter_single(own, parts, dist.ReduceOp.PREMUL_SUM(0.5))
    assert (own.item(), parts.tolist()) == (1.5, [1] * size)
    sparse = torch.eye(size)[[rank, 0]].to_sparse()
    dist.all_reduce(sparse)
    assert sparse.to_dense().tolist() == [[1, 1, 1], [3, 0, 0]]

    pair = dist.new_group([0, 2])
    if rank != 1:
        dist.broadcast(own.fill_(rank), 2, pair)
        assert own.item() == 2
    with wp.Group.from_torch() as group:
        assert group.all_gather(torch.tensor(rank)).tolist() == [0, 1, 2]
    store = wp.Checkpoints(folder / "run")
    store.save(1, {"own": wp.PerRank(rank)})
    assert store.load()["own"].value == rank

    work = dist.all_reduce(torch.ones(2 if rank == 1 else 3), async_op=True)
    with pytest.raises(RuntimeError, match="rank 1 has 2"):
        work.get_future().wait()
    with pytest.raises(wp.MismatchError, match="rank 1 has 2"):
        work.wait()
    dist.destroy_process_group()


def shrinking():
    rank, _ = start("weightplane")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, 1))
    loss = model(batch(0)).sum()
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"rank 1 \(on .*\) has died"):
        loss.backward()
    dist.shrink_group([1])
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    assert (total.item(), dist.get_rank(), dist.get_world_size()) == (4, rank // 2, 2)


globals()[sys.argv[1]]()
