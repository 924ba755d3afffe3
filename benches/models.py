"""Inputs for the benchmarks."""

import json
from pathlib import Path

import torch

import weightplane as wp

HEAD_SIZE = 128


def llama_tensors(
    gigabytes: float, hidden: int, dtype: torch.dtype = torch.bfloat16
) -> dict[str, torch.Tensor]:
    """Random weights in the shapes of a Llama. The layers share memory, so any size fits in it."""
    width, vocabulary = hidden * 11 // 4, 32000
    shapes = {
        f"self_attn.{name}_proj": (hidden // share, hidden)
        for name, share in zip("qkvo", [1, 4, 4, 1], strict=True)
    }
    shapes |= {
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    layer = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    layer |= {
        name: torch.ones(hidden, dtype=dtype) for name in ("input_layernorm", "post_attention_layernorm")
    }
    table = torch.randn(vocabulary, hidden).to(dtype)
    tensors = {
        "model.embed_tokens.weight": table,
        "lm_head.weight": table,
        "model.norm.weight": layer["input_layernorm"],
    }
    layers = round((gigabytes * 1e9 - 2 * table.nbytes) / sum(tensor.nbytes for tensor in layer.values()))
    for number in range(max(layers, 4)):
        tensors |= {f"model.layers.{number}.{name}.weight": tensor for name, tensor in layer.items()}
    return tensors


def llama(folder: Path, gigabytes: float, hidden: int = 2048, dtype: torch.dtype = torch.bfloat16) -> Path:
    path = folder / f"llama-{gigabytes}-{hidden}-{dtype.itemsize}"
    if not path.exists():
        wp.save(llama_tensors(gigabytes, hidden, dtype), path, metadata={"format": "pt"})
        heads = hidden // HEAD_SIZE
        config = {
            "model_type": "llama",
            "hidden_size": hidden,
            "num_attention_heads": heads,
            "num_key_value_heads": heads // 4,
        }
        (path / "config.json").write_text(json.dumps(config))
    return path


def small_tensors() -> dict[str, torch.Tensor]:
    return {
        f"layers.{number // 10}.part{number % 10}.weight": torch.randn(16, 16) for number in range(100_000)
    }
