"""The main job, on a real model from the hub."""

import pytest
import torch
from helpers import SMOLLM, assert_same, share
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sharded_model import from_shards, logits
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightplane as wp

URL = f"hf://{SMOLLM}"


def test_the_main_job_and_back(cli, tmp_path):
    report = cli.json("split", URL, "--workers", 3, "-o", tmp_path / "bundles")
    sizes = [bundle["bytes"] for bundle in report["bundles"]]
    assert len(sizes) == 3
    assert max(sizes) < 1.07 * min(sizes)
    cli("verify", tmp_path / "bundles", "--against", URL)

    # huggingface_hub finds the download in its own cache, and the snapshot opens as a folder.
    cached = hf_hub_download(SMOLLM, "model.safetensors", local_files_only=True)
    cli("verify", tmp_path / "bundles", "--against", cached.removesuffix("model.safetensors"))

    cli("merge", tmp_path / "bundles", "-o", tmp_path / "whole")
    assert_same(load_file(tmp_path / "whole/model.safetensors"), load_file(cached))
    tokens = AutoTokenizer.from_pretrained(tmp_path / "whole")(
        "The capital of France is", return_tensors="pt"
    )
    generated = AutoModelForCausalLM.from_pretrained(tmp_path / "whole").generate(**tokens, max_new_tokens=1)
    assert AutoTokenizer.from_pretrained(tmp_path / "whole").decode(generated[0, -1]) == " Paris"


@pytest.mark.full
def test_three_tp_ranks_compute_the_whole_model(out):
    wp.split(URL, out, tp=3)
    whole = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, attn_implementation="eager")
    torch.testing.assert_close(
        logits(from_shards(whole.config, out, tp=3)), logits(whole), atol=2e-3, rtol=1e-3
    )
    assert_same(wp.load(URL, tp=3, rank=2), share(out, "rank2"))
