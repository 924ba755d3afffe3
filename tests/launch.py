"""Starts the ranks of a job as real processes on loopback."""

import contextlib
import itertools
import os
import random
import socket
import subprocess
import sys

# The system hands out no ports so low, and each worker of pytest has its own, so one found free stays free.
# They are five apart, since a group may listen on any of the next four.
_FIRST = 7000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 5)
_PORTS = itertools.cycle(random.sample(range(_FIRST, _FIRST + 1000, 5), 200))


def free_port():
    for port in itertools.islice(_PORTS, 200):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def environment():
    return os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }


def run_ranks(world, script, *args, env=None, prefix=lambda rank: []):
    """The exit status of each rank. No launcher stops the others when one dies."""
    shared = environment() | {"WORLD_SIZE": str(world)} | (env or {})
    ranks = [
        subprocess.Popen(
            [*prefix(rank), sys.executable, script, *map(str, args)], env=shared | {"RANK": str(rank)}
        )
        for rank in range(world)
    ]
    try:
        return [process.wait(timeout=240) for process in ranks]
    finally:
        for process in ranks:
            process.kill()


def torchrun(world, script, *args, env=None, restarts=0):
    env = environment() | (env or {})
    options = [f"--nproc-per-node={world}", "--master-addr=127.0.0.1", f"--master-port={env['MASTER_PORT']}"]
    options.append(f"--max-restarts={restarts}")
    command = [sys.executable, "-m", "torch.distributed.run", *options, script, *map(str, args)]
    subprocess.run(command, env=env, check=True, timeout=240)
