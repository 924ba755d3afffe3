"""NVFlare's global model, Lightning checkpoints and NeMo archives."""

import io
import tarfile
from pathlib import Path

import lightning
import pytest
import torch
from fixtures.torch_tensors import assert_same

import weightplane as wp

GLOBAL_MODEL = Path(__file__).parent / "fixtures" / "FL_global_model.pt"


class Holder(lightning.LightningModule):
    """A module with just the tensors of the global model, all zeros."""

    def __init__(self):
        super().__init__()
        for name, tensor in torch.load(GLOBAL_MODEL)["model"].items():
            *path, last = name.split(".")
            module = self
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, torch.nn.Module())
                module = getattr(module, part)
            module.register_buffer(last, torch.zeros_like(tensor))


@pytest.mark.filterwarnings("error")
def test_the_global_model_becomes_a_checkpoint_that_lightning_loads(tmp_path):
    original, output = torch.load(GLOBAL_MODEL), tmp_path / "model.ckpt"
    written = wp.convert(GLOBAL_MODEL, output)
    assert written["tensors"] == len(original["model"])
    assert written["values"] == {name: original[name] for name in ["train_conf", "meta_props"]}
    assert_same(Holder.load_from_checkpoint(output, weights_only=True).state_dict(), original["model"])
    assert_same(wp.load(output), original["model"])


def nemo(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        archive.add(path.parent, ".", recursive=False)
        for name, data in members.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(("is_zip", "mode"), [(True, "w"), (False, "w"), (True, "w:gz")])
def test_a_nemo_archive_gives_its_weights_config_and_tokenizer(tmp_path, is_zip, mode):
    weights = torch.nn.Linear(100, 200).state_dict(prefix="model.")
    side_files = {"model_config.yaml": b"hidden: 100\n", f"{'f' * 120}_tokenizer.model": b"\x00\x01"}
    members = {"model_weights.ckpt": saved(weights, _use_new_zipfile_serialization=is_zip), "notes": b""}
    written = wp.convert(nemo(tmp_path / "a.nemo", side_files | members, mode), tmp_path / "out")
    assert_same(wp.load(tmp_path / "out"), weights)
    assert {name: (tmp_path / "out" / name).read_bytes() for name in side_files} == side_files
    assert written["left_out"] == ["notes"]


@pytest.mark.parametrize(
    ("name", "mode", "message"),
    [
        ("mp_rank_00/model_weights.ckpt", "w", "model-parallel"),
        ("tp_rank_00_pp_rank_000/model_weights.ckpt", "w", "model-parallel"),
        ("model_weights/__0_0.distcp", "w", "sharded weights"),
        ("weights.pt", "w", "no model_weights.ckpt"),
    ],
)
def test_other_nemo_archives_are_refused_by_name(tmp_path, name, mode, message):
    with pytest.raises(wp.Error, match=message):
        wp.load(nemo(tmp_path / "a.nemo", {name: saved({"w": torch.ones(1)})}, mode))


def test_a_cut_off_gzipped_archive_is_named(tmp_path):
    path = nemo(tmp_path / "a.nemo", {"model_weights.ckpt": saved({"w": torch.randn(9000)})}, "w:gz")
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(wp.CorruptError, match="cut off"):
        wp.load(path)
