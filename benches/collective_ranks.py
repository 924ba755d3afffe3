"""What each rank runs for collectives.py: `collective_ranks.py CASE...`. Rank 0 prints the seconds as JSON.

A case is `COLLECTIVE:DTYPE:BYTES`. All backends are timed in turns, in the same processes.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import weightplane as wp

BATCHES, BATCH_SECONDS = 7, 0.025


def prepared(name: str, dtype: torch.dtype, size: int, group: Any) -> Callable[[], object]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = max(size // dtype.itemsize, 1)
    if name == "ddp":
        layers = [torch.nn.Linear(512, 512) for _ in range(count // 512**2)]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
        optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(8, 512)

        def step() -> None:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        return step
    data, part = torch.ones(count, dtype=dtype), torch.ones(max(count // ranks, 1), dtype=dtype)
    whole, other = part.repeat(ranks), part.repeat(ranks)
    parts = list(whole.chunk(ranks)) if rank == 0 else None
    there, back = (dist.send, dist.recv) if rank % 2 == 0 else (dist.recv, dist.send)
    if isinstance(group, wp.Group):
        return lambda: group.all_reduce(data)
    calls: dict[str, Callable[[], object]] = {
        "all_reduce": lambda: dist.all_reduce(data, group=group),
        "reduce": lambda: dist.reduce(data, 0, group=group),
        "broadcast": lambda: dist.broadcast(data, 0, group),
        "all_gather": lambda: dist.all_gather_single(whole, part, group),
        "gather": lambda: dist.gather(part, parts, 0, group),
        "scatter": lambda: dist.scatter(part, parts, 0, group),
        "reduce_scatter": lambda: dist.reduce_scatter_single(part, whole, group=group),
        "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
        "barrier": lambda: dist.barrier(group),
        "send_recv": lambda: (there(data, rank ^ 1, group), back(data, rank ^ 1, group)),
    }
    return calls[name]


def timed(call: Callable[[], object], times: int) -> float:
    dist.barrier()
    started = time.perf_counter()
    for _ in range(times):
        call()
    seconds = torch.tensor((time.perf_counter() - started) / times, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def main() -> None:
    dist.init_process_group("weightplane")
    groups: dict[str, Any] = {"shm": dist.new_group(), "gloo": dist.new_group(backend="gloo")}
    groups["group"] = wp.Group.from_torch()
    os.environ["WEIGHTPLANE_TRANSPORT"] = "tcp"
    groups["tcp"] = dist.new_group()
    results = {}
    for case in sys.argv[1:]:
        name, dtype, size = case.split(":")
        sides = [side for side in groups if side != "group" or name == "all_reduce"]
        calls = {side: prepared(name, getattr(torch, dtype), int(size), groups[side]) for side in sides}
        times = {
            side: int(BATCH_SECONDS / min(timed(call, 1), timed(call, 2))) + 1 for side, call in calls.items()
        }
        batches = [{side: timed(call, times[side]) for side, call in calls.items()} for _ in range(BATCHES)]
        results[case] = {side: statistics.median(batch[side] for batch in batches) for side in calls}
    if dist.get_rank() == 0:
        print(json.dumps(results), flush=True)
    dist.barrier()
    # Gloo's threads sometimes abort a process that is ending.
    os._exit(0)


if __name__ == "__main__":
    main()
