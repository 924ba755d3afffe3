"""The time before any work is done."""

import os
import subprocess
import sys
from pathlib import Path

import models
from harness import Bench, Sample, Work, command, program


def importing(module: str) -> Work:
    script = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return lambda: Sample(float(subprocess.check_output([sys.executable, "-c", script])))


def startup(bench: Bench) -> None:
    # An installed package has its bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    peers = {"the target": lambda: Sample(0.05), "`import safetensors.numpy`": importing("safetensors.numpy")}
    bench.compare(
        "`import weightplane`, and every name in it", importing("weightplane; weightplane.load"), peers
    )

    model = models.llama(bench.folder, 0.1, hidden=512)
    script = "import sys, safetensors; print(safetensors.safe_open(sys.argv[1], 'np').keys())"
    peers = {
        "the target": lambda: Sample(0.02),
        "safetensors' `keys()`": program(sys.executable, "-c", script, model / "model.safetensors"),
    }
    bench.compare("`inspect`, installed by cargo", command("inspect", model), peers)
    installed = Path(sys.executable).with_name("weightplane")
    bench.compare("`inspect`, installed by pip", program(installed, "inspect", model), peers)
