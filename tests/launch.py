"""Starts the ranks of a job as real processes on loopback."""

import os
import socket
import subprocess
import sys


def environment():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    return os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }


def run_ranks(world, script, *args, env=None):
    """The exit status of each rank. No launcher stops the others when one dies."""
    shared = environment() | {"WORLD_SIZE": str(world)} | (env or {})
    ranks = [
        subprocess.Popen([sys.executable, script, *map(str, args)], env=shared | {"RANK": str(rank)})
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
