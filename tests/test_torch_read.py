"""Reading torch.save files, compared with torch itself."""

import argparse
import collections
import os
import pickle
import random
import struct
import zipfile

import numpy as np
import pytest
import torch
from fixtures.torch_tensors import DTYPES, assert_same, random_tensor, random_view
from omegaconf import OmegaConf
from torch.utils.serialization import config

import weightplane as wp

PLAIN_VALUES = [None, True, -7, 2**70, 0.5, "é", b"\xff", {1, 2}, frozenset("a"), [], (1, [2]), bytearray(3)]


@pytest.fixture(params=["zip", "legacy"])
def saved(request, tmp_path):
    """Has torch save something, in either form, under a name that says nothing."""

    def save(value, **options):
        path = tmp_path / "weights"
        torch.save(value, path, _use_new_zipfile_serialization=request.param == "zip", **options)
        return path

    return save


def random_tree(rng, storages, depth):
    if depth == 0 or rng.random() < 0.3:
        if rng.random() < 0.15:
            return rng.choice(PLAIN_VALUES)
        tensor = random_view(rng, rng.choice(storages))
        return torch.nn.Parameter(tensor, requires_grad=False) if rng.random() < 0.2 else tensor
    children = [random_tree(rng, storages, depth - 1) for _ in range(rng.randint(0, 4))]
    keys = rng.sample(["weight", "a.b", "层", "x y", 7, -1, "k" * 300], len(children))
    kind = rng.choice([list, tuple, dict, collections.OrderedDict])
    return kind(children if kind in (list, tuple) else zip(keys, children, strict=True))


def flatten(value, path=()):
    if isinstance(value, torch.Tensor):
        yield ".".join(map(str, path)), value
    elif isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(child, (*path, key))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_generated_files_read_as_they_were_saved(saved, protocol):
    for seed in range(60):
        rng = random.Random(seed * 10 + protocol)
        shapes = [[rng.randint(1, 6) for _ in range(rng.randint(1, 4))] for _ in range(3)]
        storages = [random_tensor(rng, rng.choice(DTYPES), shape) for shape in shapes]
        tree = {"first": storages[0], "rest": [random_tree(rng, storages, 3) for _ in range(3)]}
        assert_same(wp.load(saved(tree, pickle_protocol=protocol)), dict(flatten(tree)))


def test_every_dtype_agrees_with_torch_load(tmp_path):
    rng = random.Random(0)
    torch.save({str(dtype): random_tensor(rng, dtype, [3, 5]) for dtype in DTYPES}, tmp_path / "a.pt")
    assert_same(wp.load(tmp_path / "a.pt"), torch.load(tmp_path / "a.pt"))


def test_large_views_cross_tiles(saved, tmp_path):
    base = torch.randn(1500, 1400)
    views = {"whole": base, "turned": base.t(), "sparse": base[::3, 5::7], "wide": base[3].expand(900, -1)}
    assert_same(wp.load(saved(views)), views)


class Tagged(torch.Tensor):
    pass


def test_subclasses_and_attributes_do_not_hide_a_tensor(saved):
    parameter, plain = torch.nn.Parameter(torch.randn(2)), torch.randn(3)
    parameter.tensor_model_parallel = plain.note = True
    tensors = {"parameter": parameter, "plain": plain, "tagged": torch.randn(2).as_subclass(Tagged)}
    assert_same(wp.load(saved(tensors)), tensors)
    assert_same(wp.load(saved(plain)), {"tensor": plain})


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 5])
def test_unknown_objects_are_listed_and_nothing_is_called(saved, tmp_path, protocol):
    weights = torch.nn.BatchNorm1d(3).state_dict()
    others = {
        "args": argparse.Namespace(lr=0.1, mask=torch.ones(2)),
        "cfg": OmegaConf.create({"model": {"layers": [1, 2]}}),
        "array": np.arange(100_000.0),
        "call": MakesAFolder(str(tmp_path / "called")),
        "history": collections.defaultdict(list, loss=[1.0]),
    }
    path = saved({"state_dict": weights, **others}, pickle_protocol=protocol)
    with pytest.warns(UserWarning, match="left out array,"):
        assert_same(wp.load(path), weights)
    left_out = wp.inspect(path)["left_out"]
    assert [line.split()[0] for line in left_out] == list(others)
    assert "args (argparse.Namespace)" in left_out
    assert not (tmp_path / "called").exists()


W = {"w": torch.ones(1)}


@pytest.mark.filterwarnings("ignore:left out ema")
@pytest.mark.parametrize(
    ("value", "key", "names"),
    [
        ({"model": W, "ema": W, "rng": torch.ones(1)}, None, ["w"]),
        ({"module": W, "model": "resnet"}, None, ["w"]),
        ({"state_dict": {"module": W}}, None, ["w"]),
        ({"app": {"model": W, "optim": W}}, None, ["w"]),
        ({"state_dict": {"model": W, "head": W}}, None, ["head.w", "model.w"]),
        ({"model.w": torch.ones(1)}, None, ["model.w"]),
        ({"generator": W, "critic": [W]}, None, ["critic.0.w", "generator.w"]),
        ({"model": W, "ema": {"shadow": [W]}}, "ema.shadow.0", ["w"]),
        ({"state_dict": {"module.w": torch.ones(1)}}, "state_dict.module", ["w"]),
        ({"model": W, "state_dict": W}, "", ["model.w", "state_dict.w"]),
        ({"model_state_dict": W, "optimizer_state_dict": W}, None, ["w"]),
        ({"net": torch.nn.Linear(1, 1), "optimizer": W}, "optimizer", ["w"]),
        ({}, None, []),
    ],
)
def test_where_the_weights_are_found(saved, value, key, names):
    assert sorted(wp.load(saved(value), key=key)) == names


@pytest.mark.parametrize(
    ("value", "key", "message"),
    [
        ({"model": W, "state_dict": W}, None, r"\(model, state_dict\); choose one with --key"),
        ({"model": W, "epoch": 1}, "modle", r'"modle"; it has model \(1 tensor\), epoch'),
        ({"a": W, "a.w": torch.ones(1)}, None, 'two tensors named "a.w"'),
        ({"epoch": 1}, None, "holds no tensors, only epoch"),
        (torch.nn.Linear(1, 1), None, "whole pickled model"),
        ({"model": torch.nn.Linear(1, 1), "optimizer": W}, None, "whole pickled model"),
        ({"net": torch.nn.Linear(1, 1), "optimizer": W}, None, "whole pickled model"),
        ({"nets": [torch.nn.Linear(1, 1)], "optimizer": {"state_dict": W}}, None, "whole pickled model"),
        ({"model": collections.UserDict(W), "optimizer": W}, None, 'no readable tensors under "model"'),
        ({"app": {"model": {"w": np.ones(1)}, "optim": W}}, None, 'no readable tensors under "app.model"'),
    ],
)
def test_weights_that_cannot_be_told_are_an_error(saved, value, key, message):
    with pytest.raises(wp.Error, match=message):
        wp.load(saved(value), key=key)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.eye(2).to_sparse_csr(), "sparse"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantised"),
        (lambda: torch.ones(2, dtype=torch.complex128), "complex128"),
        (lambda: torch.ones(2, dtype=torch.complex32), "complex32"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.ones(2, dtype=torch.int32)._neg_view(), "negated"),
        (lambda: torch.ones(2, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2).t(), "4-bit"),
    ],
)
def test_a_tensor_that_we_cannot_hold_is_named_only_if_it_is_wanted(saved, make, cause):
    path = saved({"model": W, "extra": {"odd": make()}})
    assert_same(wp.load(path), W)
    with pytest.raises(wp.UnsupportedError, match=f'tensor "odd" .* cannot be read: it is .*{cause}'):
        wp.load(path, key="extra")


def test_negated_and_conjugated_views_have_their_values(saved):
    base = torch.randn(3, 5, dtype=torch.complex64)
    views = {
        "base": base,
        "conj": base.conj().T,
        "imag": base.clone()[1:].conj().imag,
        "both": base.conj()._neg_view(),
    }
    views["bf16"] = torch.randn(7).bfloat16()[2:]._neg_view()
    assert_same(
        wp.load(saved(views)), {name: view.resolve_conj().resolve_neg() for name, view in views.items()}
    )


def rezip(source, target, compression=zipfile.ZIP_STORED, **replaced):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        new.mkdir(old.namelist()[0].split("/")[0])
        for name in reversed(old.namelist()):
            new.writestr(name, replaced.get(name.split("/")[-1], old.read(name)))
    return target


def test_files_that_were_zipped_again(tmp_path):
    weights = torch.nn.Linear(30, 40).state_dict()
    first, again = tmp_path / "a.pt", tmp_path / "b.pt"
    torch.save(weights, first)
    assert_same(wp.load(rezip(first, again)), weights)
    with pytest.raises(wp.UnsupportedError, match="zipped again"):
        wp.load(rezip(first, again, zipfile.ZIP_DEFLATED))
    with pytest.raises(wp.UnsupportedError, match="big-endian"):
        wp.load(rezip(first, again, byteorder=b"big"))
    with pytest.raises(wp.CorruptError, match='"bias" has a storage of another size'):
        wp.load(rezip(first, again, **{"1": b"short"}))


@pytest.mark.parametrize("setting", [{"save.compute_crc32": False}, {"save.storage_alignment": 4096}])
def test_the_settings_of_torch_save(tmp_path, setting):
    weights = torch.nn.Linear(30, 40).state_dict()
    with config.patch(setting):
        torch.save(weights, tmp_path / "a.pt")
    assert_same(wp.load(tmp_path / "a.pt"), weights)


@pytest.mark.parametrize("damaged", [struct.pack("<f", 123.25), b"needle"])
def test_a_flipped_bit_that_torch_misses_is_an_error(cli, tmp_path, damaged):
    path = tmp_path / "a.pt"
    torch.save({"first": torch.ones(9), "needle": torch.tensor([1, 2, 123.25])[:2]}, path)
    data = bytearray(path.read_bytes())
    data[data.index(damaged)] ^= 1
    path.write_bytes(data)
    assert len(torch.load(path)) == 2
    assert "is damaged" in cli.fails("verify", path)
    with pytest.raises(wp.CorruptError, match="checksum"):
        wp.load(path)


def test_look_alikes_are_named(tmp_path):
    # Torch no longer writes TorchScript, but still tells it by this entry.
    torch.save(W, tmp_path / "script.pt")
    with zipfile.ZipFile(tmp_path / "script.pt", "a") as archive:
        archive.writestr("script/constants.pkl", pickle.dumps(()))
    np.savez(tmp_path / "arrays.npz", a=np.ones(1))
    (tmp_path / "plain.pt").write_bytes(pickle.dumps({"weights": [0.5] * 20}))
    for name, message in [
        ("script.pt", "TorchScript"),
        ("arrays.npz", "not one that"),
        ("plain.pt", "plain"),
    ]:
        with pytest.raises(wp.Error, match=f"{name} is not a weights file: .*{message}"):
            wp.load(tmp_path / name)


@pytest.mark.full
def test_more_tensors_than_a_plain_zip_can_list(saved):
    values = torch.arange(70_000)
    tensors = {f"layers.{index}.w": value.clone() for index, value in enumerate(values)}
    loaded = wp.load(saved(tensors))
    assert torch.equal(torch.stack([loaded[name] for name in tensors]), values)


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "training_args.bin", "rng_state_0.pth"])
def test_a_trainers_file_is_not_a_folders_model(tmp_path, name):
    torch.save({"moment": torch.ones(1)}, tmp_path / name)
    with pytest.raises(wp.NotFoundError, match="no model weights"):
        wp.load(tmp_path)
    assert list(wp.load(tmp_path / name)) == ["moment"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("value", "name"),
    [
        ({"model": W, "lm_head": {"weight": torch.ones(1)}}, "lm_head"),
        ({"model": W | {"step": np.ones(1)}}, "model.step"),
        ({"model": W, "head": collections.UserDict(b=torch.ones(1))}, "head"),
        (W | {"bias": np.ones(1)}, "bias"),
    ],
)
def test_a_load_warns_of_weights_that_it_leaves_out(saved, value, name):
    state = {"optimizer_states": [W], "rng": np.random.get_state(), "global_step": torch.ones(1), "note": "x"}
    assert_same(wp.load(saved({"model": W} | state)), W)
    path = saved(value)
    for options in ({}, {"workers": 1, "rank": 0}, {"into": {"w": torch.zeros(1)}}):
        with pytest.warns(UserWarning, match=f"left out {name}.*key=") as caught:
            assert_same(wp.load(path, **options), W)
        assert [warning.filename for warning in caught] == [__file__]
    wp.load(path, key="")
