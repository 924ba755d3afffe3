"""The planner from Python."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import traffic

import weightplane as wp
from weightplane.experts import Table, plan

README_LOADS = [[100, 80, 20, 20, 10, 10, 10, 10]]


@pytest.fixture(scope="module")
def windows():
    return traffic.generated("lognormal", 8, 256, 3)


def test_tensorrt_llms_example_is_beaten():
    placement = plan(README_LOADS, gpus=4, slots=12)
    assert placement.imbalance == pytest.approx(traffic.imbalance(placement.slots, np.array(README_LOADS), 4))
    assert placement.imbalance < 70 / 65
    assert (placement.moves, placement.previous_imbalance) == ([], None)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda loads: loads.astype(">u2"),
        lambda loads: np.stack([loads // 2, loads - loads // 2]),
        lambda loads: torch.tensor(loads, dtype=torch.bfloat16),
        lambda loads: torch.tensor(loads, dtype=torch.float32, requires_grad=True),
    ],
)
def test_loads_of_any_kind_give_the_same_plan(convert):
    loads = np.random.default_rng(0).integers(0, 200, (3, 16))
    given = convert(loads)
    slots = plan(given, gpus=4, slots=20).slots
    assert isinstance(slots, torch.Tensor if isinstance(given, torch.Tensor) else np.ndarray)
    assert slots.tolist() == plan(loads, gpus=4, slots=20).slots.tolist()


def test_a_replan_reports_its_moves(windows):
    old = plan(windows[0], gpus=32, slots=288, nodes=4)
    new = pickle.loads(pickle.dumps(plan(windows[1], gpus=32, slots=288, nodes=4, current=old)))
    assert 0 < new.copied == pytest.approx(traffic.copied(old.slots, new.slots, 32))
    assert new.previous_imbalance == pytest.approx(traffic.imbalance(old.slots, windows[1], 32))
    assert new.previous_imbalance == wp.experts.imbalance(windows[1], old, gpus=32)
    moved = old.slots.copy()
    for move in new.moves:
        assert old.slots[move.layer, move.source_slot] == move.expert
        assert (move.gpu, move.source_gpu) == (move.slot // 9, move.source_slot // 9)
        assert move.source == ("same_node" if move.gpu // 8 == move.source_gpu // 8 else "other_node")
        moved[move.layer, move.slot] = move.expert
    assert (moved == new.slots).all()


@pytest.mark.parametrize("cluster", [{"gpus": 32}, {"gpus": 32, "nodes": 4, "groups": 8}, {"gpus": 144}])
def test_tolerances_and_budgets_trade_copies_for_balance(windows, cluster):
    old, fresh = (plan(loads, slots=288, **cluster) for loads in windows[:2])
    tolerant = [
        plan(windows[1], slots=288, current=old, tolerance=each, **cluster) for each in (0.05, 0.02, 0)
    ]
    for placement, tolerance in zip(tolerant, (0.05, 0.02, 0), strict=True):
        assert (np.divide(placement.layer_imbalance, fresh.layer_imbalance) <= 1 + tolerance + 1e-9).all()
    assert tolerant[0].copied < tolerant[1].copied < tolerant[2].copied < 0.6

    frugal = [plan(windows[1], slots=288, current=old, budget=each, **cluster) for each in (0, 8, 40)]
    assert [len(each.moves) for each in frugal] == pytest.approx([0, 7.5, 39], abs=1)
    assert len(frugal[1].moves) <= 8
    assert frugal[0].previous_imbalance == frugal[0].imbalance > frugal[1].imbalance > frugal[2].imbalance


@pytest.mark.parametrize("picks", [1e4, 1e5, 1e7])
@pytest.mark.parametrize("cluster", [{"gpus": 32}, {"gpus": 32, "nodes": 4, "groups": 8}, {"gpus": 144}])
def test_sampling_noise_moves_next_to_nothing(picks, cluster):
    base = traffic.KINDS["lognormal"](np.random.default_rng(0), 24, 256)
    first, second = (traffic.drifting(base, 1, seed, picks)[0] for seed in (1, 2))
    old = plan(first, slots=288, **cluster)
    assert plan(second, slots=288, current=old, **cluster).copied < 0.01


def test_loads_that_are_not_counts_are_taken_as_exact():
    old, loads = [[0, 1, 2, 3]], np.array([[3, 3, 1, 1]])
    assert not plan(loads, gpus=2, slots=4, current=old).moves
    for exact in ({"loads": loads / 8}, {"loads": loads, "noise": 0}, {"loads": loads, "tolerance": 0.01}):
        assert plan(**exact, gpus=2, slots=4, current=old).imbalance == 1


def test_a_dead_gpus_experts_come_from_elsewhere(windows):
    old = plan(windows[0], gpus=32, slots=320, nodes=4, groups=8)
    new = plan(windows[0], gpus=32, slots=320, nodes=4, groups=8, dead=[3], current=old)
    assert new.by_node
    assert (new.slots[:, 30:40] == -1).all()
    assert all(set(row) == set(range(-1, 256)) for row in new.slots)
    assert "host" in {move.source for move in new.moves}
    assert 3 not in {move.source_gpu for move in new.moves}
    with pytest.raises(wp.LayoutError, match=r"a budget of 1 copies is too small: \d+ are needed"):
        plan(windows[0], gpus=32, slots=320, dead=[3], current=old, budget=1)


def test_groups_that_cannot_stay_on_nodes_are_spread(windows):
    assert not plan(windows[0], gpus=32, slots=288, nodes=4, groups=8, dead=[0]).by_node
    assert not plan(windows[0], gpus=144, slots=288, nodes=18, groups=8).by_node


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"loads": [[1, 2], [3, np.nan]]}, wp.CorruptError, "expert 1 in layer 1 is NaN"),
        ({"loads": [[1, -2]]}, wp.CorruptError, "is -2; loads must be finite and not negative"),
        ({"loads": [[np.inf, 1]]}, wp.CorruptError, "is inf"),
        ({"loads": [[1, 2], [3]]}, wp.UsageError, "all of one length"),
        ({"loads": [[]]}, wp.CorruptError, r"shape \[1, 0\]"),
        ({"loads": np.ones((2, 2), bool)}, wp.CorruptError, "its dtype is bool"),
        ({"loads": None}, wp.UsageError, "not a tensor"),
        ({"gpus": 0}, wp.UsageError, "gpus must be at least 1"),
        ({"gpus": 2.5}, wp.UsageError, "gpus must be a whole number"),
        ({"slots": 13}, wp.LayoutError, "13 slots cannot be divided evenly among 4 GPUs"),
        ({"slots": 4}, wp.LayoutError, "8 experts need a slot each, but the live GPUs have 4"),
        ({"slots": 1 << 40}, wp.UnsupportedError, "limit of 8192"),
        ({"nodes": 3}, wp.LayoutError, "4 GPUs cannot be divided evenly among 3 nodes"),
        ({"nodes": 2, "groups": 6}, wp.LayoutError, "8 experts cannot be divided evenly among 6 groups"),
        ({"groups": 2}, wp.UsageError, "give nodes too"),
        ({"budget": 2}, wp.UsageError, "give current too"),
        ({"dead": [4]}, wp.UsageError, "GPU 4 is marked dead"),
        ({"dead": [0, 1]}, wp.LayoutError, "the live GPUs have 6"),
        ({"dead": np.array([False, True, False, False])}, wp.UsageError, "not a flag for each"),
        ({"tolerance": -0.1}, wp.UsageError, "tolerance must be"),
        ({"current": [[0] * 8]}, wp.MismatchError, "has 8 slots in a layer, where 12 are expected"),
        ({"current": [[8] * 12]}, wp.MismatchError, "holds expert 8 in layer 0"),
        ({"current": [[0] * 12] * 2}, wp.MismatchError, "has 2 layers and the loads 1"),
        ({"current": [[0.5] * 12]}, wp.CorruptError, "0.5 is not an expert's number"),
    ],
)
def test_bad_arguments_are_named(given, error, message):
    with pytest.raises(error, match=message):
        plan(**{"loads": README_LOADS, "gpus": 4, "slots": 12} | given)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_table_deals_picks_out_in_turn(dtype):
    table = Table(torch.tensor([2, 0, 1, 0, -1, 0]), experts=3)
    assert [each.tolist() for each in (table.counts, table.starts, table.slots)] == [
        [3, 1, 1],
        [0, 3, 4],
        [1, 3, 5, 2, 0],
    ]
    picks = torch.tensor([[0, 0, 0, 0, 3], [1, 2, 0, -1, 1]], dtype=dtype).T
    assert table.route(picks).T.tolist() == [[1, 3, 5, 3, 6], [2, 0, 1, 6, 2]]
    assert table.route(picks, rank=4).T.tolist() == [[3, 5, 1, 5, 6], [2, 0, 3, 6, 2]]
    assert table.route(picks[:0]).shape == (0, 2)
    assert table.route(picks).dtype == dtype
    with pytest.raises(wp.UsageError, match="picks must be int32 or int64, not float32"):
        table.route(picks.float())
    with pytest.raises(wp.MismatchError, match="no slot for expert 1"):
        Table([0, 2], experts=3)


def test_planning_needs_no_torch():
    script = """if True:
        import sys, weightplane as wp
        assert "numpy" not in sys.modules
        assert wp.experts.plan([[1, 1]], gpus=2, slots=2).imbalance == 1
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_few_experts_with_all_the_load_get_whole_gpus():
    loads = np.zeros(256)
    loads[::32] = 1000
    even = wp.experts.plan(np.ones(256), gpus=32, slots=288)
    for current in (None, even):
        assert wp.experts.plan(loads, gpus=32, slots=288, current=current).imbalance == pytest.approx(1)


def test_a_gross_imbalance_in_small_counts_is_not_taken_for_noise():
    assert wp.experts.plan([40, 39, 20, 10], gpus=2, slots=4, current=[0, 1, 2, 3]).imbalance < 1.1


@pytest.mark.parametrize("dead", [None, 1, np.int64(1)])
def test_dead_must_be_a_list(dead):
    with pytest.raises(wp.UsageError, match="dead must list the numbers of GPUs"):
        wp.experts.plan([1, 2], gpus=2, slots=4, dead=dead)
