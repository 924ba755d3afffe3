"""One rank of a balanced model, on the torch backend that the first argument names."""

import sys

import torch
import torch.distributed as dist
import transformers

from weightplane.experts.torch import balance


def tiny(family, **sizes):
    shape = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=256,
        num_hidden_layers=3,
        num_experts_per_tok=2,
        initializer_range=0.2,
        **shape,
        **sizes,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def serve(model, rank, group=None):
    """Checks eight steps on one of two ranks against the unbalanced model."""
    # A single token leaves some ranks with nothing to send or to compute.
    batches = [torch.arange(1 + 9 * (step % 2))[None] + 20 * step + 7 * rank for step in range(8)]
    expected = [model(batch).logits for batch in batches]
    with balance(model, slots=10, group=group, updates_per_iteration=2, decay=0.5, noise=0) as balancer:
        for batch, logits in zip(batches, expected, strict=True):
            torch.testing.assert_close(model(batch).logits, logits, rtol=1e-4, atol=1e-4)
        assert (balancer.ranks, balancer.copies > 0) == (2, True)


if __name__ == "__main__":
    dist.init_process_group(sys.argv[1])
    serve(tiny("granitemoe", num_local_experts=8), dist.get_rank())
    dist.destroy_process_group()
