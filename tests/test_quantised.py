"""A dequantised shard equals the same piece of the dequantised whole."""

import pytest
import torch
from helpers import assert_same, flip_bit, llama_tensors, share, weights, write_model

import weightplane as wp

GROUP = 32
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def unpack(packed, bits):
    """The values packed along the last axis, lowest bits first. At 3 bits they run across words."""
    stream = ((packed[..., None].long() >> torch.arange(32)) & 1).flatten(-2)
    return (stream.unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1)


class Fp8:
    def __init__(self, block):
        self.block = block
        self.config = {"quant_method": "fp8"} | (
            {"weight_block_size": block} if isinstance(block, list) else {}
        )

    def make(self, outputs, inputs):
        tensors = {
            "weight": torch.randn(outputs, inputs).to(torch.float8_e4m3fn),
            "input_scale": torch.rand(()),
        }
        if isinstance(self.block, list):
            return tensors | {
                "weight_scale_inv": torch.rand(-(-outputs // self.block[0]), -(-inputs // self.block[1]))
            }
        return tensors | {"weight_scale": torch.rand((outputs, 1) if self.block == "channel" else ())}

    def dequantise(self, part):
        weight = part("weight").float()
        if not isinstance(self.block, list):
            return weight * part("weight_scale") * part("input_scale")
        scales = (
            part("weight_scale_inv").repeat_interleave(self.block[0], 0).repeat_interleave(self.block[1], 1)
        )
        return weight * scales[: weight.shape[0], : weight.shape[1]]


class Gptq:
    def __init__(self, bits=4, group_size=GROUP, desc_act=False):
        self.config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act}
        self.bits = bits

    def make(self, outputs, inputs):
        group = self.config["group_size"] if self.config["group_size"] > 0 else inputs
        order = torch.randperm(inputs) if self.config["desc_act"] else torch.arange(inputs)
        return {
            "qweight": words(inputs * self.bits // 32, outputs),
            "qzeros": words(inputs // group, outputs * self.bits // 32),
            "scales": torch.rand(inputs // group, outputs).half(),
            "g_idx": (order // group).int(),
        }

    def dequantise(self, part):
        groups = part("g_idx").long()
        values = unpack(part("qweight").T, self.bits).T - unpack(part("qzeros"), self.bits)[groups] - 1
        return (values * part("scales").float()[groups]).T


class Awq:
    def __init__(self):
        self.config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}

    def make(self, outputs, inputs):
        groups = inputs // GROUP
        return {
            "qweight": words(inputs, outputs // 8),
            "qzeros": words(groups, outputs // 8),
            "scales": torch.rand(groups, outputs).half(),
        }

    def dequantise(self, part):
        order = torch.tensor(AWQ_ORDER).argsort()
        values, zeros = (
            unpack(part(name), 4).unflatten(1, (-1, 8))[..., order].flatten(1)
            for name in ("qweight", "qzeros")
        )
        return (
            (values - zeros.repeat_interleave(GROUP, 0)) * part("scales").float().repeat_interleave(GROUP, 0)
        ).T


SCHEMES = {
    "fp8 blocks": Fp8([16, 32]),
    "fp8 channels": Fp8("channel"),
    "fp8 tensors": Fp8("tensor"),
    "gptq": Gptq(),
    "gptq 3 bits": Gptq(bits=3),
    "gptq 8 bits, one group": Gptq(bits=8, group_size=-1),
    "gptq reordered": Gptq(desc_act=True),
    "awq": Awq(),
}


def quantise(tensors, scheme):
    torch.manual_seed(0)
    modules = [name.removesuffix("weight") for name in tensors if name.endswith("_proj.weight")]
    for module in modules:
        tensors |= {
            module + name: part for name, part in scheme.make(*tensors.pop(module + "weight").shape).items()
        }
    return modules


def dequantise(scheme, tensors, module):
    return scheme.dequantise(lambda name: tensors[module + name])


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_weights_are_cut_with_their_scales(tmp_path, scheme):
    tensors = llama_tensors(layers=1, hidden=128, kv=64, width=256)
    modules = quantise(tensors, scheme)
    previous = model = write_model(tmp_path / "model", tensors, quantization_config=scheme.config)
    for tp in (4, 2):
        bundles = tmp_path / f"tp{tp}"
        wp.split(previous, bundles, tp=tp)
        for rank in range(tp):
            shard = share(bundles, f"rank{rank}")
            for module in modules:
                parts = 2 if module.endswith(("k_proj.", "v_proj.")) else tp
                pieces = dequantise(scheme, tensors, module).chunk(
                    parts, dim=int(module.endswith(("o_proj.", "down_proj.")))
                )
                assert torch.equal(dequantise(scheme, shard, module), pieces[rank * parts // tp]), module
            assert_same(wp.load(model, tp=tp, rank=rank), shard)
            wp.verify(bundles / f"rank{rank}-node", against=model)
        previous = bundles
    assert_same(wp.load(previous), tensors)


@pytest.mark.parametrize("name", ["fp8 blocks", "gptq", "awq"])
def test_a_cut_through_a_block_is_refused(cli, tmp_path, out, name):
    tensors = llama_tensors(layers=1, hidden=128, kv=64, width=192)
    quantise(tensors, SCHEMES[name])
    model = write_model(tmp_path / "model", tensors, quantization_config=SCHEMES[name].config)
    message = cli.fails("split", model, "--tp", 4, "-o", out)
    assert all(word in message for word in ["block of 32", "down_proj", "work are 1, 2\n"]), message


@pytest.mark.parametrize(
    ("made", "declared", "message"),
    [
        (Gptq(desc_act=True), Gptq().config, "not in order"),
        (Gptq(), Gptq(group_size=64).config, "should be"),
        (Awq(), Awq().config | {"version": "gemv"}, "awq gemv"),
        (Awq(), None, "no method"),
        (Fp8([16, 32]), None, "should be"),
    ],
)
def test_a_config_that_does_not_describe_the_tensors_is_refused(tmp_path, out, made, declared, message):
    tensors = llama_tensors(layers=1, hidden=128, kv=64, width=256)
    quantise(tensors, made)
    with pytest.raises(wp.LayoutError, match=message):
        wp.split(write_model(tmp_path / "model", tensors, quantization_config=declared), out, tp=2)
    assert not out.exists()


def test_damage_to_a_renumbered_group_index_is_found(tmp_path, out):
    tensors = llama_tensors(layers=1, hidden=128, kv=64, width=65536)
    quantise(tensors, Gptq())
    wp.split(write_model(tmp_path / "model", tensors, quantization_config=Gptq().config), out, tp=2)
    flip_bit(weights(out, "rank1"), 100_000)
    with pytest.raises(wp.CorruptError):
        wp.merge(out, tmp_path / "whole")


def test_fp8_experts_follow_their_scales_in_both_layouts(tmp_path, out):
    scheme, prefix = Fp8([16, 32]), "model.layers.0.mlp.experts."
    tensors = {
        f"{prefix}{e}.down_proj.{name}": part for e in range(4) for name, part in scheme.make(40, 64).items()
    }
    stack = [scheme.make(128, 40) for _ in range(4)]
    for name in ("weight", "weight_scale_inv"):
        tensors[prefix + name.replace("weight", "gate_up_proj")] = torch.stack([each[name] for each in stack])
    model = write_model(
        tmp_path / "model", tensors, model_type="qwen3_moe", num_experts=4, quantization_config=scheme.config
    )
    wp.split(model, out, tp=4, ep=2)

    shard = share(out, "rank3")
    assert f"{prefix}1.down_proj.weight_scale_inv" not in shard
    down = f"{prefix}3.down_proj."
    assert torch.equal(dequantise(scheme, shard, down), dequantise(scheme, tensors, down)[:, 32:])
    found = scheme.dequantise(lambda name: shard[prefix + name.replace("weight", "gate_up_proj")][1])
    gate, up = scheme.dequantise(stack[3].get).chunk(2)
    assert torch.equal(found, torch.cat([gate[32:], up[32:]]))


def test_mxfp4_experts_are_shared_out_in_whole_blocks(tmp_path, out):
    experts, hidden, width, prefix = 4, 64, 96, "model.layers.0.mlp.experts."
    tensors = {
        prefix + "gate_up_proj_bias": torch.randn(experts, 2 * width),
        prefix + "down_proj_bias": torch.randn(experts, hidden),
    }
    for name, outputs, inputs in [("gate_up_proj", 2 * width, hidden), ("down_proj", hidden, width)]:
        tensors[f"{prefix}{name}_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        tensors[f"{prefix}{name}_scales"] = torch.randint(
            120, 130, (experts, outputs, inputs // 32), dtype=torch.uint8
        )

    def plain(tensors, name):
        blocks, scales = tensors[f"{prefix}{name}_blocks"].long(), tensors[f"{prefix}{name}_scales"]
        values = FP4_VALUES[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)]
        return (values * 2.0 ** (scales[..., None].float() - 127)).flatten(-2)

    config = {
        "model_type": "gpt_oss",
        "num_local_experts": experts,
        "quantization_config": {"quant_method": "mxfp4"},
    }
    model = write_model(tmp_path / "model", tensors, **config)
    wp.split(model, out, tp=4, ep=2)
    for rank, (start, end) in enumerate([(0, 64), (64, 96)] * 2):
        shard, own = share(out, f"rank{rank}"), slice(rank // 2 * 2, rank // 2 * 2 + 2)
        assert torch.equal(plain(shard, "down_proj"), plain(tensors, "down_proj")[own, :, start:end])
        assert torch.equal(
            plain(shard, "gate_up_proj"), plain(tensors, "gate_up_proj")[own, 2 * start : 2 * end]
        )
        assert torch.equal(
            shard[prefix + "gate_up_proj_bias"],
            tensors[prefix + "gate_up_proj_bias"][own, 2 * start : 2 * end],
        )
    assert_same(wp.load(out), tensors)
    with pytest.raises(wp.LayoutError, match="block of 32"):
        wp.split(model, tp=4, dry_run=True)
