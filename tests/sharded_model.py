"""Runs a transformers model from its shards alone, as a parallel engine would.

Every rank computes with its own tensors, and the partial results are added up. What each rank is
taken to hold comes from the config and the documented conventions, never from a bundle's manifest.
"""

import copy
import re

import torch
from helpers import share
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
# Names on disk whose modules transformers calls something else.
ROUTERS = {"block_sparse_moe.gate.": "mlp.gate.", "router.layer.": "router."}


class Summed(nn.Module):
    """One copy of a module for each rank, and an all-reduce after them."""

    def __init__(self, template, shards, adjust=lambda module: None):
        super().__init__()
        self.ranks = nn.ModuleList(copy.deepcopy(template) for _ in shards)
        for rank, (module, shard) in enumerate(zip(self.ranks, shards, strict=True)):
            for name, parameter in module.named_parameters():
                # A bias after a row-parallel weight is whole on every rank, and is added once.
                is_repeated = rank > 0 and re.search(r"(o|down|c)_proj\.bias$", name)
                parameter.data = shard[name] * (0 if is_repeated else 1)
            adjust(module)

    def forward(self, *args, **kwargs):
        results = [module(*args, **kwargs) for module in self.ranks]
        return (sum(result[0] for result in results), None) if isinstance(results[0], tuple) else sum(results)


class Experts(nn.Module):
    """Routed experts: `ep` groups of ranks share them out, and each group cuts its own."""

    def __init__(self, shards, count, ep):
        super().__init__()
        group_size = len(shards) // ep
        owned = torch.arange(count).tensor_split(ep)
        self.work = [
            (shard, slot, int(expert), rank % group_size == 0)
            for rank, shard in enumerate(shards)
            for slot, expert in enumerate(owned[rank // group_size])
        ]

    def forward(self, hidden, picks, strengths):
        return sum(
            run_expert(hidden, shard, slot, expert, adds_bias)
            * (strengths * (picks == expert)).sum(-1, keepdim=True)
            for shard, slot, expert, adds_bias in self.work
        )


def run_expert(hidden, shard, slot, expert, adds_bias):
    if "experts.gate_up_proj_bias" in shard:
        both = hidden @ shard["experts.gate_up_proj"][slot] + shard["experts.gate_up_proj_bias"][slot]
        gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        inner = (up + 1) * gate * torch.sigmoid(1.702 * gate)
        return inner @ shard["experts.down_proj"][slot] + shard["experts.down_proj_bias"][slot] * adds_bias
    for fused, down in [
        ("experts.gate_up_proj", "experts.down_proj"),
        ("input_linear.weight", "output_linear.weight"),
    ]:
        if fused in shard:
            (gate, up), down = shard[fused][slot].chunk(2), shard[down][slot]
            break
    else:
        names = (
            ["w1", "w3", "w2"]
            if f"experts.{expert}.w1.weight" in shard
            else ["gate_proj", "up_proj", "down_proj"]
        )
        gate, up, down = (shard[f"experts.{expert}.{name}.weight"] for name in names)
    return (functional.silu(hidden @ gate.T) * (hidden @ up.T)) @ down.T


def under(shards, *prefixes):
    return [
        {
            name.removeprefix(prefix): tensor
            for prefix in prefixes
            for name, tensor in shard.items()
            if name.startswith(prefix)
        }
        for shard in shards
    ]


def use_local_heads(module, tp):
    config = module.config = copy.deepcopy(module.config)
    heads = config.num_attention_heads // tp
    kv_heads = max(getattr(config, "num_key_value_heads", config.num_attention_heads) // tp, 1)
    module.num_heads, module.num_key_value_heads, module.num_key_value_groups = (
        heads,
        kv_heads,
        heads // kv_heads,
    )
    if config.model_type == "gpt2":
        module.split_size //= tp
    else:
        config.num_attention_heads = heads


def fit_conv1d(module):
    for layer in module.modules():
        if hasattr(layer, "nf"):
            layer.nf = layer.weight.shape[1]


def from_shards(config, bundles, tp=1, pp=1, ep=1):
    """A model with no weights but those in `bundles`, each taken from the stage that must hold it."""
    model = AutoModelForCausalLM.from_config(config, **EAGER, dtype=torch.float32)
    model.eval().requires_grad_(False)
    width = max(tp, ep)
    base = model.base_model_prefix + "."

    def stage(number):
        shards = [share(bundles, f"rank{number * width + rank}") for rank in range(width)]
        return [
            {name.removeprefix(base): tensor.float() for name, tensor in shard.items()} for shard in shards
        ]

    stages = [stage(number) for number in range(pp)]
    is_gpt2 = config.model_type == "gpt2"
    stack, attention, embedding = ("h", "attn", "wte") if is_gpt2 else ("layers", "self_attn", "embed_tokens")
    layers = getattr(model.base_model, stack)
    stage_of = [
        stages[number] for number, run in enumerate(torch.arange(len(layers)).tensor_split(pp)) for _ in run
    ]
    # What is cut is replaced below. Were any of it missed, NaN would reach the logits.
    for name, parameter in model.named_parameters():
        name = name.removeprefix(base)
        layer = re.match(rf"{stack}\.(\d+)\.", name)
        shards = stage_of[int(layer[1])] if layer else stages[0 if name.startswith("wpe") else -1]
        names = [name, *(name.replace(new, old) for old, new in ROUTERS.items())]
        copies = [shard[each] for shard in shards for each in names if each in shard]
        is_whole = len(copies) >= width and all(torch.equal(copies[0], each) for each in copies)
        parameter.data = (
            copies[0] if is_whole and copies[0].shape == parameter.shape else parameter * torch.nan
        )

    for number, (layer, shards) in enumerate(zip(layers, stage_of, strict=True)):
        shards = under(shards, f"{stack}.{number}.")

        def adjust(module):
            use_local_heads(module, tp)
            fit_conv1d(module)

        setattr(
            layer, attention, Summed(getattr(layer, attention), under(shards[:tp], attention + "."), adjust)
        )
        mlp, mlp_shards = (
            getattr(layer, "mlp", None) or layer.block_sparse_moe,
            under(shards, "mlp.", "block_sparse_moe."),
        )
        if not hasattr(mlp, "experts"):
            layer.mlp = Summed(mlp, mlp_shards[:tp], fit_conv1d)
            continue
        mlp.experts = Experts(mlp_shards, len(mlp.experts.down_proj), ep)
        for name in {"shared_expert", "shared_experts"} & set(dict(mlp.named_children())):
            setattr(mlp, name, Summed(getattr(mlp, name), under(mlp_shards[:tp], name + ".")))

    # Ranks hold consecutive rows, so looking up or predicting with each is the same as joining them.
    head = f"{embedding}.weight" if config.tie_word_embeddings else "lm_head.weight"
    model.get_input_embeddings().weight = nn.Parameter(
        torch.cat([shard[f"{embedding}.weight"] for shard in stages[0][:tp]])
    )
    model.lm_head.weight = nn.Parameter(torch.cat([shard[head] for shard in stages[-1][:tp]]))
    return model


@torch.no_grad()
def logits(model):
    tokens = torch.randint(model.config.vocab_size, (2, 12), generator=torch.Generator().manual_seed(0))
    return model(tokens, use_cache=False).logits
