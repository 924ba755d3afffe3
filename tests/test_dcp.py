"""Distributed checkpoints, written by real gloo jobs. Each rank of a job runs this file as a script."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fixtures.torch_tensors import assert_same
from safetensors.torch import save_file
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import weightplane as wp

CUT_AXES = {"model.rows": 0, "model.columns": 1, "short": 0, "counts": 0, "copied": None}


def make_weights():
    torch.manual_seed(0)
    return {
        "model.rows": torch.randn(7, 5),
        "model.columns": torch.randn(300, 1000).bfloat16(),
        "short": torch.randn(1, 4),
        "counts": torch.arange(12),
        "copied": torch.randn(3),
        "turned": torch.randn(4, 6).t(),
        "scalar": torch.tensor(2.5),
        "empty": torch.ones(0, 2),
        "fp8": torch.randn(4).to(torch.float8_e4m3fn),
    }


def save_as_rank(folder, rank, world):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world)
    mesh = init_device_mesh("cpu", (world,))
    weights = make_weights()
    for name, axis in CUT_AXES.items():
        weights[name] = distribute_tensor(weights[name], mesh, [Replicate() if axis is None else Shard(axis)])
    state = {"model": weights, "optim": {"moment": weights["model.rows"], "lr": 0.1}, "step": 5}
    dcp.save(state, checkpoint_id=folder / "native")
    dcp.save(weights, storage_writer=dcp.FileSystemWriter(folder / "flat", single_file_per_rank=False))
    dcp.save(state, checkpoint_id=folder / "uncoordinated", use_collectives=False)
    dcp.save({"w": torch.tensor([rank + 1])}, checkpoint_id=folder / "differing", use_collectives=False)
    parts = {name: 2 if name == "counts" else 1 for name in weights}
    writer = dcp.HuggingFaceStorageWriter(str(folder / "safetensors"), parts, save_distributed=True)
    dcp.save(weights, storage_writer=writer)
    dist.barrier()
    # Gloo's threads sometimes abort a process that is ending.
    os._exit(0)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The folder of checkpoints that a job of some size leaves."""
    folders = {}

    def run(world):
        if world not in folders:
            folder = tmp_path_factory.mktemp("dcp")
            environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
            commands = [[sys.executable, __file__, folder, str(rank), str(world)] for rank in range(world)]
            ranks = [subprocess.Popen(command, env=environment) for command in commands]
            try:
                assert [rank.wait(timeout=200) for rank in ranks] == [0] * world
            finally:
                for rank in ranks:
                    rank.kill()
            folders[world] = folder
        return folders[world]

    return run


@pytest.fixture
def copy_of(jobs, tmp_path):
    return lambda form: Path(shutil.copytree(jobs(3) / form, tmp_path / form))


@pytest.mark.parametrize("form", ["native", "flat", "uncoordinated", "safetensors"])
@pytest.mark.parametrize("world", [pytest.param(2, marks=pytest.mark.full), 3])
def test_every_form_gives_the_whole_tensors(jobs, world, form):
    assert_same(wp.load(jobs(world) / form), make_weights())


def test_the_rest_is_listed_and_a_key_reaches_it(jobs):
    native, weights = jobs(3) / "native", make_weights()
    assert wp.inspect(native)["left_out"] == ["optim (1 tensor)", "step"]
    assert_same(wp.load(native / ".metadata", key="optim"), {"moment": weights["model.rows"]})
    assert "optim.lr" in wp.inspect(native, key="optim")["left_out"]
    for form in ["flat", "safetensors"]:
        assert sorted(wp.load(jobs(3) / form, key="model")) == ["columns", "rows"]
    with pytest.raises(wp.Error, match=r"it has model \(9 tensors\), optim"):
        wp.load(native, key="weights")


@pytest.mark.parametrize(
    ("form", "lost", "message"),
    [
        ("native", "__2_0.distcp", "lacks __2_0.distcp"),
        ("native", ".metadata", "no .metadata"),
        ("uncoordinated", "__2.metadata", "lacks __2.metadata"),
        ("uncoordinated", "__1*", "lacks __1.metadata"),
        ("uncoordinated", "__2*", "is not whole"),
        ("safetensors", "shard-00001-*", "lacks shard-00001-model-"),
        ("safetensors", "shard-00002-*", "lacks shard-00002-model-"),
        ("safetensors", "*-00002-of-*", r"lacks shard-\*-model-00002-of"),
        ("safetensors", "shard-00003-model-00002-*", "lacks shard-00003-model-00002-of-00002"),
    ],
)
def test_a_missing_shard_is_an_error(copy_of, form, lost, message):
    folder = copy_of(form)
    for file in folder.glob(lost):
        file.unlink()
    with pytest.raises(wp.Error, match=message):
        wp.load(folder)


def test_damage_to_a_ranks_file_is_an_error(copy_of):
    file = copy_of("native") / "__1_0.distcp"
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    for damaged, message in [(data, 'checksum .*"model.columns"'), (data[: len(data) // 2], "truncated")]:
        file.write_bytes(damaged)
        with pytest.raises(wp.CorruptError, match=f"__1_0.distcp is .*{message}"):
            wp.load(file.parent)
    with pytest.raises(wp.Error, match="name its folder"):
        wp.load(file)


def test_ranks_that_saved_different_values_are_not_merged(jobs):
    with pytest.raises(wp.MismatchError, match='the values of "w"'):
        wp.load(jobs(3) / "differing")


@pytest.mark.parametrize("form", ["uncoordinated", "safetensors"])
def test_the_number_of_ranks_is_reported_where_it_is_not_stored(cli, jobs, form):
    assert wp.inspect(jobs(3) / form)["values"] == {"dcp_ranks_found": 3}
    assert "dcp_ranks_found" in cli("split", jobs(3) / form, "--workers", 1, "--dry-run")


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.norm.weight"])
def test_a_part_does_not_pass_for_the_whole(tmp_path, monkeypatch, name):
    files = [tmp_path / f"shard-0000{rank + 1}-model-00001-of-00001.safetensors" for rank in range(2)]
    for rank, file in enumerate(files):
        sharding = json.dumps({name: {"saved_offsets": [4 * rank]}})
        save_file({name: torch.ones(4)}, file, {"DCP_SHARDING_INFO": sharding})
    (tmp_path / "config.json").write_text('{"vocab_size": 8, "hidden_size": 8}')
    assert_same(wp.load(tmp_path), {name: torch.ones(8)})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(wp.Error, match="name its folder"):
        wp.load(files[0].name)
    with pytest.raises(wp.Error, match="name its folder"):
        wp.load(files[1].rename(tmp_path / "moved"))
    with pytest.raises(wp.NotFoundError, match=f'after the 1 found: "{name}" ends at 4'):
        wp.load(tmp_path)


if __name__ == "__main__":
    save_as_rank(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
