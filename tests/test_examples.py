"""The examples that take in the whole product, started as their first lines say."""

import re
from pathlib import Path

import pytest
from helpers import SMOLLM
from launch import torchrun

import weightplane as wp

EXAMPLES = Path(__file__).parent.parent / "examples"

pytestmark = pytest.mark.full


def test_a_whole_run_survives_a_killed_rank(tmp_path, capfd, cli):
    torchrun(4, EXAMPLES / "whole_run.py", tmp_path, restarts=1)
    before, after = capfd.readouterr().out.split("killing rank 2")
    # The last save before the kill is in the background, and may not have been committed.
    assert re.search(r"resumed from step 1[05] on 2 ranks", after)
    steps = r"loss (\S+) on (\d) ranks, (\d+) experts moved"
    first, last = re.findall(steps, before)[0], re.findall(steps, after)[-1]
    assert (first[1], last[1]) == ("3", "2")
    assert float(last[0]) < float(first[0]) / 10
    # Two ranks may be even enough as they start.
    assert int(first[2]) > 0
    assert "the replica has step 30" in after
    assert "the exported folder loads, and equals the replica" in after
    assert float(re.search(r"an unbroken run ends the same, within (\S+)", after)[1]) < 1e-7

    store = wp.Checkpoints(tmp_path / "store")
    assert store.steps() == list(range(0, 31, 5))
    assert {version["kind"] for version in store.list()} == {"base", "delta"}
    cli("verify", tmp_path / "store")


def test_three_bundles_generate_the_whole_models_tokens(tmp_path, capfd, out):
    wp.split(f"hf://{SMOLLM}", out, workers=3)
    torchrun(3, EXAMPLES / "generate_from_bundles.py", out, "--tokens", 12)
    printed = capfd.readouterr().out
    assert "The capital of France is Paris" in printed
    assert "The whole model gives the same 12 tokens." in printed
