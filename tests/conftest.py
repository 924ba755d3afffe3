import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import llama_tensors, write_model

os.environ |= {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}
# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has one core, on which torch's idle threads would spin.
    torch.set_num_threads(1)


class Cli:
    """The installed `weightplane` command."""

    program = str(Path(sys.executable).with_name("weightplane"))

    def run(self, *args, **kwargs):
        return subprocess.run(
            [self.program, *map(str, args)], capture_output=True, text=True, timeout=300, **kwargs
        )

    def __call__(self, *args, **kwargs):
        """Run a command that must succeed, and return what it printed."""
        result = self.run(*args, **kwargs)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def json(self, *args, **kwargs):
        return json.loads(self(*args, "--json", **kwargs))

    def fails(self, *args, status=1, **kwargs):
        """Run a command that must fail, and return its message."""
        result = self.run(*args, **kwargs)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        assert "panicked" not in result.stderr
        return result.stderr


@pytest.fixture(scope="session")
def cli():
    return Cli()


@pytest.fixture
def tensors():
    return llama_tensors()


@pytest.fixture
def model(tmp_path, tensors):
    return write_model(tmp_path / "model", tensors)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
