"""Serve a mixture of experts on two ranks, and check every step against the unbalanced model.

torchrun --nproc-per-node 2 examples/balance_experts.py
"""

import argparse
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightplane as wp
from weightplane.experts.torch import balance

# The traffic turns from prose to code halfway, so the experts have to follow it.
PROSE = (
    "On day {0} the harbour was quiet, and the {1} boats that had stayed out all night came home in the rain."
)
CODE = "def f{0}(xs):\n    return [x[{1}] * {0} for x in xs if x is not None]\nassert f{0}([]) == []\n"
# What Granite's files call the parameters of an experts module.
STORED = {"gate_up_proj": "input_linear.weight", "down_proj": "output_linear.weight"}


def mapped_from(model: str) -> Callable[[str], Mapping[str, Any]]:
    """The host copy is the page cache, which all ranks of a machine share."""
    tensors = wp.load(model if os.path.exists(model) else f"hf://{model}", mmap=True)
    return lambda path: {
        name: tensors[path.removesuffix("experts") + stored] for name, stored in STORED.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder"
    )
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument(
        "--spare", type=int, default=2, help="slots on each rank beyond its share of the experts"
    )
    parser.add_argument(
        "--share", action="store_true", help="keep the host copy in shared memory, not in the files"
    )
    parser.add_argument(
        "--dtype", default="auto", help="such as float32; any but the files' own needs --share"
    )
    args = parser.parse_args()
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.set_grad_enabled(False)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = [(PROSE if 2 * step < args.steps else CODE).format(step, rank + 2) for step in range(args.steps)]
    batches = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    expected = [model(batch).logits for batch in batches]

    slots = (-(-model.config.num_local_experts // ranks) + args.spare) * ranks
    host = None if args.share else mapped_from(args.model)
    # So few tokens are mostly noise, which the balancer would rightly ignore; noise=0 makes it chase them.
    with balance(model, slots=slots, host=host, updates_per_iteration=8, decay=0.5, noise=0) as balancer:
        for step, (batch, reference) in enumerate(zip(batches, expected, strict=True)):
            logits = model(batch).logits
            error = float((logits.float() - reference).norm() / reference.float().norm())
            # Rounding differs with the batch that an expert gets, and grows through the layers.
            if not error <= max(8 * torch.finfo(logits.dtype).eps, 1e-4):
                raise SystemExit(f"step {step}: the logits of rank {rank} are off by {error:.1e}")
            if rank == 0:
                imbalance, copies = balancer.placement.imbalance, balancer.copies
                print(f"step {step}: error {error:.1e}, imbalance {imbalance:.3f}, {copies} experts copied")
    dist.barrier()
    sys.stdout.flush()
    # Gloo's threads can abort a process while the interpreter shuts down.
    os._exit(0)


if __name__ == "__main__":
    main()
