"""The `weightplane` backend of torch.distributed."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from launch import environment, run_ranks, torchrun

JOBS = Path(__file__).with_name("backend_jobs.py")


def test_ddp_fsdp2_dtensor_and_dcp_give_the_bits_that_gloo_does(tmp_path):
    torchrun(2, JOBS, "like_gloo", tmp_path)


@pytest.mark.full
def test_calls_that_gloo_lacks_or_gets_wrong(tmp_path):
    assert run_ranks(3, JOBS, "calls", tmp_path) == [0, 0, 0]


@pytest.mark.full
def test_ddp_names_a_killed_rank_and_the_rest_go_on(tmp_path):
    assert run_ranks(3, JOBS, "shrinking", tmp_path) == [0, -signal.SIGKILL, 0]


@pytest.mark.full
def test_the_cases_that_pytorch_ships():
    command = [sys.executable, Path(__file__).with_name("torch_conformance.py"), "weightplane"]
    lines = subprocess.check_output(command, env=environment(), text=True, timeout=900).splitlines()
    outcomes = dict(line.split()[1:] for line in lines if line.startswith("CASE "))
    # DDP's log calls every backend outside torch "custom".
    assert [name for name, outcome in outcomes.items() if outcome == "failed"] == [
        "test_ddp_logging_data_cpu"
    ]
    assert list(outcomes.values()).count("passed") == 89
