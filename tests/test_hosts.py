"""Checkpoints and collectives across eight network namespaces."""

from pathlib import Path

import network
import pytest
from launch import run_ranks

import weightplane as wp

JOBS = Path(__file__).with_name("host_jobs.py")


@pytest.mark.full
def test_eight_hosts_reduce_save_and_restore_on_five(tmp_path):
    with network.hosts(8) as net:
        env = {"MASTER_ADDR": net.address(0), "GLOO_SOCKET_IFNAME": "eth0"}
        assert run_ranks(8, JOBS, tmp_path, env=env, prefix=net.inside) == [0] * 8
    wp.verify(tmp_path / "shared")
    with pytest.raises(wp.NotFoundError, match="share of rank 1"):
        wp.Checkpoints(tmp_path / "host0").load()
