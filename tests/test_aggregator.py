"""`wp.Aggregator`, the outer optimizers and DiLoCo."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same
from launch import run_ranks

import weightplane as wp


def model(seed, dtype=torch.float32):
    draw = torch.Generator().manual_seed(seed)
    state = {"w": torch.randn(70_001, generator=draw), "bn.running_var": torch.rand(3, generator=draw) / 100}
    return {name: tensor.to(dtype) for name, tensor in state.items()} | {"n": torch.tensor(seed - 2)}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_it_gives_the_bits_of_average_and_forgets_refused_clients(dtype, tmp_path):
    models, total = [model(seed, dtype) for seed in range(4)], wp.Aggregator()
    late_fault = model(9, dtype)
    late_fault["w"][-1] = torch.inf
    wp.save(models[3], tmp_path / "last.safetensors")
    for client, weight in zip([*models[:3], tmp_path / "last.safetensors"], [3, 0, 1, 2], strict=True):
        with pytest.raises(wp.MismatchError, match='"w" of client site-9 holds inf'):
            total.add(late_fault, name="site-9")
        total.add(client, weight)
    for client, weight in [(model(9, torch.float16), 1), ({"w": models[0]["w"]}, 1), (models[0], -1)]:
        with pytest.raises(wp.Error, match="client 4"):
            total.add(client, weight)
    assert total.clients == 4
    assert_same(total.result(), wp.average(models, [3, 0, 1, 2]))
    total.reset()
    with pytest.raises(wp.UsageError, match="no client"):
        total.result()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_weights_and_diffs_mix_and_are_clipped(dtype):
    reference, far, near = model(0, dtype), model(1, dtype), model(0, dtype)
    near["w"][:4] += 1
    updates = [
        {name: each[name].double() - reference[name].double() for name in each} for each in (far, near)
    ]
    norm = torch.cat([updates[0]["w"], updates[0]["bn.running_var"]]).norm().item()
    total = wp.Aggregator(reference, clip=5, partial=True)
    assert total.add(far, 3) == pytest.approx(norm, rel=1e-12)
    assert total.add({"w": wp.diff(near, reference)["w"]}, 1, diff=True) == pytest.approx(2)
    mean = (3 * 5 / norm * updates[0]["w"] + updates[1]["w"]) / 4
    torch.testing.assert_close(total.result(diff=True)["w"], mean.to(dtype))
    torch.testing.assert_close(total.result()["w"], (reference["w"] + mean).to(dtype))
    variance = (5 / norm * updates[0]["bn.running_var"]).to(dtype)
    torch.testing.assert_close(total.result(diff=True)["bn.running_var"], variance, rtol=1e-6, atol=0)
    assert (total.result()["n"], total.result(diff=True)["n"]) == (-1, 1)


def test_without_a_reference_forms_do_not_mix():
    total = wp.Aggregator(clip=1)
    assert total.add({"w": np.zeros(2)}, diff=True) == 0
    with pytest.raises(wp.UsageError, match="needs a reference"):
        total.add({"w": np.zeros(2)})


@pytest.mark.parametrize(("method", "expected"), [("fedadam", 0.07351087), ("fedyogi", 0.00990099)])
def test_the_first_step_from_zero_to_one(method, expected):
    stepped = wp.OuterOptimizer(method).step({"w": np.zeros(1)}, {"w": np.ones(1)})
    assert stepped["w"] == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("method", ["fedavgm", "nesterov"])
def test_momentum_is_that_of_torch(method):
    ours, weights = wp.OuterOptimizer(method, lr=0.7, momentum=0.9), model(0, torch.float64)
    parameter = weights["w"].clone()
    theirs = torch.optim.SGD([parameter], 0.7, 0.9, nesterov=method == "nesterov")
    for seed in range(1, 4):
        update = model(seed, torch.float64)
        weights, parameter.grad = ours.step(weights, update, diff=True), -update["w"]
        theirs.step()
        torch.testing.assert_close(weights["w"], parameter, rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("method", ["fedavgm", "fedadam", "fedyogi", "fedadagrad", "nesterov"])
def test_buffers_are_not_stepped_and_the_state_survives_a_checkpoint(method, tmp_path):
    first, second = (wp.OuterOptimizer(method, momentum=0.9) for _ in range(2))
    weights = first.step(model(0, torch.bfloat16), average := model(1, torch.bfloat16))
    assert_same(weights | {"w": average["w"]}, average)
    wp.Checkpoints(tmp_path).save(1, {"outer": first})
    with pytest.raises(wp.MismatchError, match="NaN"):
        first.step(weights, average | {"bn.running_var": torch.full((3,), torch.nan)})
    wp.Checkpoints(tmp_path).resume(into={"outer": second})
    assert_same(second.step(weights, model(2)), first.step(weights, model(2)))
    assert (first.round, second.round) == (2, 2)


def test_buffers_are_those_of_a_module_and_are_never_guessed_from_numbers():
    module = torch.nn.Linear(1, 1)
    module.register_buffer("codebook", torch.zeros(1))
    stepped = wp.OuterOptimizer("fedadam").step(
        module, {name: torch.full_like(each, 9) for name, each in module.state_dict().items()}
    )
    assert (stepped["codebook"].item(), stepped["bias"].item() < 2) == (9, True)
    with pytest.raises(wp.UsageError, match="say which are buffers"):
        wp.OuterOptimizer("fedadam").step({"0": np.ones(1)}, {"0": np.ones(1)})


@pytest.mark.full
@pytest.mark.parametrize("moment", ["before the sum", "after the sum"])
def test_diloco_goes_on_without_a_rank_that_dies(moment, tmp_path):
    job = Path(__file__).with_name("diloco_job.py")
    assert run_ranks(3, job, tmp_path, moment) == [0, -signal.SIGKILL, 0]
    assert_same(wp.load(tmp_path / "0.safetensors"), wp.load(tmp_path / "2.safetensors"))


def test_naming_a_buffer_leaves_the_others_buffers():
    module = torch.nn.BatchNorm1d(1)
    module.register_buffer("codebook", torch.zeros(1))
    average = {name: torch.full_like(each, 9) for name, each in module.state_dict().items()}
    assert wp.OuterOptimizer("fedadam", buffers=["bias"]).step(module, average)["codebook"] == 9
    stepped = wp.OuterOptimizer("fedadam", buffers=["bias"]).step(module.state_dict(), average)
    assert (stepped["running_var"], stepped["bias"], stepped["weight"] < 2) == (9, 9, True)


def test_a_diff_that_overflows_the_weights_is_refused():
    total = wp.Aggregator({"w": torch.ones(2).half()})
    total.add({"w": torch.ones(2)}, diff=True)
    with pytest.raises(wp.MismatchError, match='"w" does not fit F16 at element 1'):
        total.add({"w": torch.tensor([0, 1e6])}, diff=True)
    assert total.result()["w"].tolist() == [2, 2]
