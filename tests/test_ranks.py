"""Checkpoints from real processes on loopback, under torch.distributed."""

import shutil
import signal
import socket
from pathlib import Path

import pytest
from helpers import assert_same
from launch import run_ranks, torchrun

import weightplane as wp

JOBS = Path(__file__).with_name("rank_jobs.py")


def run(world, *args):
    return run_ranks(world, JOBS, *args)


def test_ranks_share_a_version_under_torchrun(tmp_path):
    torchrun(2, JOBS, "sharing", tmp_path)
    loader = wp.Checkpoints(tmp_path / "run").load(1, only="loader")["loader"]
    assert [each["position"] for each in loader.by_rank] == [0, 1]
    with pytest.raises(wp.MismatchError, match="saved on 2 ranks"):
        _ = loader.value


@pytest.mark.full
def test_killed_fsdp2_training_resumes_bit_for_bit_on_any_ranks(tmp_path):
    assert run(2, "fsdp", tmp_path, "unbroken", 6) == [0, 0]
    assert all(run(2, "fsdp", tmp_path, "broken", 6, 4))
    assert wp.Checkpoints(tmp_path / "broken").steps()[-1] in (3, 4)
    for world in (2, 1, 3):
        assert run(world, "fsdp", tmp_path, "broken", 6) == [0] * world
        assert_same(
            wp.load(tmp_path / f"broken-{world}.safetensors"), wp.load(tmp_path / "unbroken-2.safetensors")
        )


@pytest.mark.full
def test_each_host_may_have_its_own_disk(tmp_path):
    assert run(2, "own_disks", tmp_path) == [0, 0]
    with pytest.raises(wp.NotFoundError, match=f"share of rank 1, written on host {socket.gethostname()}"):
        wp.Checkpoints(tmp_path / "host0").load()
    shutil.copytree(tmp_path / "host1", tmp_path / "host0", dirs_exist_ok=True)
    assert wp.Checkpoints(tmp_path / "host0").load()["table"].keys.tolist() == list(range(1, 9))


@pytest.mark.full
@pytest.mark.alone
def test_a_rank_that_dies_gives_the_others_an_error(tmp_path):
    assert run(2, "one_dies", tmp_path) == [0, -signal.SIGKILL]
