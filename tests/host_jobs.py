"""What each rank runs in test_hosts.py, each on a host of its own: `host_jobs.py FOLDER`."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

import weightplane as wp

folder = Path(sys.argv[1])
dist.init_process_group("weightplane")
rank, world = dist.get_rank(), dist.get_world_size()
weight = torch.arange(61 * 2048.0).reshape(61, 2048)
changed = weight.index_fill(1, torch.tensor([7]), -1)


def collectives():
    for count in (1, 300_000):
        values = torch.full((count,), float(rank))
        dist.all_reduce(values)
        assert (values == sum(range(world))).all()
    dist.broadcast(values.fill_(rank), 5)
    assert (values == 5).all()
    ranks, each = torch.arange(world), [torch.zeros(1, dtype=torch.int64) for _ in range(world)]
    dist.all_gather(each, torch.tensor([rank]))
    assert torch.equal(torch.cat(each), ranks)
    dist.reduce_scatter(each[0], list((ranks * rank).split(1)))
    assert each[0].item() == rank * sum(range(world))
    dist.all_to_all_single(swapped := torch.zeros_like(ranks), ranks + 100 * rank)
    assert torch.equal(swapped, ranks * 100 + rank)
    with wp.Group.from_torch() as group:
        assert group.hosts == [[other] for other in range(world)]


def share(tensor, group):
    return distribute_tensor(tensor, DeviceMesh.from_group(group, "cpu"), [Shard(0)], src_data_rank=None)


def save(store):
    keys, group = torch.arange(rank, 100, world), dist.group.WORLD
    base = {"weight": share(weight, group), "frozen": share(-weight, group), "bias": torch.ones(5)}
    first = store.save(1, base | {"users": wp.Table(keys, {"row": keys.float()})})
    update = wp.TableUpdate(keys[:1], {"row": keys[:1] + 0.5}, removed=keys[1:2])
    second = store.save(2, base | {"weight": share(changed, group), "users": update})
    assert (first["kind"], second["kind"]) == ("base", "delta")
    return second["bytes"] / first["bytes"]


def restore(path, group):
    users = wp.Table(torch.zeros(100, dtype=torch.int64), {"row": torch.zeros(100)})
    state = {name: share(torch.zeros_like(weight), group) for name in ("weight", "frozen")}
    state |= {"bias": torch.zeros(5), "users": users}
    assert wp.Checkpoints(path, group=group).resume(into=state) == 2
    assert torch.equal(state["weight"].full_tensor(), changed)
    assert torch.equal(state["frozen"].full_tensor(), -weight)
    assert state["bias"].all()
    keys = [key for key in range(rank, 100, group.size()) if not world <= key < 2 * world]
    assert users.keys[: users.rows].tolist() == keys
    assert users.columns["row"][: users.rows].tolist() == [key + 0.5 * (key < world) for key in keys]


collectives()
assert save(wp.Checkpoints(folder / "shared", patches=True)) < 0.1
fewer = dist.new_group(list(range(5)))
if rank < 5:
    restore(folder / "shared", fewer)
assert save(wp.Checkpoints(folder / f"host{rank}")) < 0.6
restore(folder / f"host{rank}", dist.group.WORLD)
dist.barrier()
dist.destroy_process_group()
