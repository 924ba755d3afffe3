"""`weightplane patch`, and patches as a store's deltas."""

import json
from pathlib import Path

import pytest
import torch
from helpers import assert_same, flip_bit, llama_tensors, tree, write_model
from safetensors.torch import load_file
from stepping import blank, stepped
from test_remote import folder_on, relay  # noqa: F401

import weightplane as wp


@pytest.fixture
def newer(tmp_path, tensors):
    new = stepped(tensors, 1) | {"extra": torch.ones(3), "lm_head.weight": torch.ones(52, 32)}
    del new["model.norm.weight"]
    folder = write_model(tmp_path / "newer", new, note="changed")
    (folder / "tokenizer.json").unlink()
    return folder


def test_make_and_apply(cli, model, newer, tmp_path, out):
    patch = tmp_path / "step.patch"
    report = cli.json("patch", "make", model, newer, "-o", patch, "--workers", 2, "--also-for", "pp=2")
    assert report["bytes"] == patch.stat().st_size
    assert [report[key] for key in ("added", "replaced", "removed")] == [
        ["extra"],
        ["lm_head.weight"],
        ["model.norm.weight"],
    ]
    cli("patch", "apply", model, patch, "-o", out)
    assert_same(load_file(out / "model.safetensors"), load_file(newer / "model.safetensors"))
    assert sorted(tree(out)) == ["config.json", "model.safetensors"]
    assert json.loads((out / "config.json").read_text())["note"] == "changed"
    assert wp.inspect(out)["metadata"] == wp.inspect(newer)["metadata"]

    assert "exists" in cli.fails("patch", "make", model, newer, "-o", patch)
    assert "Removed: model.norm.weight" in cli("patch", "make", model, newer, "-o", patch, "--force")
    weights = model / "model.safetensors"
    assert "input" in cli.fails("patch", "make", model, newer, "-o", weights, "--force")
    assert "tp=N" in cli.fails("patch", "make", model, newer, "-o", patch, "--also-for", "2", status=2)


def test_any_model_on_either_side(model, tensors, tmp_path):
    new, patch = stepped(tensors, 1), tmp_path / "step.patch"
    wp.split(model, tmp_path / "bundles", tp=2)
    wp.Checkpoints(tmp_path / "store").save(7, {"model": new})
    wp.convert(model, tmp_path / "old.pt")
    wp.patch.make_file(tmp_path / "bundles", tmp_path / "store@7", patch)
    wp.patch.apply_file(tmp_path / "old.pt", patch, tmp_path / "new.pt")
    assert_same(torch.load(tmp_path / "new.pt"), new)


def test_tensors_of_many_tiles_with_cut_columns(tmp_path, out):
    old = llama_tensors(layers=1, hidden=512, width=1100, kv=256)
    new, patch = stepped(old, 1), tmp_path / "step.patch"
    wp.patch.make_file(write_model(tmp_path / "old", old), write_model(tmp_path / "new", new), patch, tp=2)
    wp.patch.apply_file(tmp_path / "old", patch, out)
    assert_same(wp.load(out), new)
    wp.patch.apply(old, patch)
    assert_same(old, new)


def test_a_refused_patch_leaves_no_output(cli, model, tensors, tmp_path, out):
    new, patch = write_model(tmp_path / "new", stepped(tensors, 1)), tmp_path / "step.patch"
    wp.patch.make_file(model, new, patch)
    assert "applied already" in cli.fails("patch", "apply", new, patch, "-o", out)
    assert "not a Weightplane patch" in cli.fails("patch", "apply", model, new / "config.json", "-o", out)
    flip_bit(patch, -9)
    assert "damaged" in cli.fails("patch", "apply", model, patch, "-o", out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "new", "step.patch"]


def run(store, steps, start=None):
    """Save these steps, and return what each holds."""
    states, tensors = {}, start or llama_tensors(layers=1, hidden=128, width=256, kv=64)
    for step in steps:
        tensors = states[step] = stepped(tensors, step)
        store.save(step, {"model": tensors, "epoch": step})
    return states


def test_a_store_of_patches_restores_every_step(cli, out, tmp_path):
    states = run(wp.Checkpoints(out, patches=True), range(3))
    # A new process has no copy of the last step, and reads it back.
    store = wp.Checkpoints(out, patches=True)
    states |= run(store, [3, 4], states[2])
    base, *deltas = store.list()
    assert all(delta["kind"] == "delta" and delta["bytes"] < base["bytes"] / 30 for delta in deltas)
    for step, tensors in states.items():
        assert_same(store.load(step)["model"], tensors)
    assert_same(store.load(into={"model": blank(states[4]), "epoch": 0})["model"], states[4])
    assert wp.verify(out)["steps"] == [0, 1, 2, 3, 4]

    states[5] = stepped(states[4], 5)
    wp.save(states[5], tmp_path / "flat")
    cli("checkpoint", "save", tmp_path / "other", f"{out}@4", "--step", 4)
    saved = cli.json("checkpoint", "save", tmp_path / "other", tmp_path / "flat", "--step", 5, "--patches")
    assert saved["bytes"] < base["bytes"] / 30
    assert_same(wp.load(tmp_path / "other@5"), states[5])


def test_retention_compaction_and_folding(out):
    store = wp.Checkpoints(out, patches=True, keep=2)
    states = run(store, range(38), {"w": torch.randn(20_000).bfloat16()})
    assert store.steps() == [36, 37]
    # Step 33 was written whole as well, and the first base has gone.
    assert [path.parent.name[:7] for path in out.glob("versions/*/*.tensors")] == ["step33-"]
    assert len(list(out.glob("versions/*/*.patch"))) == 8 + 4
    assert_same(store.load(36)["model"], states[36])

    assert store.compact()["kind"] == "base"
    store.prune(keep=1)
    assert not list(out.glob("versions/*/*.patch"))
    states |= run(store, [38], states[37])
    assert len(list(out.glob("versions/*/*.patch"))) == 1
    assert_same(store.load()["model"], states[38])


def test_what_is_no_smaller_as_a_patch_is_written_whole(out):
    store = wp.Checkpoints(out, patches=True)
    state = {"model": {"w": torch.randn(9000)}, "same": torch.zeros(6, 500), "twin": torch.zeros(500, 6)}
    for step in range(4):
        state["model"] = stepped(state["model"], step) if step != 2 else state["model"]
        state["moment"] = torch.randn(9000)
        state["same"].view(-1)[step] = state["twin"].view(-1)[min(step, 1)] = 1
        store.save_async(step, state).wait()
        loaded = store.load()
        assert_same(loaded.pop("model") | loaded, {**state["model"], **{k: state[k] for k in loaded}})
    assert all(36_000 < version["bytes"] < 50_000 for version in store.list()[1:])


def test_damage_in_a_chain_is_named_and_a_lost_patch_is_not_built_on(out):
    store = wp.Checkpoints(out, patches=True)
    states = run(store, range(3))
    (patch,) = out.glob("versions/step1-*/*.patch")
    flip_bit(patch, 100)
    with pytest.raises(wp.CorruptError, match=r"step1-.*\.patch"):
        store.load(2)
    with pytest.raises(wp.CorruptError, match="whole steps are 0\n"):
        wp.verify(out)
    states[3] = stepped(states[2], 3, share=0.5)
    wp.Checkpoints(out, patches=True).save(3, {"model": states[3]})
    assert_same(store.load()["model"], states[3])
    states |= run(store, [4], states[3])
    next(out.glob("versions/step4-*/*.patch")).unlink()
    states |= run(store, [5], states[4])
    assert_same(store.load()["model"], states[5])


def test_the_fixture_of_a_store_with_patches_is_read():
    fixtures = Path(__file__).parent / "fixtures"
    store = wp.Checkpoints(fixtures / "store-v1-patches")
    assert [version["kind"] for version in store.list()] == ["base", "delta"]
    for step, name in enumerate(["old", "new"]):
        assert_same(store.load(step), load_file(fixtures / f"patch-v1/{name}.safetensors"))


@pytest.mark.full
def test_a_rank_fetches_only_its_tiles_from_s3(relay, tmp_path):  # noqa: F811
    old, root = llama_tensors(layers=2, hidden=256, kv=128, width=1024, vocab=52), folder_on("S3")
    model, new = write_model(tmp_path / "old", old), write_model(tmp_path / "new", stepped(old, 1, 0.4))
    size = wp.patch.make_file(model, new, f"{root}/step.patch", tp=4)["bytes"]
    store = wp.Checkpoints(f"{root}/store", patches=True, layouts={"tp": 4})
    store.save(0, old, files=model)
    shares = [wp.load(model, tp=4, rank=2) for _ in range(2)]
    follower = store.follow(into=shares[1], tp=4, rank=2)
    follower.poll()
    store.save(1, wp.load(new), files=model)
    for update in (lambda: wp.patch.apply(shares[0], f"{root}/step.patch", tp=4, rank=2), follower.poll):
        before = relay.received
        update()
        assert 0.2 * size < relay.received - before < 0.45 * size
    for share in shares:
        assert_same(share, wp.load(new, tp=4, rank=2))
