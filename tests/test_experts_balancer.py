"""The runtime: on one rank, and on threads that are the ranks of a group."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from experts_ranks import on_ranks

import weightplane as wp
from weightplane.experts import Balancer


def started(layers=2, **settings):
    """Four experts in two slots on each rank. A slot's weight is its expert's number."""
    balancer = Balancer(layers=layers, experts=4, **{"slots": 4, "noise": 0} | settings)
    slots = np.full((layers, balancer.local_slots), -1.0)
    for layer in range(layers):
        balancer.register(layer, "weight", slots=slots[layer], experts=np.arange(4.0))
    balancer.start()
    return balancer, slots


def run_pass(balancer, picks, layers=2, **switches):
    with balancer.iteration(**switches):
        for layer in range(layers):
            with balancer.layer(layer):
                balancer.route(layer, np.array(picks))


def test_picks_are_summed_over_chunks_and_ranks_and_decay():
    def work(group):
        balancer, _ = started(group=group, decay=0.5, updates_per_iteration=0)
        with balancer.iteration(), balancer.layer(1):
            for chunk in ([0, 0, 9], [group.rank, -1]):
                balancer.route(1, np.array(chunk))
        run_pass(balancer, [3] * 50, statistics=False)
        run_pass(balancer, [2])
        return balancer.loads.tolist()

    assert [rank.result() for rank in on_ranks(2, work)] == [[[0, 0, 2, 0], [2.5, 0.5, 2, 0]]] * 2


def test_layers_take_turns_after_the_warm_up():
    def work(group):
        balancer, slots = started(5, group=group, updates_per_iteration=2, warmup=2)
        first, changed = balancer.placement.slots, []
        for step in range(9):
            if step == 5:
                balancer.warm_up(2)
            # Layers 3 and 4 run on one rank alone.
            run_pass(balancer, [0, 1], layers=3 + 2 * group.rank, updates=step != 3)
            now = balancer.placement.slots
            assert np.array_equal(slots, now[:, 2 * group.rank :][:, :2])
            changed.append(np.flatnonzero((now != first).any(1)).tolist())
        return changed, balancer.copies, balancer.bytes_copied

    turns = [[], [], [0, 3], [0, 3], *[[0, 1, 3, 4]] * 3, *[[0, 1, 2, 3, 4]] * 2]
    assert [rank.result() for rank in on_ranks(2, work)] == [(turns, 10, 5 * 8)] * 2


def test_pitched_weights_and_their_scales_move_together_and_refresh():
    weights, scales = torch.randn(4, 6, 12).to(torch.float8_e4m3fn)[..., :10], torch.randn(4)

    def work(group):
        with Balancer(layers=1, experts=4, slots=6, group=group, decay=0.1) as balancer:
            # The slots are blocks of columns of one matrix, so their rows interleave.
            matrix = torch.zeros(6, 3, 16, dtype=torch.uint8)
            slots, slot_scales = matrix.view(weights.dtype).transpose(0, 1)[..., :10], torch.zeros(3)
            balancer.register(0, "weight", slots=slots, experts=weights)
            balancer.register(0, "scale", slots=slot_scales, experts={0: scales[0]})
            balancer.register(0, "scale", experts={expert: scales[expert] for expert in (1, 2, 3)})
            balancer.start()
            for step in range(16):
                if step == 9:
                    balancer.refresh({0: {"weight": list(weights), "scale": -scales}})
                with balancer.iteration(step), balancer.layer(0):
                    own = balancer.placement.slots[0, 3 * group.rank :][:3]
                    assert torch.equal(slots.float(), weights.float()[own])
                    assert torch.equal(slot_scales, scales[own] * (1 if step < 9 else -1))
                    balancer.route(0, torch.full((999,), step // 4))
            assert not matrix[..., 10:].any()
            return balancer.copies

    assert all(rank.result() >= 3 for rank in on_ranks(2, work))


def test_initial_assignments_and_the_offset_by_rank(tmp_path):
    (tmp_path / "eplb.yaml").write_text("num_slots: 6\ninitial_global_assignments: {7: [3, 0, 1, 2, 1, 0]}\n")

    def work(group, **settings):
        balancer, slots = started(1, group=group, slots=6, initial=tmp_path / "eplb.yaml", **settings)
        assert (balancer.table(0).slots.tolist(), balancer.placement.layer_ids) == ([1, 5, 2, 4, 3, 0], [7])
        with balancer.iteration(updates=False), balancer.layer(0):
            return slots[0].tolist(), balancer.route(0, np.array([0, 0, 0, 3])).tolist()

    assert [rank.result() for rank in on_ranks(2, work)] == [
        ([3, 0, 1], [1, 5, 1, 0]),
        ([2, 1, 0], [5, 1, 5, 0]),
    ]
    assert on_ranks(2, lambda group: work(group, offset_by_rank=False))[1].result()[1] == [1, 5, 1, 0]
    with pytest.raises(wp.MismatchError, match="no slot for expert 3 in layer 0"):
        Balancer(layers=1, experts=4, slots=4, initial=[[0, 1, 2, 2]])


def test_calls_out_of_order_are_errors():
    def refused(message, call, *args):
        with pytest.raises(wp.UsageError, match=message):
            call(*args)

    refused("has not been started", Balancer(layers=1, experts=1, slots=1).begin)
    balancer, _ = started()
    refused("cannot begin iteration 1: .* iteration 0 is next", balancer.begin, 1)
    refused("no iteration has begun", balancer.layer(0).__enter__)
    refused("cannot register weights", lambda: balancer.register(0, "late", slots=np.zeros(4)))
    balancer.begin(0)
    refused("iteration 0 has not ended", balancer.begin, 1)
    refused("cannot refresh", balancer.refresh)
    refused("cannot end iteration 1", balancer.end, 1)
    refused("it has not been entered", balancer.route, 0, np.array([0]))
    refused("there is no layer 2", balancer.layer(2).__enter__)
    with balancer.layer(0):
        refused("layer 0 has not been left", balancer.end, 0)
    refused("already run in this iteration", balancer.layer(0).__enter__)
    balancer.end(0)
    refused("cannot begin iteration 0", balancer.begin, 0)
    balancer.close()
    balancer.close()
    refused("the balancer is closed", balancer.begin)


SHARED = torch.zeros(3, 4)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({}, "layer 0 has no weights"),
        ({"slots": torch.zeros(2, 4)}, '"w" of expert 0 in layer 0 is not registered'),
        (
            {"slots": torch.zeros(1, 4), "experts": torch.zeros(2, 4)},
            '"w" of slot 1 in layer 0 is not registered',
        ),
        ({"slots": torch.zeros(3, 4)}, "there is no local slot 2"),
        (
            {"slots": torch.zeros(2, 4), "experts": torch.zeros(2, 5)},
            r"is F32 \[5\], but its slots are F32 \[4\]",
        ),
        ({"slots": torch.zeros(2, 4), "experts": torch.zeros(2, 4).int()}, r"is I32 \[4\]"),
        (
            {"slots": SHARED[:2], "experts": SHARED[1:]},
            'slot 1 in layer 0 shares memory with "w" of expert 0',
        ),
        ({"slots": [SHARED[:, :2], SHARED[:, 1:3]], "experts": torch.zeros(2, 3, 2)}, 'with "w" of slot 1'),
        (
            {"slots": torch.zeros(2, 1).expand(2, 4), "experts": torch.zeros(2, 4)},
            "shares memory with itself",
        ),
        ({"slots": np.frombuffer(bytes(16))}, "read-only"),
    ],
)
def test_weights_must_be_whole_alike_and_apart(weights, message):
    def start():
        balancer = Balancer(layers=1, experts=2, slots=2)
        balancer.register(0, "w", **weights)
        balancer.start()

    with pytest.raises(wp.Error, match=message):
        start()


def test_a_refresh_is_checked_before_anything_is_written():
    balancer, slots = started()
    good = {"weight": np.arange(4.0) + 10}
    for bad in ({"scale": np.zeros(4)}, {"weight": np.zeros(3)}, {"weight": np.zeros(4, "f4")}):
        with pytest.raises(wp.MismatchError):
            balancer.refresh({0: good, 1: bad})
    assert slots.tolist() == [[0, 1, 2, 3]] * 2
    balancer.refresh({0: good})
    good["weight"] += 10
    balancer.refresh()
    assert slots.tolist() == [[20, 21, 22, 23], [0, 1, 2, 3]]


def test_ranks_that_disagree_all_fail():
    def other_switches(group):
        run_pass(started(group=group)[0], [0], updates=group.rank == 0)

    def one_has_no_weights(group):
        started(group=group) if group.rank else Balancer(
            layers=2, experts=4, slots=4, noise=0, group=group
        ).start()

    def one_refreshes(group):
        balancer, _ = started(group=group)
        if group.rank:
            balancer.refresh({0: {"weight": np.ones(4)}})
        run_pass(balancer, [0])

    def other_decays(group):
        started(group=group, decay=group.rank)

    for work in (other_decays, other_switches, one_has_no_weights, one_refreshes):
        assert all(isinstance(rank.exception(), wp.MismatchError) for rank in on_ranks(2, work))


@pytest.mark.parametrize("closes", [True, False])
def test_the_weights_are_let_go_even_with_updates_queued(closes):
    balancer, slots = started(updates_per_iteration=2)
    run_pass(balancer, [0])
    held = weakref.ref(slots)
    del slots
    assert held() is not None
    if closes:
        balancer.close()
    else:
        del balancer
    gc.collect()
    assert held() is None


def test_ranks_share_one_host_copy(tmp_path):
    read = []

    def weights(expert):
        read.append(expert)
        return {"up/weight": torch.full((3,), expert), "scale": torch.tensor(-expert)}

    for rank in on_ranks(3, lambda group: wp.experts.share(5, weights, group=group, folder=tmp_path)):
        stacked = {name: torch.stack(each).tolist() for name, each in rank.result().items()}
        assert stacked == {"up/weight": [[each] * 3 for each in range(5)], "scale": [0, -1, -2, -3, -4]}
    assert sorted(read) == [0, 1, 2, 3, 4]

    failed = on_ranks(
        2, lambda group: wp.experts.share(2, {0: weights(0)}.__getitem__, group=group, folder=tmp_path)
    )
    assert str(failed[0].exception()) == "rank 1 could not share its experts"
    assert isinstance(failed[1].exception(), KeyError)
    assert not list(tmp_path.iterdir())


def test_another_thread_may_read_the_state_during_a_call():
    def work(group):
        balancer, _ = started(group=group)
        if group.rank == 1:
            is_read.wait(0.3)
            return run_pass(balancer, [0])
        with ThreadPoolExecutor(1) as pool:
            # The pass waits for rank 1 in its all-reduce.
            passing = pool.submit(run_pass, balancer, [0])
            try:
                while not passing.done():
                    assert balancer.loads.sum() in (0, 4)
            finally:
                is_read.set()
            return passing.result()

    is_read = threading.Event()
    assert [rank.result() for rank in on_ranks(2, work)] == [None, None]


@pytest.mark.parametrize("group", ["gloo", 1])
def test_what_is_not_a_group_is_refused(group):
    with pytest.raises(wp.UsageError, match=r"group must be a wp\.Group or a torch process group"):
        Balancer(layers=1, experts=1, slots=1, group=group)
