"""What each rank runs in test_group.py and test_group_faults.py: `group_jobs.py JOB ARGS...`."""

import json
import os
import random
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import weightplane as wp


def say(**facts):
    print(json.dumps(facts | {"at": time.time()}), flush=True)


def every_dtype(group):
    import torch

    def of(rank, dtype):
        values = torch.randint(0, 4, (2100,), generator=torch.Generator().manual_seed(rank))
        return (values * (1 + 2j) if dtype.is_complex else values).to(dtype)

    floats = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
    floats += [torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
    whole = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
    rules = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
    bitwise = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    cases = [(dtype, rules | {"mean": np.add}, torch.float64) for dtype in floats]
    cases += [(dtype, rules | bitwise, torch.int64) for dtype in [*whole, torch.bool]]
    cases += [(dtype, {"sum": np.add}, torch.complex128) for dtype in (torch.complex64, torch.complex128)]
    for dtype, ops, wide in cases:
        for op, rule in ops.items():
            exact = rule.reduce([of(rank, dtype).to(wide).numpy() for rank in range(group.size)])
            expected = torch.from_numpy(exact / group.size if op == "mean" else exact).to(dtype)
            assert torch.equal(group.all_reduce(of(group.rank, dtype), op).to(wide), expected.to(wide)), op
    for dtype, op in [(torch.int32, "mean"), (torch.float32, "xor"), (torch.complex64, "max")]:
        with pytest.raises(wp.UsageError, match=f'"{op}" is not defined'):
            group.all_reduce(of(0, dtype), op)
    packed = torch.full((3,), group.rank, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert group.all_gather(packed).view(torch.uint8)[:, 0].tolist() == list(range(group.size))


def views(group):
    import ml_dtypes

    rank, size = group.rank, group.size
    matrix = np.arange(12.0).reshape(3, 4)
    group.all_reduce(matrix[:, 1::2].T)
    assert (matrix == np.arange(12).reshape(3, 4) * [1, size, 1, size]).all()
    assert group.all_reduce(np.ones(3, ml_dtypes.bfloat16)).tolist() == [size] * 3
    assert group.all_reduce(np.array(1j)) == size * 1j

    columns = np.zeros((2, size), int)
    group.all_gather(np.array([9, rank])[::-1], list(columns.T))
    assert columns.tolist() == [list(range(size)), [9] * size]
    flat = np.full(size, rank)
    assert group.all_gather(flat[rank : rank + 1], flat).tolist() == list(range(size))
    assert group.reduce_scatter(flat, flat[:1]).tolist() == [rank * size]
    square = np.arange(size) + 10 * rank
    assert group.all_to_all(square, square).tolist() == [rank + 10 * each for each in range(size)]
    rows = np.full((size * rank, 2), rank)
    received = group.all_to_all(rows, send_rows=[rank] * size, receive_rows=range(size))
    assert received[:, 1].tolist() == [each for each in range(size) for _ in range(each)]
    assert group.broadcast_bytes(b"abc" if rank == 1 else None, 1) == b"abc"

    sending = group.send(matrix[:, 0] + rank, (rank + 1) % size, async_op=True)
    assert group.recv(matrix[:, 3]) == (rank - 1) % size
    assert sending.wait() is None
    assert (matrix[:, 3] == matrix[:, 0] + (rank - 1) % size).all()

    for tensor, fault in [(np.broadcast_to(1.0, 3), "read-only"), ("text", "not a tensor")]:
        with pytest.raises(wp.Error, match=fault):
            group.all_reduce(tensor)
    with pytest.raises(wp.UsageError, match="share memory"):
        group.all_gather(np.ones(1), [np.ones(1)] * size)
    group.barrier()


def refusals(group):
    rank, size = group.rank, group.size
    for tensors in ([np.ones(1), np.ones(1)], None):
        for call in (group.send, group.recv):
            with pytest.raises(wp.UsageError, match="one tensor"):
                call(tensors, (rank + 1) % size)
    with pytest.raises(wp.UsageError, match="2 rows cannot be shared evenly"):
        group.all_to_all(np.ones((2, size)))
    assert group.broadcast_bytes("unused" if rank else b"abc") == b"abc"

    # What one rank refuses must count, or its next call would be paired with the others' current one.
    for call, bad, good in [
        (lambda each, root: each.broadcast_bytes(b"", root), -1, 0),
        (lambda each, rows: each.all_to_all(np.ones(size), send_rows=rows), [1.5] * size, ()),
        (lambda each, ranks: each.subgroup(ranks), None, [0]),
    ]:
        with group.subgroup(range(size)) as own:
            if rank == 1:
                with pytest.raises(wp.UsageError):
                    call(own, bad)
            with pytest.raises(wp.MismatchError, match="the number of the call"):
                call(own, good)


def mixed(group, calls, seed=0):
    """Every rank draws the same calls, and checks each result."""
    draw, rank, size = random.Random(seed), group.rank, group.size
    ranks, waiting = np.arange(size), []
    for call in range(int(calls)):
        count, root = draw.choice([0, 1, 2, 100, 100, 5000] * 20 + [100_000]), draw.randrange(size)
        own, parts = np.full(count, call + rank), np.full((size, count), call + rank) * ranks[:, None]
        total, everyone = size * call + ranks.sum(), call + ranks[:, None]
        function, args, expected = draw.choice(
            [
                (group.all_reduce, [own], total),
                (group.reduce, [own, root], total if rank == root else call + rank),
                (group.broadcast, [own, root], call + root),
                (group.all_gather, [own], everyone),
                (group.gather, [own, None, root], everyone if rank == root else None),
                (group.scatter, [parts, own, root], (call + root) * rank),
                (group.reduce_scatter, [parts], total * rank),
                (group.all_to_all, [parts], everyone * rank),
                (group.barrier, [], None),
            ]
        )
        if draw.random() < 0.05:
            group.algorithm = draw.choice(["auto", "direct", "ring", "tree"])
        if draw.random() < 0.1:
            sending, arrived = group.send(own.copy(), (rank + 1) % size, call, async_op=True), own * 0
            group.recv(arrived, (rank - 1) % size, call)
            assert (arrived == call + (rank - 1) % size).all()
            sending.wait()
        if draw.random() < 0.3:
            waiting.append((function(*args, async_op=True), expected))
        else:
            assert np.all(function(*args) == expected)
    assert all(np.all(work.wait() == expected) for work, expected in waiting)
    assert group.completed == int(calls)
    return True


def two_groups(group):
    groups, done = [wp.Group.from_env(transport="tcp"), group.subgroup(reversed(range(group.size)))], []
    threads = [
        threading.Thread(target=lambda each=each, seed=seed: done.append(mixed(each, 500, seed)))
        for seed, each in enumerate(groups)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert done == [True, True]


def huge(group):
    data = np.full(2**31 + 5, group.rank + 1, np.uint8)
    data[-1] = 100
    group.all_reduce(data)
    assert (data[:-1].min(), data[:-1].max(), data[-1]) == (3, 3, 200)


def describe(group):
    shared = "memfd:weightplane" in Path("/proc/self/maps").read_text()
    total = group.all_reduce(np.ones(300_000)).max()
    say(rank=group.rank, size=group.size, hosts=group.hosts, shared=shared, total=total)


def busy(group):
    started = time.process_time()
    time.sleep(3 if group.rank == 0 else 0)
    group.barrier()
    say(cpu=time.process_time() - started)


def interrupted(group):
    if group.rank == 0:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            group.barrier()
    else:
        with pytest.raises(wp.GroupError, match="rank 0 was interrupted in call 1"):
            group.recv(np.ones(1), 0)


def handled(group, call):
    """A signal handler runs on the thread that waits, in the middle of its call."""

    def leave(*_):
        for refused in (group.barrier, lambda: group.recv(np.ones(1), 1)):
            with pytest.raises(wp.UsageError, match="signal handler"):
                refused()
        group.close()

    if group.rank == 1:
        with pytest.raises(wp.GroupError, match=r"rank 0 .* has left"):
            group.recv(np.ones(1), 0)
        return
    signal.signal(signal.SIGALRM, leave)
    signal.setitimer(signal.ITIMER_REAL, 1)
    with pytest.raises(wp.GroupError, match="closed"):
        group.barrier() if call == "barrier" else group.recv(np.ones(1), 1)


def until_a_fault(group, child=""):
    """Sum until something breaks, then go on with the survivors."""
    if child and os.fork() == 0:
        with pytest.raises(wp.UsageError, match="forked child"):
            group.barrier()
        time.sleep(8)
        sys.exit()
    group.barrier()
    say(ready=True)
    try:
        while True:
            assert group.all_reduce(np.ones(200_000)).min() == group.size
            time.sleep(0.002)
    except wp.GroupError as error:
        say(error=str(error), lost=group.lost, completed=group.completed)
    try:
        group = group.shrink()
        agreed = group.completed
        say(survivors=group.parent_ranks, completed=agreed, total=group.all_reduce(np.ones(1))[0])
    except wp.GroupError as error:
        say(refused=str(error))


def one_large_sum(group):
    def sent():
        line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "eth0" in line)
        return int(line.split()[9])

    data, before = np.ones(2**22, np.float32), sent()
    group.all_reduce(data)
    group.barrier()
    say(share=(sent() - before) / data.nbytes, total=float(data.min()), hosts=group.hosts)
    sys.stdin.read()


if limit := os.environ.get("FILE_LIMIT"):
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))
globals()[sys.argv[1]](wp.Group.from_env(timeout=120), *sys.argv[2:])
