"""Every job on S3 and HDFS, against the real servers that `scripts/servers` starts."""

import contextlib
import os
import socket
import subprocess
import threading
import uuid
from urllib.parse import urlsplit

import pytest
import torch
from helpers import assert_same, llama_tensors, share, write_model

import weightplane as wp

pytestmark = pytest.mark.full


def folder_on(server):
    if not (root := os.environ.get(f"WEIGHTPLANE_TEST_{server}")):
        pytest.skip(f"no {server} server; run under scripts/servers")
    return f"{root}/{uuid.uuid4().hex}"


class Relay:
    """Passes a loopback server's answers on and counts them. It can fall silent after `limit` bytes."""

    def __init__(self, port):
        self.received, self.limit, self.sockets = 0, float("inf"), [socket.create_server(("127.0.0.1", 0))]
        self.url = f"http://127.0.0.1:{self.sockets[0].getsockname()[1]}"
        threading.Thread(target=self.accept, args=[port], daemon=True).start()

    def accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                client, server = self.sockets[0].accept()[0], socket.create_connection(("127.0.0.1", port))
                self.sockets += [client, server]
                for ends in [(client, server, False), (server, client, True)]:
                    threading.Thread(target=self.pump, args=ends, daemon=True).start()

    def pump(self, source, target, is_answer):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and self.received < self.limit:
                self.received += len(data) * is_answer
                target.sendall(data)


@pytest.fixture
def relay(monkeypatch):
    folder_on("S3")
    relay = Relay(urlsplit(os.environ["AWS_ENDPOINT_URL"]).port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
    yield relay
    for each in relay.sockets:
        each.close()


@pytest.fixture
def tensors():
    return llama_tensors(hidden=256, kv=128, width=4096)


@pytest.mark.parametrize("server", ["S3", "HDFS"])
def test_every_job_reads_and_writes(cli, model, tensors, server):
    root = folder_on(server)
    cli("convert", model, "-o", f"{root}/model", "--max-shard-size", "10MB")
    cli("split", f"{root}/model", "--tp", 4, "--pp", 2, "-o", f"{root}/tp4")
    assert "already exists" in cli.fails("split", f"{root}/model", "--tp", 2, "-o", f"{root}/tp4")
    assert "input" in cli.fails("split", f"{root}/tp4", "--tp", 2, "-o", f"{root}/tp4", "--force")
    for worker in ("worker1", "worker0"):
        cli("split", f"{root}/tp4", "--workers", 2, "--worker", worker, "-o", f"{root}/layers")
    cli("merge", f"{root}/layers", "-o", f"{root}/whole.pt")
    assert cli.json("verify", f"{root}/whole.pt", "--against", model)["checksummed"]
    assert_same(wp.load(f"{root}/whole.pt"), tensors)
    assert_same(wp.load(f"{root}/tp4", tp=2, rank=1), wp.load(model, tp=2, rank=1))
    wp.save({"a": torch.ones(3)}, f"{root}/whole.pt", force=True)
    assert list(wp.load(f"{root}/whole.pt")) == ["a"]


@pytest.mark.parametrize("name", ["model", "model.pt"])
def test_only_the_bytes_needed_cross_the_network(cli, tmp_path, model, out, relay, name):
    url = f"{folder_on('S3')}/{name}"
    cli("convert", model, "-o", url)

    def fetched(job):
        before = relay.received
        job()
        return relay.received - before

    assert fetched(lambda: cli("inspect", url)) < 150_000
    for rank in range(4):
        bytes_for_split = fetched(
            lambda n=rank: cli("split", url, "--workers", 4, "--worker", f"worker{n}", "-o", out)
        )
        size = sum(tensor.nbytes for tensor in share(out, f"worker{rank}").values())
        assert size < bytes_for_split < 1.1 * size
        assert size < fetched(lambda n=rank: wp.load(url, workers=4, rank=n)) < 1.1 * size
    cli("verify", out, "--against", model)


def test_remote_fine_tunes_are_told_apart_without_reading_them(cli, tmp_path, model, tensors, out):
    root = folder_on("S3")
    tensors["model.layers.0.mlp.up_proj.weight"][17, 5] += 1
    cli("convert", model, "-o", f"{root}/base")
    cli("convert", write_model(tmp_path / "tuned", tensors), "-o", f"{root}/tuned")
    cli("split", f"{root}/base", "--workers", 2, "--worker", "worker0", "-o", out)
    for other, message in [(f"{root}/tuned", "different models"), (tmp_path / "tuned", "cannot tell")]:
        assert message in cli.fails("split", other, "--workers", 2, "--worker", "worker1", "-o", out)


def test_a_server_that_stops_gives_an_error_and_no_output(cli, tmp_path, model, out, relay):
    url = f"{folder_on('S3')}/model"
    cli("convert", model, "-o", url)
    relay.limit = relay.received + 5_000_000
    impatient = os.environ | {"WEIGHTPLANE_TIMEOUT": "1", "WEIGHTPLANE_RETRIES": "1"}
    command = [cli.program, "split", url, "--workers", "2", "-o", out]
    result = subprocess.run(command, env=impatient, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1
    assert url in result.stderr
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("server", ["S3", "HDFS"])
def test_a_store_of_checkpoints(tensors, server):
    store = wp.Checkpoints(f"{folder_on(server)}/run", keep=2)
    assert store.resume() is None
    store.save(1, {"model": tensors, "t": wp.Table(range(9), {"v": torch.zeros(9)})})
    for step in (2, 3, 4):
        update = wp.TableUpdate([step], {"v": torch.ones(1)}, removed=[0])
        assert store.save_async(step, {"model": tensors, "t": update}).wait()["bytes"] < 1000
    store.compact(3)
    assert store.resume(3) == 3
    store.save(4, {"model": tensors, "t": wp.TableUpdate([8], {"v": torch.ones(1)})})
    assert store.prune(keep=1)["kept"] == wp.verify(store.path)["steps"] == [4]
    assert store.load()["t"].columns["v"].tolist() == [0, 1, 1, 0, 0, 0, 0, 1]
    assert_same(wp.load(f"{store.path}@latest"), tensors)


@pytest.mark.parametrize("name", ["folder", "deep/b.safetensors"])
def test_no_output_goes_beneath_an_object(name):
    url = f"{folder_on('S3')}/a.safetensors"
    wp.save({"a": torch.ones(1)}, url)
    with pytest.raises(wp.ExistsError, match=r"a\.safetensors is a file"):
        wp.save({"a": torch.ones(1)}, f"{url}/{name}")
