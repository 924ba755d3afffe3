"""A round trip does not prove that shards are usable. A forward pass from them does."""

import json

import pytest
import torch
from helpers import assert_same, llama_tensors, share, write_model
from safetensors.torch import load_file
from sharded_model import EAGER, from_shards, logits
from transformers import AutoConfig, AutoModelForCausalLM

import weightplane as wp

# The vocabulary and the widths divide by none of the degrees, and there are fewer KV heads than ranks.
COMMON = {"num_hidden_layers": 3, "vocab_size": 101, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {"hidden_size": 48, "intermediate_size": 38, "num_attention_heads": 4, "num_key_value_heads": 2}
MIXTURE = DECODER | {"moe_intermediate_size": 22, "num_experts_per_tok": 2}
LATENT = MIXTURE | {
    "n_routed_experts": 6,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
}
DENSE = {
    "llama": DECODER | {"attention_bias": True, "mlp_bias": True},
    "llama/tied": DECODER | {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "mistral": DECODER,
    "ministral": DECODER | {"head_dim": 8},
    "granite": DECODER,
    "smollm3": DECODER,
    "qwen2": DECODER,
    "qwen3": DECODER | {"head_dim": 16},
    "gemma": DECODER | {"head_dim": 16, "num_key_value_heads": 1},
    "gemma2": DECODER | {"head_dim": 16},
    "gemma3_text": DECODER | {"head_dim": 16},
    "phi3": DECODER,
    "gpt2": {"n_embd": 48, "n_head": 4, "n_inner": 38},
}
SPARSE = {
    "mixtral": MIXTURE | {"num_local_experts": 6},
    "qwen2_moe": MIXTURE | {"num_experts": 6, "shared_expert_intermediate_size": 26, "mlp_only_layers": [1]},
    "qwen3_moe": MIXTURE | {"num_experts": 6, "head_dim": 16},
    "deepseek_v3": LATENT | {"q_lora_rank": 20, "attention_bias": True},
    "deepseek_v3/plain queries": LATENT | {"q_lora_rank": None},
    "granitemoe": MIXTURE | {"num_local_experts": 6},
    "gpt_oss": MIXTURE | {"num_local_experts": 6, "head_dim": 16},
}
DENSE_LAYOUTS = [{"tp": 2}, {"tp": 4, "pp": 2}, {"pp": 3}]
SPARSE_LAYOUTS = [{"tp": 4}, {"ep": 4}, {"tp": 4, "ep": 4}, {"tp": 4, "ep": 2, "pp": 2}, {"ep": 3, "pp": 3}]


def check_family(tmp_path, name, settings, layouts, **saving):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name.partition("/")[0], **COMMON, **settings)
    whole = AutoModelForCausalLM.from_config(config, **EAGER).eval()
    for parameter in whole.parameters():
        # Biases start at zero and norms at one, which would hide a wrong cut.
        parameter.data.normal_(std=0.3)
    whole.save_pretrained(tmp_path / "model", **saving)
    expected = logits(whole)

    previous = tmp_path / "model"
    for number, layout in enumerate(layouts):
        bundles = tmp_path / f"bundles{number}"
        wp.split(previous, bundles, **layout)
        torch.testing.assert_close(
            logits(from_shards(config, bundles, **layout)), expected, atol=2e-4, rtol=2e-4
        )
        assert_same(wp.load(tmp_path / "model", **layout, rank=1), share(bundles, "rank1"))
        previous = bundles

    wp.merge(previous, tmp_path / "merged")
    assert_same(*(load_file(tmp_path / each / "model.safetensors") for each in ("merged", "model")))
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", **EAGER)
    torch.testing.assert_close(logits(merged), expected)


@pytest.mark.parametrize("name", DENSE)
def test_dense_shards_compute_the_whole_model(tmp_path, name):
    check_family(tmp_path, name, DENSE[name], DENSE_LAYOUTS)


@pytest.mark.parametrize("original", [True, False], ids=["as published", "stacked"])
@pytest.mark.parametrize("name", SPARSE)
def test_expert_shards_compute_the_whole_model(tmp_path, name, original):
    check_family(tmp_path, name, SPARSE[name], SPARSE_LAYOUTS, save_original_format=original)


def test_a_cut_through_a_head_lists_the_degrees_that_work(cli, tmp_path, out):
    tensors = llama_tensors(hidden=48, kv=16)
    model = write_model(tmp_path / "model", tensors, num_attention_heads=12, num_key_value_heads=4)
    assert "one of the 12 heads" in cli.fails("split", model, "--tp", 5, "-o", out)
    message = cli.fails("split", model, "--tp", 6, "-o", out)
    assert "one of the 4 key-value heads" in message
    assert "work are 1, 2, 4, 12" in message
    assert not out.exists()


@pytest.mark.parametrize(
    ("config", "layout", "message"),
    [
        ({"num_key_value_heads": 4}, {"tp": 4}, r"k_proj.weight.* should have 4 heads of 8"),
        ({"num_attention_heads": None}, {"tp": 2}, "no usable"),
        ({"model_type": "novel"}, {"tp": 2}, r'"novel".*llama.*--families'),
        ({}, {"ep": 2}, "this model has 0"),
        ({}, {"pp": 5}, "4 numbered layers"),
    ],
)
def test_a_model_that_cannot_be_cut_is_refused(tmp_path, tensors, out, config, layout, message):
    with pytest.raises(wp.LayoutError, match=message):
        wp.split(write_model(tmp_path / "model", tensors, **config), out, **layout)


def test_a_bare_file_needs_its_config(cli, model, out):
    assert "--config" in cli.fails("split", model / "model.safetensors", "--tp", 2, "-o", out)
    cli("split", model / "model.safetensors", "--tp", 2, "--config", model / "config.json", "-o", out)
    assert json.loads((out / "rank1-node/model/config.json").read_text())["model_type"] == "llama"


def test_a_users_file_covers_new_tensors_and_travels_with_the_bundles(cli, tmp_path, tensors):
    extra = "model.layers.1.adapter.weight"
    tensors[extra] = torch.arange(24.0).reshape(2, 12)
    model = write_model(tmp_path / "model", tensors)
    assert extra in cli.fails("split", model, "--tp", 4, "-o", tmp_path / "tp4")

    families = tmp_path / "families.yml"
    families.write_text(
        "llama:\n  extends: llama\n  cut:\n    model.layers.*.adapter.weight: {axis: 1, by: width}\n"
    )
    cli("split", model, "--tp", 4, "--families", families, "-o", tmp_path / "tp4")
    cli("split", tmp_path / "tp4", "--tp", 2, "-o", tmp_path / "tp2")
    assert torch.equal(share(tmp_path / "tp2", "rank1")[extra], tensors[extra][:, 6:])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mine: {extends: lama}", 'extends "lama"'),
        ("# nothing", "empty"),
        ("a: {extends: b}\nb: {extends: a}", "extends itself"),
        ("mine: {cut: {w: {axis: 0, by: rows}}}", "`by` may name only"),
        ("mine: {cut: {w: {axis: 0}}}", "go together"),
        ("mine: {cut: {w: {dim: 0}}}", "dim"),
        ("mine: {whole: ['a.{b']}", "unmatched braces"),
        ("mine: {whole: w, cut: {w: {axis: 0, by: width}}}", "two different rules"),
    ],
)
def test_a_bad_family_file_names_its_fault(tmp_path, model, text, message):
    (tmp_path / "families.yml").write_text(text)
    with pytest.raises(wp.LayoutError, match=message):
        wp.split(model, tp=2, families=tmp_path / "families.yml", dry_run=True)
