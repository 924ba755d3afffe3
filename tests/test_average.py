"""Averages and diffs against float64 references."""

import json
import subprocess

import numpy as np
import pytest
import torch
from helpers import assert_same

import weightplane as wp

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]


def clients(count, dtype=torch.float32, size=5003):
    draw = torch.Generator().manual_seed(count)
    return [{"w": torch.randn(size, generator=draw, dtype=torch.float64).to(dtype)} for _ in range(count)]


def assert_rounded(found, exact):
    """No value of the dtype is nearer. (torch's own cast from f64 rounds twice.)"""
    slack = exact.abs() * 1e-13 + 1e-15
    assert ((found.double() - exact).abs() <= (exact.to(found.dtype).double() - exact).abs() + slack).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [1, 2, 5, 8, 33])
def test_every_rule_is_the_float64_result_rounded_once(dtype, count):
    models, weights = clients(count, dtype), torch.arange(1, count + 1) * 0.3
    ordered = (stack := torch.stack([model["w"].double() for model in models])).sort(0).values
    middle, cut = (count - 1) // 2, int(0.2 * count)
    for result, exact in [
        (wp.average(models, weights), weights.double() @ stack / weights.double().sum()),
        (wp.average(models, rule="median"), ordered[middle : count - middle].mean(0)),
        (wp.average(models, rule="trimmed"), ordered[cut : count - cut].mean(0)),
    ]:
        assert result["w"].dtype == dtype
        assert_rounded(result["w"], exact)


@pytest.mark.parametrize("dtype", FLOATS)
def test_identical_inputs_come_back_unchanged(dtype):
    (model,) = clients(1, dtype, 300)
    model["edges"] = torch.tensor([1.0, -0.0, torch.finfo(dtype).max, torch.finfo(dtype).tiny], dtype=dtype)
    weights, total = np.random.default_rng(0).uniform(0, 40_000, 300), wp.Aggregator()
    for weight in weights:
        total.add(model, weight)
    for result in [
        wp.average([model] * 300, weights),
        wp.average([model] * 7, rule="trimmed"),
        total.result(),
    ]:
        assert all(
            torch.equal(result[name].view(torch.uint8), model[name].view(torch.uint8)) for name in model
        )


def test_tensors_are_matched_by_name_and_integers_take_the_maximum():
    first = {"n": np.array(2**62 + 1), "flag": np.array([True, False]), "z": np.array([1j], np.complex64)}
    second = {"z": np.array([3], np.complex64), "flag": np.array([False, False]), "n": np.array(-3)}
    first["view"], second["view"] = np.arange(6.0).reshape(2, 3).T, np.zeros((3, 2))
    result = wp.average([first, second])
    assert list(result) == list(first)
    assert {name: value.tolist() for name, value in result.items()} == {
        "n": 2**62 + 1,
        "flag": [True, False],
        "z": [1.5 + 0.5j],
        "view": [[0, 1.5], [0.5, 2], [1, 2.5]],
    }


def test_partial_updates_are_averaged_over_those_that_have_them():
    models = [{"a": np.ones(1)}, {"a": np.full(1, 4.0), "b": np.full(1, 7.0)}]
    assert wp.average(models, [2, 1], partial=True) == {"a": 2, "b": 7}
    with pytest.raises(wp.UsageError, match='have tensor "b" are zero'):
        wp.average(models, [2, 0], partial=True)


@pytest.mark.parametrize("rule", ["mean", "median", "trimmed"])
@pytest.mark.parametrize(
    ("second", "message"),
    [
        (
            {"w": torch.ones(1), "b": torch.ones(1)},
            r'input 1 does not.*"w" is F32 \[1\] but should be F32 \[5003\]',
        ),
        ({"w": torch.ones(5003).half(), "b": torch.ones(1)}, '"w" is F16'),
        ({"w": torch.ones(5003)}, 'input 1 .*"b" is missing'),
        ({"module.w": torch.ones(5003)}, 'without the prefix "module."'),
        ({"w": torch.ones(5003), "b": torch.tensor([torch.nan])}, '"b" of input 1 holds NaN at element 0'),
        (
            {"w": 1 / (torch.arange(5003) - 4100), "b": torch.ones(1)},
            '"w" of input 1 holds inf at element 4100',
        ),
    ],
)
def test_a_fault_names_the_input_and_the_tensor(rule, second, message):
    first = {"w": torch.ones(5003), "b": torch.ones(1)}
    with pytest.raises(wp.MismatchError, match=message):
        wp.average([first, second, first, first, first], rule=rule)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -1]}, "weight of input 1 is -1"),
        ({"weights": [np.nan, 1]}, "weight of input 0 is NaN"),
        ({"weights": [0, 0]}, "are zero"),
        ({"weights": [1]}, "1 weights for 2 models"),
        ({"weights": [1, 2], "rule": "median"}, "only the mean"),
        ({"rule": "trimmed", "trim": 0.5}, "under 0.5"),
        ({"rule": "mode"}, "unknown variant"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(wp.UsageError, match=message):
        wp.average(clients(2), **options)


def test_quantised_weights_are_not_averaged():
    model = {"layer.qweight": torch.ones(2, dtype=torch.int32), "layer.scales": torch.ones(1)}
    with pytest.raises(wp.UnsupportedError, match=r'"layer\.qweight" of input 0 is quantised'):
        wp.average([model, model])


def test_a_diff_is_exact_and_adds_back():
    reference = {"w": torch.randn(2, 3).bfloat16(), "n": torch.tensor(2**24), "u": torch.tensor([200]).byte()}
    reference |= {"d": torch.ones(1).double(), "flag": torch.tensor([True])}
    local = {"w": torch.randn(2, 3).bfloat16(), "n": torch.tensor(2**24 + 1), "u": torch.tensor([3]).byte()}
    local |= {"d": torch.ones(1).double() + 2**-40, "flag": torch.tensor([False])}
    update = wp.diff(local | {"frozen": torch.ones(1)}, reference | {"w": reference["w"].flatten()})
    expected = {
        "w": local["w"].float() - reference["w"].float(),
        "n": torch.tensor(1),
        "u": torch.tensor([-197]),
    }
    assert_same(update, expected | {"d": torch.tensor([2**-40]).double(), "flag": torch.tensor([-1])})
    assert_same(wp.add_diff(reference, update), local)
    assert_same(wp.add_diff(reference, {"n": update["n"]}, strict=False), reference | {"n": local["n"]})
    assert list(wp.diff({"n": local["n"]}, reference, strict=False)) == ["n"]


@pytest.mark.parametrize(
    ("function", "first", "second", "message"),
    [
        (wp.diff, np.ones((3, 1)), np.ones((1, 3)), r"\[3, 1\] but should be F64 \[1, 3\]"),
        (wp.diff, np.ones(3), np.ones(1), r"\[3\] but should be F64 \[1\]"),
        (wp.diff, np.ones(1), np.array([np.inf]), '"w" of the reference holds inf'),
        (wp.diff, np.array([0, 2**63 - 1]), np.array([0, -1]), '"w" does not fit I64 at element 1'),
        (wp.add_diff, np.array([250], np.uint8), np.array([6]), "does not fit U8"),
        (wp.add_diff, np.array([6e4], np.float16), np.array([6e4], np.float32), "does not fit F16"),
    ],
)
def test_a_diff_refuses_what_it_cannot_get_right(function, first, second, message):
    with pytest.raises(wp.MismatchError, match=message):
        function({"w": first}, {"w": second})


def test_the_commands_take_any_model_and_keep_its_files(tmp_path):
    def run(*args):
        return subprocess.run(["weightplane", *map(str, args)], cwd=tmp_path, capture_output=True, text=True)

    models = [
        model | {"n": torch.tensor(rank)} for rank, model in enumerate(clients(3, torch.bfloat16, 700_001))
    ]
    wp.save(models[0], tmp_path / "a")
    (tmp_path / "a/config.json").write_text("{}")
    torch.save({"model": models[1], "round": 3}, tmp_path / "b.pt")
    wp.Checkpoints(tmp_path / "store").save(1, models[2])
    inputs = ["a", "b.pt", "store@1"]
    assert (
        json.loads(run("average", *inputs, "-o", "soup", "--weights", "3,1,1", "--json").stdout)["tensors"]
        == 2
    )
    assert_same(wp.load(tmp_path / "soup"), wp.average(models, [3, 1, 1]))
    assert (tmp_path / "soup/config.json").exists()
    assert_same(wp.average([models[0], tmp_path / "b.pt"], rule="median"), wp.average(models[:2]))

    run("diff", "b.pt", "a", "-o", "diff.safetensors").check_returncode()
    run("add-diff", "a", "diff.safetensors", "-o", "again.pt").check_returncode()
    assert_same(wp.load(tmp_path / "again.pt"), wp.add_diff(models[0], wp.diff(models[1], models[0])))

    assert run("average", *inputs, "-o", "b.pt", "--force").returncode != 0
    assert run("average", *inputs, "-o", "out", "--weights", "-1,1,1").returncode == 2
    models[0]["w"][-1] = torch.nan
    wp.save(models[0], tmp_path / "bad.safetensors")
    failed = run("average", "a", "bad.safetensors", "-o", "out")
    assert "bad.safetensors holds NaN at element 700000" in failed.stderr
    assert (failed.returncode, (tmp_path / "out").exists()) == (1, False)


def test_a_flattened_scalar_has_a_scalar_diff():
    assert wp.diff({"n": np.ones(1)}, {"n": np.ones(())})["n"].shape == ()


def test_the_rows_of_tables_are_not_averaged_by_position(tmp_path):
    for step in (1, 2):
        users = wp.Table(torch.tensor([step, 7]), {"rows": torch.ones(2, 3)})
        wp.Checkpoints(tmp_path).save(step, {"dense": {"w": torch.tensor(2.0 * step)}, "users": users})
    models = [f"{tmp_path}@{step}" for step in (1, 2)]
    with pytest.raises(wp.UnsupportedError, match="keyed table"):
        wp.average(models)
    with pytest.raises(wp.UnsupportedError, match="keyed table"):
        wp.diff(*models)
    assert wp.average(models, key="dense")["w"] == 3
