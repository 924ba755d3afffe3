"""`wp.Group` on real processes. The algorithms are tested in crates/collective."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from launch import environment, run_ranks, torchrun

JOBS = Path(__file__).with_name("group_jobs.py")


def said(capfd):
    return [json.loads(line) for line in capfd.readouterr().out.replace("}{", "}\n{").split("\n") if line]


@pytest.mark.parametrize("job", ["every_dtype", "views", "refusals", "two_groups"])
def test_on_three_ranks(job):
    assert run_ranks(3, JOBS, job) == [0, 0, 0]


@pytest.mark.full
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_ten_thousand_mixed_calls(transport):
    assert run_ranks(3, JOBS, "mixed", 10_000, env={"WEIGHTPLANE_TRANSPORT": transport}) == [0, 0, 0]


@pytest.mark.full
def test_more_than_two_billion_elements():
    assert run_ranks(2, JOBS, "huge") == [0, 0]


@pytest.mark.parametrize(
    ("env", "shared"),
    [({}, True), ({"WEIGHTPLANE_TRANSPORT": "tcp"}, False), ({"FILE_LIMIT": "65536"}, False)],
)
def test_shared_memory_is_used_where_there_is_enough(capfd, env, shared):
    assert run_ranks(2, JOBS, "describe", env=env) == [0, 0]
    assert [(each["shared"], each["total"]) for each in said(capfd)] == [(shared, 2)] * 2


@pytest.mark.alone
def test_a_busy_rank_is_waited_for_without_burning_a_core(capfd):
    assert run_ranks(2, JOBS, "busy", env={"WEIGHTPLANE_SILENCE": "2"}) == [0, 0]
    assert all(each["cpu"] < 0.3 for each in said(capfd))


@pytest.mark.alone
def test_ctrl_c_ends_a_wait_and_tells_the_others():
    assert run_ranks(2, JOBS, "interrupted") == [0, 0]


@pytest.mark.parametrize("call", ["barrier", "recv"])
@pytest.mark.alone
def test_a_signal_handler_can_close_the_group_that_it_interrupts(call):
    assert run_ranks(2, JOBS, "handled", call) == [0, 0]


def test_under_torchrun(capfd):
    torchrun(2, JOBS, "describe")
    assert sorted((each["rank"], each["total"]) for each in said(capfd)) == [(0, 2), (1, 2)]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_under_mpirun(capfd):
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", "3"]
    subprocess.run(["mpirun", *options, sys.executable, JOBS, "describe"], check=True, timeout=120)
    assert sorted((each["rank"], each["total"]) for each in said(capfd)) == [(0, 3), (1, 3), (2, 3)]


def test_with_the_variables_of_slurm(capfd):
    job = os.environ | {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    job |= {"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_STEP_NODELIST": "localhost"}
    command = [sys.executable, JOBS, "describe"]
    ranks = [subprocess.Popen(command, env=job | {"SLURM_PROCID": rank}) for rank in "01"]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    assert [each["hosts"] for each in said(capfd)] == [[[0, 1]]] * 2


@pytest.mark.parametrize(
    "collective",
    "all-reduce reduce broadcast all-gather gather scatter reduce-scatter all-to-all send-recv".split(),  # noqa: SIM905
)
def test_the_bench_command_checks_and_reports(collective):
    command = [
        "weightplane",
        "bench",
        collective,
        "--ranks=3",
        "--min-size=6000",
        "--max-size=6000",
        "--json",
    ]
    (timing,) = json.loads(subprocess.check_output([*command, "--dtype=bf16"], env=environment()))["sizes"]
    factor = {"all-reduce": 4 / 3, "reduce": 1, "broadcast": 1, "send-recv": 2}.get(collective, 2 / 3)
    assert timing["bus_bandwidth"] == pytest.approx(6000 / timing["seconds"] * factor)
