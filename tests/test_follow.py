"""Replicas that follow a store."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_same, flip_bit, llama_tensors, write_model
from launch import run_ranks
from stepping import blank, cloned, stepped
from test_remote import folder_on

import weightplane as wp

JOBS = Path(__file__).with_name("follow_jobs.py")


def big():
    return llama_tensors(layers=2, hidden=64, width=96, kv=32, vocab=52)


@pytest.fixture(params=["disk", *(pytest.param(server, marks=pytest.mark.full) for server in ("S3", "HDFS"))])
def anywhere(request, out):
    return out if request.param == "disk" else folder_on(request.param)


def test_in_step_behind_late_and_rolled_back(anywhere):
    store, states = (
        wp.Checkpoints(anywhere, patches=True, keep=3),
        {-1: {"w": torch.randn(300, 500).bfloat16()}},
    )
    replica, late = blank(states[-1]), blank(states[-1])
    follower = wp.Checkpoints(anywhere).follow(into=replica)

    def save(step, seed):
        states[step] = stepped(states[step - 1], seed)
        store.save(step, {"model": states[step], "optimizer": {"moment": torch.randn(3)}})

    def reaches(step, *, read):
        assert (follower.poll(), follower.poll(), follower.step) == (step, None, step)
        assert follower.last == {"step": step, "patched": 1 - read, "read": read}
        assert_same(replica, states[step])

    assert (follower.poll(), follower.step) == (None, None)
    save(0, 0)
    reaches(0, read=1)
    save(1, 1)
    reaches(1, read=0)
    for step in range(2, 7):
        save(step, step)
    reaches(6, read=0)
    assert store.follow(into={"model": late}).wait(6) == 6
    assert_same(late, states[6])

    store.resume(4)
    save(5, 50)
    reaches(5, read=1)
    store.compact()
    assert follower.poll() is None
    save(6, 60)
    reaches(6, read=0)
    save(7, 70)
    store.compact()
    store.prune(keep=1)
    reaches(7, read=1)


def test_a_new_base_does_not_interrupt_the_patches(out):
    store, tensors = wp.Checkpoints(out, patches=True, keep=1), {"w": torch.randn(20_000).bfloat16()}
    replicas = {every: blank(tensors) for every in (1, 5, 39)}
    followers = {every: store.follow(into=replica) for every, replica in replicas.items()}
    for step in range(40):
        tensors = stepped(tensors, step)
        store.save(step, tensors)
        for every in [every for every in replicas if step % every == 0]:
            assert followers[every].poll() == step
            assert followers[every].last["read"] == (step == 0 or every == 39)
            assert_same(replicas[every], tensors)


def test_damage_changes_nothing_and_a_replica_that_strayed_is_read_again(out):
    store, first = wp.Checkpoints(out, patches=True), big()
    second, replica = stepped(first, 1), blank(first)
    follower = store.follow(into=replica)
    store.save(1, first)
    follower.poll()
    store.save(2, second)
    (patch,) = out.glob("versions/*/*.patch")
    flip_bit(patch, -30)
    with pytest.raises(wp.CorruptError):
        follower.poll()
    assert follower.step == 1
    assert_same(replica, first)

    flip_bit(patch, -30)
    replica["lm_head.weight"][3, 3] += 1
    assert follower.poll() == 2
    assert_same(replica, second)
    with pytest.raises(wp.NotFoundError, match="step 3 did not come"):
        follower.wait(3, timeout=0)


def test_a_failure_while_writing_is_made_good_by_the_next_poll(out):
    store, first, replica = wp.Checkpoints(out), big(), blank(big())
    follower = store.follow(into=replica)
    store.save(1, first)
    follower.poll()
    store.save(2, stepped(first, 1))
    flip_bit(next(out.glob("versions/step2-*/*.tensors")), 70_000)
    with pytest.raises(wp.PartialWrite):
        follower.poll()
    assert follower.step is None
    store.resume(1)
    store.save(2, first)
    assert follower.poll() == 2
    assert_same(replica, first)


def test_a_module_with_tied_weights_and_what_does_not_match(out):
    def network():
        net = torch.nn.Sequential(torch.nn.Embedding(500, 8), torch.nn.Linear(8, 500))
        net[1].weight = net[0].weight
        return net

    trainer, replica, store = network(), network(), wp.Checkpoints(out, patches=True)
    state = {"model": replica, "epoch": None}
    follower = store.follow(into=state)
    for step in range(4):
        trainer.load_state_dict(stepped(trainer.state_dict(), step))
        store.save(step, {"model": trainer if step < 2 else dict(trainer.named_parameters()), "epoch": step})
        assert (follower.poll(), state["epoch"]) == (step, step)
        assert_same(replica.state_dict(), trainer.state_dict())
    assert follower.last["read"] == 0

    before = cloned(replica.state_dict())
    store.save(4, {"model": stepped(before, 9) | {"more": torch.ones(1)}, "epoch": 4})
    with pytest.raises(wp.MismatchError, match=r'"model\.more" is not expected'):
        follower.poll()
    assert_same(replica.state_dict(), before)


def test_a_target_that_fails_to_take_a_step_gets_it_at_the_next_poll(out):
    class Engine:
        weights, is_busy = {"w": torch.zeros(9)}, False

        def state_dict(self):
            return cloned(self.weights)

        def load_state_dict(self, weights):
            if self.is_busy:
                raise RuntimeError("busy")
            self.weights = weights

    store, engine, state = wp.Checkpoints(out), Engine(), {"w": torch.ones(9)}
    follower = store.follow(into=engine)
    store.save(1, {"model": state})
    engine.is_busy = True
    with pytest.raises(wp.PartialWrite, match="busy"):
        follower.poll()
    assert follower.step is None
    engine.is_busy = False
    assert follower.poll() == 1
    assert_same(engine.weights, state)


def test_tied_weights_gain_a_name_in_the_store(out):
    first = torch.randint(1000, (5000,))
    store, replica = wp.Checkpoints(out, patches=True), dict.fromkeys("ab", torch.zeros_like(first))
    follower = store.follow(into=replica)
    store.save(1, {"a": first})
    follower.poll()
    store.save(2, dict.fromkeys("ab", first + 1))
    assert follower.poll() == 2
    assert torch.equal(replica["b"], first + 1)


def test_another_view_or_other_keys_are_read_again(out):
    weight, table = torch.randn(4, 4), wp.Table([3, 5], {"row": torch.randn(2, 3)})
    rows = torch.zeros(2, 3)
    target = {"w": torch.zeros(4, 4), "users": wp.Table(torch.zeros(2, dtype=torch.int64), {"row": rows})}
    store = wp.Checkpoints(out)
    follower = store.follow(into=target)
    store.save(1, {"w": weight, "users": table})
    follower.poll()
    target |= {"w": target["w"].T, "users": wp.Table(torch.zeros(2, dtype=torch.int64), {"row": rows})}
    store.save(2, {"w": weight, "users": wp.TableUpdate([], {"row": rows[:0]})})
    follower.poll()
    assert torch.equal(target["w"], weight)
    assert target["users"].keys.tolist() == [3, 5]


def test_ranks_follow_with_their_shares(out, tmp_path):
    tensors = big()
    model = write_model(tmp_path / "model", tensors)
    store = wp.Checkpoints(out, patches=True, layouts=[{"tp": 2}])
    ranks = [{"tp": 2, "pp": 2, "rank": rank} for rank in range(4)] + [{"workers": 2, "rank": 1}]
    shares = [blank(wp.load(model, **who)) for who in ranks]
    followers = [store.follow(into=share, **who) for share, who in zip(shares, ranks, strict=True)]
    finer = store.follow(into=blank(wp.load(model, tp=4, rank=0)), tp=4, rank=0)
    for step in range(3):
        tensors = stepped(tensors, step)
        store.save(step, {"model": tensors}, files=model)
        for follower, share, who in zip(followers, shares, ranks, strict=True):
            assert follower.poll() == step
            assert (follower.last["patched"] > 0) == (step > 0)
            assert_same(share, wp.load(f"{out}@{step}", **who))
        if step == 0:
            finer.poll()
    assert_same(store.load()["model"], tensors)
    with pytest.raises(wp.LayoutError, match="would cut a tile"):
        finer.poll()
    with pytest.raises(wp.LayoutError, match="config"):
        wp.Checkpoints(tmp_path / "bare", patches=True, layouts={"tp": 2}).save(0, tensors)


def test_tables_are_updated_in_place(out):
    def table(rows):
        return wp.Table(torch.zeros(rows, dtype=torch.int64), {"row": torch.zeros(rows, 3)})

    store, chance, dense = wp.Checkpoints(out), random.Random(0), torch.randn(30, 3)
    start = {
        "users": wp.Table(range(-90, 90), {"row": torch.randn(180, 3)}),
        "items": wp.Table(None, {"row": dense}),
    }
    store.save(0, start)
    targets = [{"users": table(200), "items": wp.Table(None, {"row": torch.zeros(30, 3)})} for _ in range(3)]
    selections = [{"pad": True}, {"rank": 1, "world": 2, "pad": True}, {"pad": True}]
    followers = [store.follow(into=target, **own) for target, own in zip(targets, selections, strict=True)]
    for step in range(1, 13):
        keys, items = chance.sample(range(-100, 100), 8), chance.sample(range(30), 2)
        dense[items] = torch.randn(2, 3)
        users = wp.TableUpdate(keys[:5], {"row": torch.randn(5, 3)}, removed=keys[5:])
        store.save(step, {"users": users, "items": wp.TableUpdate(items, {"row": dense[items]})})
        for follower, target, own in list(zip(followers, targets, selections, strict=True))[
            : 3 - bool(step % 4)
        ]:
            is_first = follower.step is None
            assert follower.poll() == step
            assert follower.last["read"] == 2 * is_first
            found, expected = target["users"], store.load(only="users", capacity=200, **own)["users"]
            assert found.rows == expected.rows
            assert_same(found.columns | {"keys": found.keys}, expected.columns | {"keys": expected.keys})
            assert torch.equal(target["items"].columns["row"], dense)

    before = targets[0]["users"].keys.clone()
    many = wp.TableUpdate(range(500, 560), {"row": torch.ones(60, 3)})
    store.save(13, {"users": many, "items": wp.TableUpdate([], {"row": dense[:0]})})
    with pytest.raises(wp.MismatchError, match="capacity of 200"):
        followers[0].poll()
    assert torch.equal(targets[0]["users"].keys, before)


@pytest.mark.full
def test_a_sharded_trainer_writes_patches(out):
    assert run_ranks(2, JOBS, "sharded_trainer", out) == [0, 0]


@pytest.mark.full
def test_the_example(out, tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    AutoModelForCausalLM.from_config(LlamaConfig(**sizes)).save_pretrained(tmp_path / "model")
    example = Path(__file__).parent.parent / "examples/follow_training.py"
    command = [sys.executable, example, "--model", tmp_path / "model", "--store", out, "--steps", "6"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=900).stdout
    assert "killed" in printed
    assert printed.count("equals the trainer's export") == 2 * 7 - 2


@pytest.mark.full
def test_over_a_group(out):
    assert run_ranks(3, JOBS, "over_a_group", out) == [0, 0, 0]
