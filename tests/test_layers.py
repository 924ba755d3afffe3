"""Splitting by layers: --workers, --memory and cake's topology."""

import json

import pytest
import torch
import yaml
from helpers import assert_same, llama_tensors, share, tree, write_model
from safetensors.torch import load_file, save_file

import weightplane as wp

TOPOLOGY = """\
gpu:
  host: "10.0.0.1:10128"
  description: Büro
  layers:
    - model.layers.0-1
phone:
  host: 10.0.0.2:10128
  layers: [model.layers.2]
"""


@pytest.fixture
def topology(tmp_path):
    path = tmp_path / "topology.yml"
    path.write_text(TOPOLOGY)
    return path


@pytest.mark.parametrize("workers", [1, 2, 3, 12])
@pytest.mark.parametrize("tied", [False, True])
def test_workers_get_even_runs_of_layers(tmp_path, out, workers, tied):
    tensors = llama_tensors(layers=12, tied=tied)
    report = wp.split(write_model(tmp_path / "model", tensors), out, workers=workers)
    assert len(list(out.iterdir())) == workers
    shares = [share(out, f"worker{rank}") for rank in range(workers)]
    assert "model.embed_tokens.weight" in shares[0]
    assert {"model.norm.weight", "model.embed_tokens.weight" if tied else "lm_head.weight"} <= set(shares[-1])
    assert sum(map(len, shares)) == len(tensors) + (tied and workers > 1)
    layers = [sorted({int(name.split(".")[2]) for name in each if ".layers." in name}) for each in shares]
    assert [layer for run in layers for layer in run] == list(range(12))
    assert {len(run) for run in layers} == {12 // workers}
    assert [bundle["bytes"] for bundle in report["bundles"]] == [
        sum(t.nbytes for t in each.values()) for each in shares
    ]

    wp.merge(out, tmp_path / "whole")
    assert_same(load_file(tmp_path / "whole/model.safetensors"), tensors)
    assert wp.inspect(tmp_path / "whole")["metadata"] == {"format": "pt", "note": "kept"}


def test_an_unknown_model_is_split_in_the_order_that_it_runs(tmp_path):
    names = [f"{stack}.block.{number}.w" for stack in ("encoder", "decoder") for number in range(11)]
    names += ["shared.weight", "encoder.final_norm.weight", "decoder.final_norm.weight", "lm_head.weight"]
    save_file({name: torch.zeros(4) for name in names}, tmp_path / "t5.safetensors")
    first, second = wp.split(tmp_path / "t5.safetensors", workers=2, dry_run=True)["bundles"]
    assert (first["layers"], first["other_tensors"]) == (
        ["encoder.block.0-10"],
        ["encoder.final_norm.weight", "shared.weight"],
    )
    assert (second["layers"], second["other_tensors"]) == (
        ["decoder.block.0-10"],
        ["decoder.final_norm.weight", "lm_head.weight"],
    )


def test_memory_fits_each_worker_or_says_by_how_much_it_cannot(cli, model, tensors, out):
    small, large = cli.json("split", model, "--memory", "25kB,0.1MB", "-o", out)["bundles"]
    assert (small["layers"], large["layers"]) == (["model.layers.0"], ["model.layers.1-3"])
    assert small["bytes"] <= 25_000

    total = sum(tensor.nbytes for tensor in tensors.values())
    wp.split(model, memory=[total], dry_run=True)
    assert "worker0 is short by 7 B" in cli.fails("split", model, "--memory", total - 7, "--dry-run")
    assert "all of model.embed_tokens.weight" in cli.fails("split", model, "--memory", "1kB,1GB", "--dry-run")
    assert "not a size" in cli.fails("split", model, "--memory", "8GB,lots", "--dry-run", status=2)


def test_a_dry_run_shows_who_gets_what_and_writes_nothing(cli, model, out):
    text = cli("split", model, "--workers", 2, "--dry-run", "-o", out)
    assert all(
        word in text for word in ["worker1-node", "model.layers.2-3", "lm_head", "Nothing was written"]
    )
    assert not out.exists()


def test_a_topology_gives_cakes_layout_and_a_master(cli, model, tensors, topology, out):
    cli("split", "--model-path", model, "--topology", topology, "--output", out)
    assert sorted(path.name for path in out.iterdir()) == ["gpu-node", "master-node", "phone-node"]
    node = yaml.safe_load((out / "gpu-node/topology.yml").read_text())
    assert node == {
        "gpu": {
            "host": "10.0.0.1:10128",
            "description": "Büro",
            "layers": ["model.layers.0", "model.layers.1"],
            "vram_bytes": 0,
            "tflops": 0.0,
            "backend": "",
            "hostname": "",
            "os": "",
        }
    }
    assert set(yaml.safe_load((out / "master-node/topology.yml").read_text())) == {"gpu", "phone"}
    phone = {name: tensor for name, tensor in tensors.items() if name.startswith("model.layers.2.")}
    assert_same(share(out, "phone"), phone)
    index = json.loads((out / "phone-node/model/model.safetensors.index.json").read_text())
    assert index["weight_map"] == dict.fromkeys(phone, "reduced.safetensors")
    for name in ("config.json", "tokenizer.json"):
        assert (out / "phone-node/model" / name).read_bytes() == (model / name).read_bytes()
    assert {"lm_head.weight", "model.layers.3.mlp.up_proj.weight"} <= set(share(out, "master"))
    assert_same(wp.load(model, topology=topology, worker="phone"), phone)
    cli("verify", out, "--against", model)


def test_layer_1_does_not_take_layer_10_and_a_tied_head_can_be_listed(tmp_path, topology, out):
    model = write_model(tmp_path / "tied", llama_tensors(layers=11, tied=True))
    topology.write_text("a: {layers: [model.layers.1, lm_head]}")
    wp.split(model, out, topology=topology)
    assert {name.split(".")[2] for name in share(out, "a")} == {"1", "weight"}
    assert "model.embed_tokens.weight" in share(out, "master")


def test_separate_worker_runs_add_up_to_the_same_set(cli, tmp_path, model, topology, out):
    cli("split", model, "--topology", topology, "-o", tmp_path / "at once")
    for worker in ("phone", "master", "gpu"):
        cli("split", model, "--topology", topology, "--worker", worker, "-o", out)
    assert tree(out) == tree(tmp_path / "at once")
    assert "master, gpu, phone" in cli.fails(
        "split", model, "--topology", topology, "--worker", "x", "-o", out, status=2
    )


def test_fine_tunes_that_differ_in_one_value_are_told_apart(cli, tmp_path, model, tensors, out):
    tensors["model.layers.0.mlp.up_proj.weight"][17, 5] += 1
    tuned = write_model(tmp_path / "tuned", tensors)
    # The value is in the first worker's share, so the second's weights are the same in both.
    cli("split", model, "--workers", 2, "--worker", "worker0", "-o", out)
    assert "different models" in cli.fails("split", tuned, "--workers", 2, "--worker", "worker1", "-o", out)
    cli("split", tuned, "--workers", 2, "--worker", "worker1", "-o", tmp_path / "other")
    assert "different models" in cli.fails("merge", out, tmp_path / "other", "-o", tmp_path / "whole")
    assert [path.name for path in out.iterdir()] == ["worker0-node"]


SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_files_as_people_save_them_give_the_same_bundles(tmp_path, model, topology, out, save):
    wp.split(model, tmp_path / "clean", topology=topology)
    wp.split(model, tmp_path / "clean tp", tp=2)
    typed = "# my cluster\n---\n" + TOPOLOGY.replace("[model.layers.2]", "model.layers.02-2  # just one")
    topology.write_bytes(save(typed))
    (model / "config.json").write_bytes(save((model / "config.json").read_text()))
    wp.split(model, out, topology=topology)
    wp.split(model, tmp_path / "tp", tp=2)
    assert (tree(out), tree(tmp_path / "tp")) == (tree(tmp_path / "clean"), tree(tmp_path / "clean tp"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: {layers: [model.blocks.0]}", ['"model.blocks.0"', "matches no tensor", "model.layers.0-3"]),
        ("a: {layers: [lm_head.weight]}", ["matches no tensor"]),
        ("a: {layers: [model.layers.2-99999999999]}", ["past the last layer", "model.layers.4"]),
        ("a: {layers: [model.layers.3-1]}", ["backwards"]),
        ("a: {layers: [model.layers.0-2]}\nb: {layers: [model.layers.2.mlp]}", ["overlaps", '"a"', '"b"']),
        ("../a: {layers: [model.layers.0]}", ['"../a"', "is a path"]),
        ("/tmp/a: {layers: [model.layers.0]}", ["is a path"]),
        ("'a\\b': {layers: [model.layers.0]}", ["is a path"]),
        ("master: {layers: [model.layers.0]}", ["master", "rename"]),
        ("a: {layers: []}", ["no layers"]),
        ("a: {layers: model.layers.0}\na: {layers: model.layers.1}", ["duplicate", "`a` is not allowed"]),
        ("a: {layers: [model.layers.0", ["not a valid topology"]),
        ("# nothing yet\n", ["no workers"]),
    ],
)
def test_a_bad_topology_names_its_fault(cli, tmp_path, model, topology, out, text, words):
    topology.write_text(text)
    before = tree(tmp_path)
    message = cli.fails("split", model, "--topology", topology, "-o", out)
    assert all(word in message for word in words), message
    assert tree(tmp_path) == before


def test_only_files_that_a_model_needs_reach_the_workers(model, out):
    for name in (".env", "optimizer.pt", "train.log", "LICENSE", "modeling_mine.py"):
        (model / name).write_text("x")
    assert wp.split(model, out, workers=2)["left_out"] == ["optimizer.pt", "train.log"]
    assert wp.inspect(out)["side_files"] == ["LICENSE", "config.json", "modeling_mine.py", "tokenizer.json"]


def test_a_model_with_its_own_code_takes_every_module(tmp_path, tensors, out):
    own = write_model(tmp_path / "own", tensors, auto_map={"AutoModel": "net.Net"})
    for folder, left_out in [(write_model(tmp_path / "plain", tensors), ["rotary.py"]), (own, [])]:
        (folder / "rotary.py").write_text("x")
        (folder / "0a1b_merges.txt").write_text("x")
        assert wp.split(folder, out, workers=2, force=True)["left_out"] == left_out
    assert {"rotary.py", "0a1b_merges.txt"} <= set(wp.merge(out, tmp_path / "whole")["files"])
    wp.split(tmp_path / "plain", out, workers=2, force=True)


@pytest.mark.parametrize("tied", [False, True])
def test_ranks_follow_the_model_and_one_worker_has_the_head(tmp_path, topology, tied):
    model = write_model(tmp_path / "model", llama_tensors(tied=tied))
    empty = "  backend:\n  os:\n  hostname:\n  tflops:\n  vram_bytes:\n"
    topology.write_text(
        "a: {layers: lm_head}\nb: {layers: [model.layers.2-3, model.norm]}\n"
        f"c:\n  layers: [model.embed_tokens, model.layers.0-1]\n{empty}"
    )
    bundles = wp.split(model, topology=topology, dry_run=True)["bundles"]
    assert [bundle["worker"] for bundle in bundles] == ["c", "b", "a"]
    topology.write_text("a: {layers: lm_head}\nb: {layers: lm_head}")
    with pytest.raises(wp.LayoutError, match='overlaps worker "a"'):
        wp.split(model, topology=topology, dry_run=True)
