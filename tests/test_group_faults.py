"""Ranks that are killed, frozen, cut off or pestered, as real processes."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import network
import pytest
from launch import environment

JOBS = Path(__file__).with_name("group_jobs.py")

pytestmark = pytest.mark.alone


@contextlib.contextmanager
def started(size, *args, env=None, prefix=lambda rank: []):
    shared = environment() | {"WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": ""} | (env or {})
    ranks = [
        subprocess.Popen(
            [*prefix(rank), sys.executable, JOBS, *args],
            env=shared | {"RANK": str(rank)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        for rank in range(size)
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)
            rank.communicate()


def hear(ranks):
    return [json.loads(rank.stdout.readline()) for rank in ranks]


def assert_go_on(ranks, survivors, errors):
    after = hear(ranks[rank] for rank in survivors)
    assert all((each["survivors"], each["total"]) == (survivors, len(survivors)) for each in after)
    assert {each["completed"] for each in after} == {min(each["completed"] for each in errors)}


@pytest.mark.parametrize(
    ("victim", "env", "child"),
    [
        (0, {}, ""),
        (2, {"WEIGHTPLANE_TRANSPORT": "tcp", "WEIGHTPLANE_ALGORITHM": "ring"}, ""),
        (3, {"WEIGHTPLANE_ALGORITHM": "tree"}, "with a forked child"),
    ],
)
def test_a_killed_rank_is_named_within_a_second(victim, env, child):
    before, survivors = set(os.listdir("/dev/shm")), [rank for rank in range(4) if rank != victim]
    with started(4, "until_a_fault", child, env=env) as ranks:
        hear(ranks)
        time.sleep(0.2)
        ranks[victim].kill()
        killed, errors = time.time(), hear(ranks[rank] for rank in survivors)
        for each in errors:
            assert re.fullmatch(rf"rank {victim} \(on .*\) has died", each["error"])
            assert (each["lost"], each["at"] - killed < 1) == ([victim], True)
        assert_go_on(ranks, survivors, errors)
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "weightplane" in name]


def test_two_ranks_that_die_at_once_are_both_left_behind():
    with started(5, "until_a_fault") as ranks:
        hear(ranks)
        # Stopped first, so that the second cannot start to shrink before it is killed.
        for sent in (signal.SIGSTOP, signal.SIGKILL):
            [rank.send_signal(sent) for rank in ranks[:2]]
        errors = hear(ranks[2:])
        assert all(each["lost"] and set(each["lost"]) <= {0, 1} for each in errors)
        assert_go_on(ranks, [2, 3, 4], errors)


def test_a_frozen_rank_is_named_and_stays_out_when_it_wakes():
    with started(3, "until_a_fault", env={"WEIGHTPLANE_SILENCE": "2"}) as ranks:
        hear(ranks)
        ranks[0].send_signal(signal.SIGSTOP)
        frozen, errors = time.time(), hear(ranks[1:])
        assert all("rank 0" in each["error"] and "frozen" in each["error"] for each in errors)
        assert all(1 < each["at"] - frozen < 6 for each in errors)
        assert_go_on(ranks, [1, 2], errors)
        ranks[0].send_signal(signal.SIGCONT)
        assert "given up on this one" in hear(ranks[:1])[0]["error"]
        assert "given up on this one" in hear(ranks[:1])[0]["refused"]


def test_a_job_that_is_suspended_as_a_whole_blames_nobody():
    with started(3, "until_a_fault", env={"WEIGHTPLANE_SILENCE": "2"}) as ranks:
        hear(ranks)
        for sent, pause in [(signal.SIGSTOP, 2.5), (signal.SIGCONT, 0.5)]:
            [rank.send_signal(sent) for rank in ranks]
            time.sleep(pause)
        ranks[2].kill()
        assert [each["lost"] for each in hear(ranks[:2])] == [[2], [2]]


def listening(process):
    """The addresses and ports that a process listens on."""
    own = set()
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(descriptor))
    rows = [line.split() for line in Path(f"/proc/{process.pid}/net/tcp").read_text().splitlines()[1:]]
    places = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
    return [(socket.inet_ntoa(bytes.fromhex(host)[::-1]), int(port, 16)) for host, port in places]


def test_stray_and_stalled_connections_do_not_disturb_a_group():
    with started(3, "until_a_fault", env={"WEIGHTPLANE_TRANSPORT": "tcp"}) as ranks:
        hear(ranks)
        (place,) = listening(ranks[0])
        assert place[0] == "127.0.0.1"
        with contextlib.ExitStack() as strays:
            for words in [b"", b"GET / HTTP/1.1\r\n\r\n", b"wplane01", os.urandom(200)] * 100:
                strays.enter_context(socket.create_connection(place)).sendall(words)
            ranks[2].kill()
            errors = hear(ranks[:2])
            assert [each["lost"] for each in errors] == [[2], [2]]
            assert_go_on(ranks, [0, 1], errors)


def across(net, secret="shared by the job"):
    """Ranks 0 and 3 are on host 0, and so on."""
    env = {"MASTER_ADDR": net.address(0), "LOCAL_WORLD_SIZE": "2", "WEIGHTPLANE_SILENCE": "3"}
    return {"env": env | {"WEIGHTPLANE_SECRET": secret}, "prefix": lambda rank: net.inside(rank % 3)}


def test_hosts_listen_on_one_interface_and_send_their_total_once():
    with network.hosts(3) as net, started(6, "one_large_sum", **across(net)) as ranks:
        for each in hear(ranks):
            assert (each["total"], each["hosts"]) == (6, [[0, 3], [1, 4], [2, 5]])
            # Two thirds go to their owners, and the own third comes back to both.
            assert 1.25 < each["share"] < 1.45
        assert [[host for host, _ in listening(rank)] for rank in ranks[:3]] == [
            [net.address(host)] for host in range(3)
        ]


def test_a_cut_off_host_is_named_and_only_the_larger_side_goes_on():
    with network.hosts(3) as net, started(6, "until_a_fault", **across(net)) as ranks:
        hear(ranks)
        net.cut(0)
        cut, errors = time.time(), hear(ranks)
        survivors = [1, 2, 4, 5]
        for rank in survivors:
            assert re.match(r"rank [03] .*frozen or cut off", errors[rank]["error"])
            assert errors[rank]["at"] - cut < 7
        assert_go_on(ranks, survivors, [errors[rank] for rank in survivors])
        assert all("may be running still" in each["refused"] for each in hear([ranks[0], ranks[3]]))


def test_without_a_secret_no_group_spans_hosts(capfd):
    with network.hosts(3) as net, started(3, "describe", **across(net, secret="")) as ranks:
        assert [rank.wait(60) for rank in ranks] == [1, 1, 1]
    assert capfd.readouterr().err.count("WEIGHTPLANE_SECRET") == 3
