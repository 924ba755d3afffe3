"""Against vLLM's and SGLang's own classes, from their wheels. No engine is started."""

import engines
import numpy as np
import pytest
import torch
import traffic
from balancing import CASES, follow, planners

import weightplane as wp

pytestmark = pytest.mark.full


@pytest.fixture(scope="module", autouse=True)
def _engines():
    engines.make_importable()


@pytest.fixture
def windows():
    return [torch.from_numpy(each).int() for each in traffic.generated("lognormal", 4, 64, 2)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_plans_are_as_good_as_vllms_and_copy_far_less(case):
    ours, vllm, _ = planners(case).values()
    for kind in traffic.KINDS:
        [loads] = traffic.generated(kind, 6, case.experts, 1)
        own, theirs = (planner(torch.from_numpy(loads), None) for planner in (ours, vllm))
        assert traffic.imbalance(own, loads, case.gpus) <= traffic.imbalance(theirs, loads, case.gpus) + 1e-9
        assert traffic.twins(own, case.gpus) == 0
    windows = traffic.generated("zipf", 6, case.experts, 14)
    own, theirs = (follow(planner, windows, case.gpus, 1) for planner in (ours, vllm))
    assert (own[:3] <= theirs[:3] * [1.01, 1.03, 1 / 7]).all()


def test_vllm_loads_the_policy_only_when_asked(monkeypatch, windows):
    from vllm import plugins
    from vllm.distributed.eplb import policy
    from vllm.distributed.eplb.policy_process import EplbPolicyProcess

    monkeypatch.setitem(policy.EPLB_POLICIES, "default", policy.DefaultEplbPolicy)
    for switch, name in (("0", "DefaultEplbPolicy"), ("1", "WeightplanePolicy")):
        monkeypatch.setenv("WEIGHTPLANE_EPLB", switch)
        monkeypatch.setattr(plugins, "plugins_loaded", False)
        plugins.load_general_plugins()
        assert policy.EPLB_POLICIES["default"].__name__ == name
    ours = policy.EPLB_POLICIES["default"]()
    assert isinstance(ours, policy.AbstractEplbPolicy)

    first, second = (policy.EplbStats(loads, 80, 4, 2, 8) for loads in windows)
    old = policy.DefaultEplbPolicy().rebalance_experts(first)
    new = ours.rebalance_experts(second, old)
    assert (new.dtype, new.shape, new.device) == (old.dtype, old.shape, old.device)
    assert torch.equal(
        new, wp.experts.plan(windows[1], gpus=8, slots=80, nodes=2, groups=4, current=old).slots
    )
    # After elastic scaling the old map has another width.
    assert torch.equal(ours.rebalance_experts(second, old[:, :70]), ours.rebalance_experts(second))

    # The asynchronous mode, which is the default.
    process = EplbPolicyProcess(ours, timeout=240)
    try:
        assert torch.equal(process.rebalance_experts(second, old), new)
    finally:
        process.close()


def check_maps(slots, replicas, counts, is_live):
    for layer, expert in np.ndindex(*counts.shape):
        held = ((slots[layer] == expert) & is_live).nonzero().flatten().tolist()
        assert replicas[layer, expert].tolist() == held + [-1] * (replicas.shape[2] - len(held))
        assert counts[layer, expert] == len(held) > 0


def test_sglang_hooks_the_planner_and_it_finds_the_engines_placement(monkeypatch, windows):
    from sglang.srt import plugins
    from sglang.srt.eplb import eplb_algorithms, expert_location

    def rebalance(loads, **more):
        sizes = {
            "num_physical_experts": 80,
            "num_local_physical_experts": 10,
            "num_groups": 4,
            "num_nodes": 2,
        }
        algorithm = eplb_algorithms.compute_algorithm("auto", 4, 2)
        return eplb_algorithms.rebalance_experts(
            tokens_per_expert=loads[None], **sizes, algorithm=algorithm, **more
        )

    theirs = rebalance(windows[0])
    monkeypatch.setattr(eplb_algorithms, "rebalance_experts", eplb_algorithms.rebalance_experts)
    monkeypatch.setenv("WEIGHTPLANE_EPLB", "1")
    plugins.load_plugins()
    ours = rebalance(windows[0])
    assert [(each.dtype, each.shape[:2]) for each in ours] == [
        (each.dtype, each.shape[:2]) for each in theirs
    ]
    assert torch.equal(ours[0], wp.experts.plan(windows[0], gpus=8, slots=80, nodes=2, groups=4).slots)
    check_maps(*ours, is_live=True)

    slots, replicas, counts = theirs
    replicas = torch.nn.functional.pad(replicas, (0, 80 - replicas.shape[2]), value=-1)
    metadata = expert_location.ExpertLocationMetadata(
        physical_to_logical_map=slots,
        physical_to_logical_map_cpu=slots,
        logical_to_all_physical_map=replicas,
        logical_to_all_physical_map_cpu=replicas,
        logical_to_all_physical_map_num_valid=counts,
        ep_size=8,
        logical_to_rank_dispatch_physical_map=None,
    )
    expert_location.set_global_expert_location_metadata(metadata)
    expected = wp.experts.plan(windows[1], gpus=8, slots=80, nodes=2, groups=4, current=slots)
    assert torch.equal(rebalance(windows[1])[0], expected.slots)

    is_active = torch.arange(8) != 5
    degraded = rebalance(windows[1], active_ranks=is_active.int())
    check_maps(*degraded, is_live=is_active.repeat_interleave(10))
    assert not degraded[0][:, 50:60].any()
