"""Keyed tables: bases, updates, sharing out, batches and the tracker."""

import pickle
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import tree

import weightplane as wp

KEYS = [-(2**63), -7, -1, 0, 3, 4, 11, 2**63 - 1]


@pytest.fixture
def store(tmp_path):
    return wp.Checkpoints(tmp_path / "run")


def columns(keys, value=0.0):
    marks = torch.tensor([key % 1000 for key in keys], dtype=torch.float32) + value
    return {"embedding": marks[:, None].expand(-1, 3), "count": marks.long()}


def as_map(table):
    assert torch.equal(table.columns["count"], table.columns["embedding"][:, 2].long())
    return dict(zip(table.keys.tolist(), table.columns["embedding"][:, 0].tolist(), strict=True))


def test_updates_and_removals_replay_to_any_step(store):
    store.save(0, {"t": wp.Table(KEYS[::-1], columns(KEYS[::-1]))})
    store.save(1, {"t": wp.TableUpdate([99, 3], columns([99, 3], 0.5), removed=[-7, 12345])})
    store.save(2, {"t": wp.TableUpdate([], columns([]))})
    store.save(3, {"t": wp.TableUpdate([-7], columns([-7], 0.25), removed=[99])})
    base = {key: float(key % 1000) for key in KEYS}
    assert as_map(store.load(0)["t"]) == base
    assert as_map(store.load(2)["t"]) == {key: value for key, value in base.items() if key != -7} | {
        3: 3.5,
        99: 99.5,
    }
    assert as_map(store.load()["t"]) == base | {3: 3.5, -7: 993.25}
    assert store.load()["t"].keys.tolist() == KEYS


@pytest.mark.parametrize(
    ("sharding", "owns"),
    [
        ("modulo", lambda key, rank: key % 3 == rank),
        ("recsdk", lambda key, rank: abs(key) % 3 == rank),
        ("unsigned", lambda key, rank: key % 2**64 % 3 == rank),
        ([0, 0], lambda key, rank: rank == 2 * (key >= 0)),
        ({"t": "replicated"}, lambda key, rank: True),
    ],
)
def test_a_table_is_shared_out_by_any_rule(store, sharding, owns):
    store.save(0, {"t": wp.Table(KEYS, columns(KEYS))})
    for rank in range(3):
        table = store.load(rank=rank, world=3, sharding=sharding)["t"]
        assert as_map(table) == {key: key % 1000 for key in KEYS if owns(key, rank)}


def test_the_occupied_rows_of_a_buffer(store):
    keys, buffer = torch.tensor([8, 2, -1, -1]), torch.arange(24.0).reshape(4, 6)
    tables = {
        "first": wp.Table(keys, {"v": buffer[:, :2]}, rows=2),
        "slots": wp.Table([8, 2], {"v": buffer}, rows=[3, 0]),
    }
    store.save(0, tables | {"empty": wp.Table(keys, {"v": buffer}, rows=0)})
    loaded = store.load()
    assert loaded["first"].columns["v"].tolist() == [[6, 7], [0, 1]]
    assert torch.equal(loaded["slots"].columns["v"], buffer[[0, 3]])
    assert loaded["empty"].columns["v"].shape == (0, 6)


def test_a_fixed_capacity_pads_on_request_and_never_drops_rows(store):
    store.save(0, {"t": wp.Table([5, 2], {"v": torch.ones(2)})})
    padded = store.load(capacity=3)["t"]
    assert (padded.keys.tolist(), padded.columns["v"].tolist(), padded.rows) == ([2, 5, -1], [1, 1, 0], 2)
    target = wp.Table(torch.full((3,), 7), {"v": torch.full((3,), 7.0)})
    store.load(into={"t": target})
    assert (target.keys.tolist(), target.rows) == ([2, 5, 7], 2)
    store.load(into={"t": target}, pad=True)
    assert target.columns["v"].tolist() == [1, 1, 0]
    with pytest.raises(wp.MismatchError, match="2 rows of it, which do not fit a capacity of 1"):
        store.load(capacity=1)


def test_a_table_saves_from_and_restores_to_batches(store):
    def batches():
        for start in range(5):
            keys = np.arange(start, 5000, 5)
            yield wp.Table(keys, {"v": keys * 2.0})

    store.save(0, {"t": wp.TableBatches(batches())})
    store.save(1, {"t": wp.TableUpdate(np.array([0]), {"v": np.array([0.0])}, removed=range(4000, 5000))})
    parts = list(store.batches("t", 1500, framework="numpy"))
    assert [len(part.keys) for part in parts] == [1500, 1500, 1000]
    np.testing.assert_array_equal(
        np.concatenate([part.columns["v"] for part in parts]), np.arange(4000) * 2.0
    )


def failing_batches():
    yield wp.Table([1], columns([1]))
    raise RuntimeError("the parameter server is gone")


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("t", wp.Table([1, 2, 1], columns([1, 2, 1])), "duplicate key 1"),
        (
            "t",
            wp.TableBatches([wp.Table([1, 5], columns([1, 5])), wp.Table([5], columns([5]))]),
            "duplicate key 5",
        ),
        ("t", wp.TableBatches(failing_batches()), "parameter server is gone"),
        ("t", wp.Table([1, 2], columns([1])), "ragged"),
        ("t", wp.Table(torch.tensor([1], dtype=torch.int32), columns([1])), "I64"),
        ("t", wp.Table([1], columns([1]), rows=[1]), "is in row 1"),
        ("t", wp.TableUpdate([1], columns([1]) | {"embedding": torch.ones(1, 4)}), r"F32 \[3\].*F32 \[4\]"),
        ("t", wp.TableUpdate([1], columns([1]) | {"count": torch.ones(1)}), "count: I64.*count: F32"),
        ("t", wp.TableUpdate([1], columns([1]), removed=[1]), "both updated and removed"),
        ("new", wp.TableUpdate([1], columns([1])), "no base"),
    ],
)
def test_a_bad_table_is_named_and_changes_nothing(store, name, table, message):
    store.save(0, {"t": wp.Table(KEYS, columns(KEYS))})
    before = tree(Path(store.path))
    with pytest.raises(wp.Error, match=f'table "{name}".*{message}'):
        store.save(1, {name: table})
    assert tree(Path(store.path)) == before


def test_an_update_costs_its_own_rows_and_chains_stay_short(store):
    keys = torch.arange(20_000)
    store.save(0, {"t": wp.Table(keys, {"v": torch.zeros(20_000, 64)})})
    for step in range(1, 41):
        saved = store.save(
            step, {"t": wp.TableUpdate(keys[:200] * 7, {"v": torch.full((200, 64), float(step))})}
        )
        assert saved["bytes"] < 1.05 * 200 * 256
    assert saved["total_bytes"] < 1.15 * 20_000 * 256
    assert store.load()["t"].columns["v"][:8, 0].tolist() == [40, 0, 0, 0, 0, 0, 0, 40]


def test_the_keys_of_a_failed_save_cannot_be_lost(store):
    weight, tracker = torch.zeros(100, 1000), wp.RowTracker()
    store.save(0, {"t": tracker.table({"v": weight})})
    weight[:9] += 1
    tracker.touch(range(9))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(wp.StorageError, match="too large"):
            store.save_async(1, {"t": tracker.update({"v": weight})}).wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    with pytest.raises(wp.MismatchError, match="key 0 was in an update that failed"):
        store.save(2, {"t": wp.TableUpdate([50], {"v": weight[:1]})})
    tracker.remove([8, 20])
    tracker.touch([20])
    store.save_async(2, {"t": tracker.update({"v": weight})})
    assert len(tracker.update({"v": weight}).keys) == 0
    assert torch.equal(store.load()["t"].columns["v"], torch.cat([weight[:8], weight[9:]]))


def embedding_run(store, kind, make_optimizer, steps, seed):
    """Train, with a save after each step, from wherever the store is."""
    torch.manual_seed(seed)
    embedding = kind(500, 4, sparse=kind is torch.nn.EmbeddingBag)
    optimizer, tracker = make_optimizer(embedding.parameters()), wp.RowTracker(embedding)
    slots = {"weight": embedding.weight} | (
        {"sum": state["sum"]} if (state := optimizer.state[embedding.weight]) else {}
    )
    target = {"table": wp.Table(None, slots)}
    if (start := store.resume(into=target)) is None:
        store.save(start := 0, {"table": tracker.table(slots)})
    for step in range(start + 1, steps + 1):
        optimizer.zero_grad()
        embedding(
            torch.randint(500, (3, 4), generator=torch.Generator().manual_seed(step))
        ).square().sum().backward()
        optimizer.step()
        pending = store.save_async(step, {"table": tracker.update(slots)})
    return embedding.weight.detach(), pending.wait()


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("kind", [torch.nn.Embedding, torch.nn.EmbeddingBag])
def test_a_resumed_embedding_with_adagrad_matches_an_unbroken_run(tmp_path, store, kind):
    unbroken, _ = embedding_run(wp.Checkpoints(tmp_path / "unbroken"), kind, torch.optim.Adagrad, 8, seed=0)
    embedding_run(store, kind, torch.optim.Adagrad, 4, seed=0)
    resumed, last = embedding_run(wp.Checkpoints(store.path), kind, torch.optim.Adagrad, 8, seed=1)
    assert torch.equal(resumed, unbroken)
    assert last["bytes"] < 1000


def test_an_optimizer_that_moves_every_row_touches_every_row(store):
    weight, _ = embedding_run(store, torch.nn.Embedding, torch.optim.AdamW, 3, seed=0)
    assert torch.equal(store.load()["table"].columns["weight"], weight)


def test_rows_that_are_their_keys_are_never_scrambled(store):
    weight, target = torch.arange(6.0), torch.zeros(6)
    store.save(0, {"t": wp.Table(None, {"v": weight})})
    store.save(1, {"t": wp.TableUpdate([], {"v": weight[:0]}, removed=[1])})
    with pytest.raises(wp.MismatchError, match="5 keys are not the row numbers of the 6 rows"):
        store.load(into={"t": wp.Table(None, {"v": target})})
    assert not target.any()
    store.load(0, into={"t": wp.Table(None, {"v": target})}, rank=1, world=2)
    assert torch.equal(target, weight)


def test_a_trackers_changes_follow_only_the_version_that_they_are_since(tmp_path, store):
    buffers, tracker, other = {"v": torch.zeros(4)}, wp.RowTracker(), wp.Checkpoints(tmp_path / "other")
    other.save(0, {"t": wp.Table(None, buffers)})
    store.save(0, {"t": tracker.table(buffers)})
    store.save(1, {"t": tracker.update(buffers)})
    tracker.remove([2])
    store.resume(0)
    for wrong in (other, store):
        with pytest.raises(wp.MismatchError, match="since another version"):
            wrong.save(1, {"t": tracker.update(buffers)})
    tracker.clear()
    store.save(1, {"t": tracker.update(buffers)})
    assert store.load()["t"].keys.tolist() == [0, 1, 2, 3]


def test_the_tracker_goes_by_gradients_or_else_by_lookups():
    embedding = torch.nn.Embedding(9, 2, padding_idx=0)
    tracker, buffers = wp.RowTracker(embedding), {"v": embedding.weight}
    pickle.loads(pickle.dumps(embedding))(torch.tensor([7]))
    embedding(torch.tensor([0, 3])).sum().backward()
    assert tracker.update(buffers).keys.tolist() == [0, 3]
    tracker.clear()
    embedding(torch.tensor([0, 5])).sum().backward()
    torch.optim.SGD(embedding.parameters()).step()
    assert tracker.update(buffers).keys.tolist() == [3, 5]
