"""What the ranks of test_follow.py run."""

import os
import sys

import torch
from helpers import assert_same
from stepping import blank, stepped

import weightplane as wp


def sharded_trainer(path):
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    whole = {name: torch.randn(301, 200).bfloat16() for name in ("rows", "columns", "same", "too")}
    store, replica = wp.Checkpoints(path, patches=True), blank(whole)
    follower = store.follow(into=replica)
    for step in range(4):
        whole = stepped(whole, step)
        sharded = {
            name: distribute_tensor(whole[name], mesh, [Shard(axis)])
            for axis, name in enumerate(["rows", "columns"])
        }
        saved = store.save(step, whole | sharded)
        assert follower.poll() == step
        assert step == 0 or (follower.last["read"], saved["bytes"] < 10_000) == (0, True)
        assert_same(replica, whole)
        assert_same(store.load(), whole)
        dist.barrier()


def over_a_group(path):
    group = wp.Group.from_env()
    torch.manual_seed(0)
    whole, rows = {"w": torch.randn(400, 400).bfloat16(), "frozen": torch.randn(5000)}, torch.randn(20, 4)
    replica = {"model": blank(whole), "items": wp.Table(None, {"row": torch.zeros(20, 4)})}
    # Only the root can reach the store.
    store = wp.Checkpoints(path if group.rank == 0 else f"{path}-elsewhere", patches=True)
    follower = store.follow(into=replica, group=group)
    assert follower.poll() is None
    for step in range(6):
        whole |= stepped({"w": whole["w"]}, step)
        rows[step] += 1
        items = wp.TableUpdate([step], {"row": rows[[step]]}) if step else wp.Table(None, {"row": rows})
        if group.rank == 0:
            store.save(step, {"model": whole, "items": items})
        is_restarted, has_strayed = (step, group.rank) == (3, 1), (step, group.rank) == (4, 2)
        if is_restarted:
            follower = store.follow(into=replica, group=group)
        replica["model"]["w"][0, 0] += has_strayed
        assert (follower.poll(), follower.poll()) == (step, None)
        assert follower.last["read"] == (3 if step == 0 or is_restarted or has_strayed else 0)
        assert_same(replica["model"], whole)
        assert torch.equal(replica["items"].columns["row"], rows)

    new = stepped(whole, 9)
    patch = group.broadcast_bytes(wp.patch.make(whole, new) if group.rank == 0 else None)
    wp.patch.apply(replica["model"], patch)
    assert_same(replica["model"], new)
    group.barrier()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    sys.stdout.flush()
    # A process that used Gloo can abort in the interpreter's own shutdown.
    os._exit(0)
