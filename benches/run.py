"""Times Weightplane beside its peers, and prints a Markdown table."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import averaging
import awkward
import balancing
import checkpoints
import collectives
import conversion
import growth
import patches
import remote
import scale
import sharding
import startup
import versions
from harness import ROOT, Bench

SUITES: list[Callable[[Bench], None]] = [
    sharding.files,
    sharding.small,
    sharding.cold,
    sharding.load,
    sharding.many,
]
SUITES += [conversion.formats, conversion.casts, remote.s3]
SUITES += [checkpoints.dense, checkpoints.tables, checkpoints.huge_table]
SUITES += [versions.versions, awkward.awkward, growth.growth, startup.startup]
SUITES += collectives.SUITES + averaging.SUITES + balancing.SUITES + patches.SUITES
SUITES += [scale.scale]


def main() -> None:
    suites = {suite.__name__: suite for suite in SUITES}
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites), help="the suites to run")
    parser.add_argument("--gigabytes", type=float, default=2, help="the size of the model (default: 2)")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each side, of which the best counts")
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "target", help="a folder on the disk to measure"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        bench = Bench(Path(folder), args.rounds, args.gigabytes)
        bench.header()
        for name in args.only:
            suites[name](bench)


if __name__ == "__main__":
    main()
