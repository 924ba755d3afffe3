"""convert's --dtype, --only and --rename."""

import json

import pytest
import torch
from helpers import assert_same, write_model
from safetensors.torch import load_file

import weightplane as wp

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def samples(dtype):
    """Every value of a narrow type. For a wide one: ties of the narrow types, their neighbours, and noise."""
    if dtype.itemsize <= 2:
        return (
            torch.arange(256**dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize]).view(dtype)
        )
    integers = {4: torch.int32, 8: torch.int64}[dtype.itemsize]
    ties = (torch.arange(1 << 20) << 12).to(torch.int32).view(torch.float32).to(dtype)[::3].contiguous()
    noise = torch.randn(100_000, dtype=dtype, generator=torch.Generator().manual_seed(0))
    return torch.cat([(ties.view(integers) + step).view(dtype) for step in (-1, 0, 1)] + [noise])


@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_casts_round_as_torch_does(tmp_path, source):
    values = samples(source)
    for target in set(FLOATS) - {source}:
        size = values.double().abs()
        has_infinity = torch.tensor(torch.inf).to(target).double().isinf()
        fitting = values[(size <= torch.finfo(target).max) | size.isnan() | (size.isinf() & has_infinity)]
        wp.save({"values": fitting}, tmp_path / "in.safetensors", force=True)
        wp.convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors", dtype=target, force=True)
        found, expected = load_file(tmp_path / "out.safetensors")["values"], fitting.to(target)
        is_number = ~expected.double().isnan()
        assert torch.equal(found.double().isnan(), ~is_number), target
        assert_same({str(target): found[is_number]}, {str(target): expected[is_number]})


@pytest.mark.parametrize(
    ("source", "dtype", "largest", "too_large"),
    [
        (torch.float32, "f16", 65519.996, 65520),
        (torch.float32, "bf16", 3.39e38, 3.4e38),
        (torch.float64, "fp32", 3.4e38, 1e39),
        (torch.bfloat16, "f8_e4m3", 464, 466),
        (torch.float16, "float8_e4m3fn", 448, torch.inf),
        (torch.float32, "f8_e5m2", 61439, 61440),
        (torch.float32, "f8_e4m3fnuz", 247, 248),
    ],
)
def test_a_finite_value_never_becomes_infinite(cli, tmp_path, out, source, dtype, largest, too_large):
    values = torch.full((300_000,), largest, dtype=source)
    wp.save({"w": values}, tmp_path / "fits.safetensors")
    cli("convert", tmp_path / "fits.safetensors", "--dtype", dtype, "-o", tmp_path / "fine")
    assert wp.load(tmp_path / "fine")["w"].double().isfinite().all()
    values[250_001] = -too_large
    wp.save({"w": values}, tmp_path / "over.safetensors")
    message = cli.fails("convert", tmp_path / "over.safetensors", "--dtype", dtype, "-o", out)
    assert all(word in message for word in ['"w"', "element 250001", "overflows"])
    assert not out.exists()


def test_only_plain_floats_are_cast_and_the_config_follows(tmp_path, out):
    kept = {
        "steps": torch.tensor(2**40 + 1),
        "fp8.weight": torch.ones(2, 2).to(torch.float8_e4m3fn),
        "fp8.weight_scale_inv": torch.tensor([[0.1234567]]),
        "gptq.qweight": torch.ones(1, 8, dtype=torch.int32),
        "gptq.scales": torch.full((1, 8), 0.1234, dtype=torch.float16),
    }
    cast = {
        "gptq.bias": torch.randn(8),
        "logit_scale": torch.randn(()),
        "bare.weight": torch.ones(2).to(torch.float8_e5m2),
    }
    report = wp.convert(
        write_model(tmp_path / "model", kept | cast, torch_dtype="float32"), out, dtype="bf16"
    )
    assert_same(wp.load(out), kept | {name: tensor.bfloat16() for name, tensor in cast.items()})
    assert (report["cast"], report["kept_quantised"]) == (
        3,
        ["fp8.weight", "fp8.weight_scale_inv", "gptq.scales"],
    )
    assert json.loads((out / "config.json").read_text())["torch_dtype"] == "bfloat16"


def test_picking_and_renaming_whole_parts(cli, tmp_path, out):
    tensors = {
        name: torch.randn(2) for name in ["module.layers.1.w", "module.layers.10.w", "module.head.w", "ema.w"]
    }
    wp.save(tensors, tmp_path / "model")
    rules = ["--rename", "module.=", "--rename", "layers.1=first", "--rename", "=net."]
    cli("convert", tmp_path / "model", "--only", "*.layers.*", "--only", "ema.?", *rules, "-o", out)
    new_names = {
        "net.first.w": "module.layers.1.w",
        "net.layers.10.w": "module.layers.10.w",
        "net.ema.w": "ema.w",
    }
    assert_same(wp.load(out), {new: tensors[old] for new, old in new_names.items()})


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["--rename", "layers.1=layers.0"], 1, "collision"),
        (["--rename", "blocks=layers"], 1, "matches no tensor"),
        (["--rename", "lm_head.weight="], 1, "empty"),
        (["--rename", "layers="], 1, "empty part"),
        (["--only", "layers.*"], 1, "matches no tensor"),
        (["--rename", "layers"], 2, "OLD=NEW"),
        (["--only", "["], 2, "glob"),
        (["--dtype", "int8"], 2, "bf16"),
    ],
)
def test_options_that_do_not_fit(cli, model, out, args, status, message):
    assert message in cli.fails("convert", model, *args, "-o", out, status=status)
    assert not out.exists()


def test_scales_are_known_however_they_are_nested(tmp_path, out):
    scales = ["a.weight._scale", "b.weight_quantizer._scale", "attn.q_scale", "attn.prob_scale"]
    kept = {name: torch.tensor(0.1234567) for name in scales} | {
        "a.weight._data._data": torch.ones(2, dtype=torch.uint8),
        "b.weight": torch.ones(2).to(torch.float8_e4m3fn),
        "rng": torch.ones(2, dtype=torch.uint8),
    }
    cast = {"logit_scale": torch.randn(()), "b.bias": torch.randn(2)}
    wp.save(kept | cast, tmp_path / "model")
    wp.convert(tmp_path / "model", out, dtype="bf16")
    assert_same(wp.load(out), kept | {name: tensor.bfloat16() for name, tensor in cast.items()})


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("x.gguf", [], "does not write"),
        ("x.nemo", [], "does not write"),
        ("x.pt", ["--max-shard-size", "1kB"], "one file"),
    ],
)
def test_outputs_that_cannot_be_what_was_asked(cli, tmp_path, model, name, args, message):
    assert message in cli.fails("convert", model, *args, "-o", tmp_path / name, status=2)
    assert not (tmp_path / name).exists()
