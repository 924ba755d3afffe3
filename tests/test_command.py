"""What all commands have in common, and inspect and verify."""

import contextlib
import json
import os
import pty
import subprocess

import pytest
import torch
from helpers import tree, write_model

import weightplane as wp


def test_inspect_lists_tensors(cli, model, tensors):
    report = cli.json("inspect", model)
    assert {each["name"]: each["shape"] for each in report["tensors"]} == {
        n: list(t.shape) for n, t in tensors.items()
    }
    assert report["parameters"] == sum(tensor.numel() for tensor in tensors.values())
    assert report == wp.inspect(model)
    assert cli("inspect", model).splitlines()[1].split() == [
        "lm_head.weight",
        "BF16",
        "[50,",
        "32]",
        "3.2",
        "kB",
    ]


def test_a_name_from_a_file_cannot_drive_the_terminal(cli, tmp_path):
    wp.save({"\x1b[2Jname": torch.ones(1)}, tmp_path / "a.safetensors", metadata={"note": "\x1b]0;title\x07"})
    assert "\x1b" not in cli("inspect", tmp_path / "a.safetensors")


def test_verify_against_names_every_difference(cli, tmp_path, model, tensors):
    tensors["model.layers.1.mlp.up_proj.weight"][1, 2] += 1
    tensors["model.norm.weight"] = tensors["model.norm.weight"].float()
    tensors["extra"] = tensors.pop("lm_head.weight")
    result = cli.run("verify", write_model(tmp_path / "other", tensors), "--against", model, "--json")
    assert result.returncode == 1
    assert sorted(json.loads(result.stdout)["differences"]) == [
        '"extra" is not expected',
        '"lm_head.weight" is missing',
        '"model.layers.1.mlp.up_proj.weight" differs, first at element 34',
        '"model.norm.weight" is F32 [32] but should be BF16 [32]',
    ]
    assert "differs" in result.stderr


def test_the_same_input_gives_the_same_bytes_on_any_threads(cli, tmp_path, model):
    for threads in (1, 7):
        cli("split", model, "--tp", 2, "--pp", 2, "--threads", threads, "-o", tmp_path / str(threads))
    assert tree(tmp_path / "1") == tree(tmp_path / "7")


@pytest.mark.parametrize(
    "args", ["", "--workers 0", "--workers 2 --tp 2", "--workers 2 --memory 1GB", "--tp 4 --ep 3"]
)
def test_wrong_usage_exits_with_2(cli, model, out, args):
    assert "error" in cli.fails("split", model, "-o", out, *args.split(), status=2)


def test_progress_is_drawn_on_a_terminal(cli, model, out):
    ours, theirs = pty.openpty()
    command = [cli.program, "split", model, "--workers", "2", "-o", out, "--json"]
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True
    )
    os.close(theirs)
    drawn = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            drawn += chunk
    assert b"splitting" in drawn
    assert len(json.loads(result.stdout)["bundles"]) == 2


def test_a_closed_pipe_is_a_quiet_success(cli, model):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([cli.program, "inspect", model], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions_know_the_options(cli, shell):
    assert "dry-run" in cli("completions", shell)
