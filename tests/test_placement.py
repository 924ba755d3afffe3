"""Where a split by layers puts the tensors that are in no layer."""

import hashlib

import pytest
import torch
from helpers import write_model

import weightplane as wp


def holders(folder, stacks, loose, **config):
    """The ranks that hold each tensor, when each of the two layers of every stack has its own."""
    layers = [f"{stack}.{number}.weight" for stack in stacks for number in range(2)]
    tensors = {name: torch.zeros(50 if "pos" not in name else 9, 32) for name in [*layers, *loose]}
    bundles = wp.split(write_model(folder, tensors, **config), workers=len(layers), dry_run=True)["bundles"]
    held = [{piece["name"] for piece in bundle["pieces"]} for bundle in bundles]
    assert all(layer in names for layer, names in zip(layers, held, strict=True))
    return {name: [rank for rank, names in enumerate(held) if name in names] for name in loose}


MODELS = {
    "whisper and bart": (
        ["model.encoder.layers", "model.decoder.layers"],
        {
            "model.encoder.conv2.weight": 0,
            "model.encoder.layer_norm.weight": 1,
            "model.decoder.embed_tokens.weight": 0,
            "model.decoder.embed_positions.weight": 2,
        },
    ),
    "wav2vec2": (
        ["wav2vec2.feature_extractor.conv_layers", "wav2vec2.encoder.layers"],
        {"wav2vec2.feature_projection.projection.weight": 2, "lm_head.weight": 3},
    ),
    "lfm2": (["model.layers"], {"model.embedding_norm.weight": 1}),
    "opt": (["decoder.layers"], {"decoder.project_in.weight": 0, "decoder.project_out.weight": 1}),
    "llava": (
        ["vision_tower.vision_model.encoder.layers", "language_model.model.layers"],
        {
            "vision_tower.vision_model.pre_layrnorm.weight": 0,
            "vision_tower.vision_model.post_layernorm.weight": 1,
            "multi_modal_projector.linear_1.weight": 2,
            "language_model.model.embed_tokens.weight": 0,
        },
    ),
    "bart's norm": (["encoder.layers", "decoder.layers"], {"decoder.layernorm_embedding.weight": 2}),
    "resnet": (["resnet.encoder.stages"], {"classifier.1.weight": 1}),
}


@pytest.mark.parametrize(("stacks", "loose"), MODELS.values(), ids=MODELS)
def test_loose_tensors_go_where_they_run(out, stacks, loose):
    found = holders(out, stacks, loose, tie_word_embeddings=False, vocab_size=7)
    assert found == {name: [rank] for name, rank in loose.items()}
    layers = wp.split(out, workers=1, dry_run=True)["bundles"][0]["layers"]
    assert layers == [f"{stack}.0-1" for stack in stacks]


@pytest.mark.parametrize(
    ("architectures", "vocab_size", "table", "ranks"),
    [
        (["MarianMTModel"], 50, "model.shared.weight", [0, 1]),
        (["BertForPreTraining"], 50, "bert.embeddings.word_embeddings.weight", [0, 1]),
        (["Gemma3ForConditionalGeneration"], None, "model.embed_tokens.weight", [0, 1]),
        (["XLMRobertaModel"], 50, "embeddings.word_embeddings.weight", [0]),
        (["LlamaForSequenceClassification"], 50, "model.embed_tokens.weight", [0]),
        (["Wav2Vec2ForCTC"], 50, "lm_head.weight", [1]),
        (None, None, "fc.weight", [1]),
    ],
)
def test_only_a_token_head_gets_a_tied_copy(out, architectures, vocab_size, table, ranks):
    config = {"architectures": architectures, "vocab_size": vocab_size, "tie_word_embeddings": True}
    assert holders(out, ["model.layers"], [table], **config) == {table: ranks}


def test_many_stacks_and_many_loose_tensors_plan_at_once(cli, out):
    # Most digests end in a digit, and so are stacks of one layer. The rest are loose.
    one = torch.ones(1)
    wp.save({hashlib.md5(b"%d" % number).hexdigest(): one for number in range(100_000)}, out)
    cli("split", out, "--workers", 3, "--dry-run")
