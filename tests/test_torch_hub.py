"""A real model from the hub, saved again in the forms that transformers used to write."""

import json

import pytest
import torch
from fixtures.torch_tensors import assert_same
from transformers import AutoModel

import weightplane as wp


@pytest.mark.full
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"])
def test_a_real_model_in_one_file_and_in_shards(tmp_path, name):
    model = AutoModel.from_pretrained(name)
    weights = model.state_dict()
    one, shards, ours = tmp_path / "one", tmp_path / "shards", tmp_path / "ours"
    for folder in (one, shards, ours):
        model.config.save_pretrained(folder)

    torch.save(weights, one / "pytorch_model.bin")
    assert_same(wp.load(one), torch.load(one / "pytorch_model.bin"))

    weight_map = {key: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, key in enumerate(weights)}
    for file, is_zip in zip(sorted(set(weight_map.values())), [True, False], strict=True):
        part = {key: tensor for key, tensor in weights.items() if weight_map[key] == file}
        torch.save(part, shards / file, _use_new_zipfile_serialization=is_zip)
    (shards / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same(wp.load(shards), weights)

    wp.save(wp.load(shards), ours / "pytorch_model.bin")
    assert_same(AutoModel.from_pretrained(ours).state_dict(), weights)
