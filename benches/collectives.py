"""Collectives through torch.distributed, beside Gloo and Open MPI."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from harness import Bench, executables

HERE = Path(__file__).parent
KIB, MIB = 2**10, 2**20
TRANSPORTS = {"shm": "shared memory", "tcp": "TCP"}
OTHERS = [
    "reduce",
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "send_recv",
]


def size_name(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB" if size >= KIB else f"{size} B"


def on_ranks(ranks: int, cases: list[tuple[str, str, int]]) -> list[dict[str, float]]:
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, f"--nproc-per-node={ranks}", str(HERE / "collective_ranks.py")]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command + [":".join(map(str, case)) for case in cases], env=env)
    return list(json.loads(output).values())


def open_mpi(bench: Bench, ranks: int, transport: str, size: int) -> dict[str, float]:
    """The faster of its own choice and its segmented ring, if it is installed."""
    if not shutil.which("mpicc"):
        return {}
    program = bench.folder / "mpi_all_reduce"
    subprocess.run(["mpicc", "-O2", HERE / "mpi_all_reduce.c", "-o", program], check=True)
    settings = {"btl": "self,tcp" if transport == "tcp" else "self,vader", "pml": "ob1"}
    settings |= {"btl_tcp_if_include": "lo", "oob_tcp_if_include": "lo"}
    ring = {"coll_tuned_use_dynamic_rules": "1", "coll_tuned_allreduce_algorithm": "5"}
    ring |= {"coll_tuned_allreduce_algorithm_segmentsize": str(256 * KIB)}
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks), str(program), str(size)]
    runs = [
        {f"OMPI_MCA_{name}": value for name, value in each.items()} for each in (settings, settings | ring)
    ]
    return {"Open MPI": min(float(subprocess.check_output(command, env=os.environ | run)) for run in runs)}


def in_rust(size: int) -> float:
    command = [executables()["weightplane"], "bench", "all-reduce", "--ranks=2", "--json"]
    output = subprocess.check_output([*command, f"--min-size={size}", f"--max-size={size}"])
    return float(json.loads(output)["sizes"][0]["seconds"])


def all_reduce(bench: Bench) -> None:
    sizes = [4, 4 * KIB, 32 * KIB, 256 * KIB, 4 * MIB, 64 * MIB, 256 * MIB]
    two = [("all_reduce", dtype, size) for dtype in ("float32", "bfloat16") for size in sizes]
    four = [("all_reduce", "float32", size) for size in (4, 256 * KIB, 64 * MIB)]
    for ranks, cases in [(2, two), (4, four)]:
        for (_, dtype, size), seconds in zip(cases, on_ranks(ranks, cases), strict=True):
            work, has_more = f"All-reduce {size_name(size)} of {dtype}, {ranks} ranks", dtype == "float32"
            for transport, label in TRANSPORTS.items():
                mpi = open_mpi(bench, ranks, transport, size) if has_more and size == 64 * MIB else {}
                bench.report(f"{work}, {label}", seconds[transport], {"Gloo": seconds["gloo"]} | mpi)
            if has_more and ranks == 2 and size in (4, 256 * KIB, 64 * MIB):
                bench.report(f"{work}, `wp.Group`", seconds["group"], {"Gloo": seconds["gloo"]})
                bench.report(f"{work}, Rust", in_rust(size), open_mpi(bench, 2, "shm", size))


def collectives(bench: Bench) -> None:
    cases = [(name, "float32", size) for name in OTHERS for size in (8, 256 * KIB, 64 * MIB)]
    cases += [("barrier", "float32", 0), ("ddp", "float32", 64 * MIB)]
    for (name, _, size), seconds in zip(cases, on_ranks(2, cases), strict=True):
        for transport, label in TRANSPORTS.items():
            bench.report(f"{name} {size_name(size)}, {label}", seconds[transport], {"Gloo": seconds["gloo"]})


SUITES: list[Callable[[Bench], None]] = [all_reduce, collectives]
