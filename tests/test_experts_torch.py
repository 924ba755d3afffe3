"""The adapter for transformers' models, on one rank and under torchrun."""

from pathlib import Path

import pytest
import torch
import transformers
from experts_jobs import serve, tiny
from experts_ranks import on_ranks
from launch import run_ranks, torchrun
from tokenizers import Tokenizer, models, pre_tokenizers

from weightplane.experts.torch import balance

EXAMPLE = Path(__file__).parent.parent / "examples/balance_experts.py"
JOBS = Path(__file__).with_name("experts_jobs.py")


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mixtral", {"num_local_experts": 4}),
        ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 8}),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 8}),
    ],
)
def test_other_families_generate_as_before(family, sizes):
    model, prompt = tiny(family, **sizes), torch.arange(10, 30)[None]
    expected = model(prompt).logits, model.generate(prompt, max_new_tokens=3, do_sample=False)
    with balance(model, slots=6, decay=1) as balancer:
        torch.testing.assert_close(model(prompt).logits, expected[0], rtol=1e-4, atol=1e-4)
        assert balancer.loads.sum(1).tolist() == [40] * 3
        assert torch.equal(model.generate(prompt, max_new_tokens=3, do_sample=False), expected[1])


@pytest.mark.full
@pytest.mark.parametrize("host", [[], ["--share"]])
def test_the_example_matches_the_unbalanced_model_while_experts_move(tmp_path, capfd, host):
    tokenizer = Tokenizer(
        models.BPE({each: at for at, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny("granitemoe", num_local_experts=8).save_pretrained(tmp_path)
    torchrun(2, EXAMPLE, "--model", tmp_path, "--steps", 8, "--spare", 1, *host)
    lines = [line.split() for line in capfd.readouterr().out.splitlines() if line.startswith("step")]
    copies = [int(words[-3]) for words in lines]
    assert len(copies) == 8
    assert 0 < copies[3] < copies[-1]


def test_on_a_weightplane_group():
    copies = [tiny("granitemoe", num_local_experts=8) for _ in range(2)]
    for rank in on_ranks(2, lambda group: serve(copies[group.rank], group.rank, group)):
        rank.result()


@pytest.mark.full
def test_on_the_weightplane_backend():
    assert run_ranks(2, JOBS, "weightplane") == [0, 0]


@pytest.mark.parametrize("fails_in", ["model.embed_tokens", "model.layers.1"])
def test_a_failed_call_does_not_spoil_the_next(fails_in):
    model, prompt = tiny("mixtral", num_local_experts=4), torch.arange(10, 30)[None]
    expected = model(prompt).logits
    with balance(model, slots=6) as balancer:
        with (
            model.get_submodule(fails_in).register_forward_pre_hook(lambda *_: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            model(prompt)
        for _ in range(2):
            torch.testing.assert_close(model(prompt).logits, expected, rtol=1e-4, atol=1e-4)
        assert not balancer.is_running
