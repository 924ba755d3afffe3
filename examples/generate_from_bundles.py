"""Generate text from a model's layer bundles, one process each, and compare it with the whole model's.

weightplane split hf://HuggingFaceTB/SmolLM2-135M-Instruct --workers 3 -o bundles
torchrun --nproc-per-node 3 examples/generate_from_bundles.py bundles
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, DynamicCache, LlamaForCausalLM

import weightplane as wp

Llama: Any = LlamaForCausalLM


def load_stage(bundle: Path, is_last: bool) -> Any:
    """A model with only the layers that `bundle` holds. The others never take any memory."""
    config = AutoConfig.from_pretrained(bundle / "model")
    with torch.device("meta"):
        model = Llama(config)
    model.load_state_dict(wp.load(bundle), strict=False, assign=True)
    model.tie_weights()
    body = model.model
    body.layers = torch.nn.ModuleList(each for each in body.layers if not each.mlp.up_proj.weight.is_meta)
    for index, layer in enumerate(body.layers):
        layer.self_attn.layer_idx = index
    body.rotary_emb = type(body.rotary_emb)(config)
    if not is_last:
        body.norm = torch.nn.Identity()
    return model.float().eval()


def generate(stage: Any, group: wp.Group, tokens: torch.Tensor, count: int) -> torch.Tensor:
    """Hidden states go from each rank to the next, and the last tells all which token it chose."""
    cache, new, last = DynamicCache(), tokens, group.size - 1
    for _ in range(count):
        if group.rank == 0:
            hidden = stage.model.embed_tokens(new)
        else:
            hidden = torch.empty(*new.shape, stage.config.hidden_size)
            group.recv(hidden, group.rank - 1)
        hidden = stage.model(inputs_embeds=hidden, cache=cache).last_hidden_state
        if group.rank == last:
            new = stage.lm_head(hidden[:, -1:]).argmax(-1)
        else:
            group.send(hidden, group.rank + 1)
            new = torch.empty(1, 1, dtype=torch.int64)
        tokens = torch.cat([tokens, group.broadcast(new, root=last)], dim=1)
        if new.item() == stage.config.eos_token_id:
            break
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundles", type=Path)
    parser.add_argument("--whole", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="to compare with")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=20)
    args = parser.parse_args()
    torch.set_grad_enabled(False)

    with wp.Group.from_env() as group:
        if group.size != len(list(args.bundles.glob("worker*-node"))):
            raise SystemExit(f"start one process for each worker's bundle in {args.bundles}")
        bundle = args.bundles / f"worker{group.rank}-node"
        tokenizer = AutoTokenizer.from_pretrained(bundle / "model")
        prompt = tokenizer(args.prompt, return_tensors="pt")
        stage = load_stage(bundle, is_last=group.rank == group.size - 1)
        tokens = generate(stage, group, prompt.input_ids, args.tokens)
        if group.rank > 0:
            return

    print(tokenizer.decode(tokens[0]))
    whole = Llama.from_pretrained(args.whole, dtype=torch.float32)
    expected = whole.generate(**prompt, max_new_tokens=args.tokens, do_sample=False)
    if not torch.equal(tokens, expected):
        raise SystemExit(f"but the whole model says: {tokenizer.decode(expected[0])}")
    print(f"The whole model gives the same {tokens.shape[1] - prompt.input_ids.shape[1]} tokens.")


if __name__ == "__main__":
    main()
