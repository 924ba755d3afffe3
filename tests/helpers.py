"""Small models and comparisons that many tests share."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def llama_tensors(layers=4, hidden=32, width=48, vocab=50, kv=16, tied=False, seed=0, dtype=torch.bfloat16):
    shapes = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    if not tied:
        shapes["lm_head.weight"] = (vocab, hidden)
    per_layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in per_layer.items()}
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()}


def write_model(folder, tensors, **config):
    """A Llama folder with 4 heads and 2 key-value heads, unless `config` says otherwise."""
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt", "note": "kept"})
    embedding = tensors.get("model.embed_tokens.weight", torch.empty(50, 32))
    defaults = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": embedding.shape[0],
        "hidden_size": embedding.shape[1],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": "lm_head.weight" not in tensors,
    }
    (folder / "config.json").write_text(json.dumps(defaults | config, indent=2) + "\n")
    (folder / "tokenizer.json").write_text('{\n  "version": "1.0"\n}\n')
    return folder


def weights(bundles, worker):
    return Path(bundles) / f"{worker}-node/model/reduced.safetensors"


def share(bundles, worker):
    """A bundle's tensors, as the reference reader sees them."""
    return load_file(weights(bundles, worker))


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        as_bytes = [each.detach().reshape(-1).contiguous() for each in (found[name], tensor)]
        assert tensor.numel() == 0 or torch.equal(*(each.view(torch.uint8) for each in as_bytes)), name


def tree(folder):
    """Everything under `folder`, with the contents of files."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
