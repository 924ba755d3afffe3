"""Times Weightplane and its peers in turns, and prints a table."""

import gc
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent

# A child's peak memory starts at its parent's, so commands are started from a small process.
LAUNCHER = """
import os, sys, time
started = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - started, usage.ru_maxrss)
sys.exit(status != 0)
"""


@dataclass
class Sample:
    seconds: float
    peak_mib: float | None = None


Work = Callable[[], Sample]


@cache
def executables() -> dict[str, str]:
    """The release builds of the command, of the Rust API's timer and of the simulation."""
    build = ["cargo", "build", "--release", "--bin", "weightplane", "--message-format=json"]
    build += ["--bench", "api", "--bench", "scale"]
    lines = subprocess.run(build, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return {
        each["target"]["name"]: each["executable"]
        for each in map(json.loads, lines)
        if each.get("executable")
    }


def program(*args: object) -> Work:
    def run() -> Sample:
        launch = [sys.executable, "-S", "-c", LAUNCHER, *map(str, args)]
        seconds, peak_kib = subprocess.run(launch, check=True, stdout=subprocess.PIPE).stdout.split()
        return Sample(float(seconds), int(peak_kib) / 1024)

    return run


def command(*args: object) -> Work:
    return program(executables()["weightplane"], *args)


def rust(*args: object) -> Work:
    return lambda: Sample(float(subprocess.check_output([executables()["api"], *map(str, args)])))


def call(function: Callable[[], object]) -> Work:
    def run() -> Sample:
        gc.collect()
        started = time.perf_counter()
        result = function()
        seconds = time.perf_counter() - started
        del result
        return Sample(seconds)

    return run


def copy_and_sync(source: Path, output: Path) -> Work:
    script = 'cp -r --reflink=never "$1" "$2" && find "$2" -exec sync {} +'
    return program("sh", "-c", script, "sh", source, output)


def sync(path: Path) -> None:
    for each in (path, path.parent):
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def set_cache(path: Path, *, warm: bool) -> None:
    buffer = bytearray(1 << 20)
    for each in filter(Path.is_file, [path, *path.rglob("*")]):
        with each.open("rb", buffering=0) as file:
            if not warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and file.readinto(buffer):
                pass


@dataclass
class Bench:
    folder: Path
    rounds: int
    gigabytes: float

    @property
    def outputs(self) -> Path:
        """A folder that is emptied before every timed run."""
        return self.folder / "outputs"

    def header(self) -> None:
        print("| Work | Weightplane | Peak RSS | Peer | Its time | Time, ours / peer's |")
        print("|---|--:|--:|---|--:|--:|")

    def compare(
        self, work: str, ours: Work, peers: dict[str, Work], inputs: Sequence[Path] = (), *, warm: bool = True
    ) -> None:
        """Print the best of each side's rounds."""
        best, *others = self.best([ours, *peers.values()], inputs, warm=warm)
        times = {name: other.seconds for name, other in zip(peers, others, strict=True)}
        self.report(work, best.seconds, times, best.peak_mib or 0)

    def best(self, sides: Sequence[Work], inputs: Sequence[Path] = (), *, warm: bool = True) -> list[Sample]:
        """Each side's least time and greatest memory."""
        samples: list[list[Sample]] = [[] for _ in sides]
        for _ in range(self.rounds):
            for side, taken in zip(sides, samples, strict=True):
                remove(self.outputs)
                self.outputs.mkdir()
                os.sync()
                for path in inputs:
                    set_cache(path, warm=warm)
                taken.append(side())
        return [
            Sample(min(it.seconds for it in taken), max(it.peak_mib or 0 for it in taken))
            for taken in samples
        ]

    def report(self, work: str, ours: float, peers: dict[str, float], peak_mib: float = 0) -> None:
        start = f"| {work} | {duration(ours)} | {f'{peak_mib:.0f} MiB' if peak_mib else ''}"
        for name, seconds in peers.items():
            print(f"{start} | {name} | {duration(seconds)} | {ratio(ours / seconds)} |", flush=True)
            start = "| | |"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.3g} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.1 else f"{seconds:.3f} s"


def ratio(value: float) -> str:
    return f"{value:.3f}" if value < 0.1 else f"{value:.2f}"
