"""wp.load and wp.save."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_same, flip_bit, llama_tensors, share, weights, write_model
from safetensors.torch import load_file, save_file

import weightplane as wp

TORCH_DTYPES = ["bool", "float16", "bfloat16", "float32", "float64", "complex64", "float4_e2m1fn_x2"]
TORCH_DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TORCH_DTYPES += [f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tensors.safetensors"


def test_every_torch_dtype_agrees_with_safetensors(tmp_path, file):
    bits = torch.randint(256, (3, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {
        name: (bits % 2 if name == "bool" else bits.clone()).view(getattr(torch, name))
        for name in TORCH_DTYPES
    }
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), 'odd "name"\n雪': torch.ones(1)}
    wp.save(tensors, file, metadata={"step": "7"})
    assert_same(load_file(file), tensors)
    save_file(tensors, tmp_path / "theirs.safetensors")
    assert_same(wp.load(tmp_path / "theirs.safetensors"), tensors)
    assert wp.inspect(file)["metadata"] == {"step": "7"}


def test_views_and_shared_memory_are_saved_by_value(file):
    base = torch.arange(1200 * 1100, dtype=torch.float32).reshape(1200, 1100)
    complex_values = torch.tensor([1 + 2j, 3 - 4j])
    tensors = {
        "base": torch.nn.Parameter(base),
        "transposed": base.T,
        "stepped": base[5::3, 7::2],
        "expanded": base[3].expand(4, -1),
        "permuted": base.reshape(12, 100, 11, 100).permute(2, 0, 3, 1),
        "conjugated": complex_values.conj(),
        "negated": complex_values.conj().imag,
    }
    wp.save(tensors, file)
    assert_same(
        load_file(file), {name: tensor.resolve_conj().resolve_neg() for name, tensor in tensors.items()}
    )


def test_numpy_arrays_in_any_form(file):
    base = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = {
        "fortran": np.asfortranarray(base),
        "reversed": base[::-1],
        "big-endian": base.astype(">i4"),
        "read-only": np.broadcast_to(base, (2, 3, 4)),
        "bf16": base.astype(ml_dtypes.bfloat16).T,
        "fp8": base.astype(ml_dtypes.float8_e4m3fn),
        "bool": base > 3,
        "scalar": np.float64(2.5),
    }
    wp.save(arrays, file)
    loaded = wp.load(file, framework="numpy")
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array.astype(array.dtype.newbyteorder("=")), strict=True)
        assert loaded[name].flags.writeable
    assert load_file(file)["bf16"].dtype == torch.bfloat16


def test_the_package_needs_no_torch(file):
    script = """if True:
        import sys, weightplane as wp
        assert not {"torch", "numpy"} & set(sys.modules)
        import numpy
        wp.save({"a": numpy.ones(3)}, sys.argv[1])
        assert wp.load(sys.argv[1], framework="numpy")["a"].sum() == 3
        assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script, file], check=True)


@pytest.mark.parametrize(
    "value",
    [
        3,
        [1.0],
        torch.ones(2, device="meta"),
        torch.eye(2).to_sparse(),
        torch.ones(2, dtype=torch.complex128),
        np.array(["text"]),
        np.ones(2, dtype=ml_dtypes.float4_e2m1fn),
        np.ma.masked_equal([1, 2], 2),
    ],
    ids=["number", "list", "meta", "sparse", "complex128", "text", "unpacked", "masked"],
)
def test_what_cannot_be_saved_is_named(tmp_path, file, value):
    with pytest.raises(wp.Error, match="culprit"):
        wp.save({"fine": torch.ones(2), "culprit": value}, file)
    assert not list(tmp_path.iterdir())


def test_saving_replaces_a_file_only_with_force(file):
    wp.save({"a": torch.ones(2)}, file)
    loaded = wp.load(file)
    with pytest.raises(FileExistsError):
        wp.save({"a": torch.zeros(2)}, file)
    wp.save({"a": loaded["a"] * 2}, file, force=True)
    assert (loaded["a"].tolist(), wp.load(file)["a"].tolist()) == ([1, 1], [2, 2])


def test_a_folder_is_sharded_with_an_index(tensors, out):
    assert "model-00001-of-00004.safetensors" in wp.save(tensors, out, max_shard_size="20kB")["files"]
    assert_same(wp.load(out), tensors)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize(("layout", "slack"), [({"workers": 4}, 1.01), ({"tp": 2}, 1.1)])
def test_a_rank_reads_little_more_than_its_share(tmp_path, layout, slack):
    model = write_model(tmp_path / "model", llama_tensors(hidden=256, kv=128, width=4096))
    wp.load(model, **layout, rank=0)
    before = bytes_read()
    loaded = wp.load(model, **layout, rank=1)
    assert bytes_read() - before < slack * sum(tensor.nbytes for tensor in loaded.values())


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "rank": 1}, {"tp": 4, "pp": 2, "rank": 6}], ids=str)
def test_mapped_tensors_are_equal_and_private(tmp_path, model, tensors, out, layout):
    wp.split(model, out, workers=2)
    wp.convert(model, tmp_path / "shards", max_shard_size="20kB")
    for source in (model, tmp_path / "shards", out):
        mapped = wp.load(source, mmap=True, **layout)
        assert_same(mapped, wp.load(model, **layout))
        # Bundles are read, since their checksums must be checked.
        assert (str(source) in Path("/proc/self/maps").read_text()) == (source != out)
        for tensor in mapped.values():
            tensor.zero_()
        assert_same(wp.load(source), tensors)


def test_one_bundle_opens_as_its_workers_share(model, out):
    wp.split(model, out, tp=2)
    for path in (out / "rank1-node", out / "rank1-node/model", weights(out, "rank1")):
        assert_same(wp.load(path), share(out, "rank1"))
    assert_same(wp.load(out, tp=4, rank=3), wp.load(model, tp=4, rank=3))
    wp.verify(out / "rank1-node", against=model)
    listed = {tensor["name"]: tensor for tensor in wp.inspect(out / "rank1-node")["tensors"]}
    assert listed["lm_head.weight"]["global_shape"] == [50, 32]
    assert listed["lm_head.weight"]["piece"] == [{"axis": 0, "ranges": [(25, 50)]}]


@pytest.mark.parametrize(
    "arguments",
    [
        {"tp": 2},
        {"rank": 0},
        {"tp": 2, "rank": 2},
        {"tp": 2, "rank": -1},
        {"tp": 0, "rank": 0},
        {"framework": "jax"},
        {"tp": 2, "workers": 2, "rank": 0},
        {"tp": 4, "ep": 3, "rank": 0},
        {"memory": "lots", "rank": 0},
    ],
    ids=str,
)
def test_arguments_that_make_no_sense(model, arguments):
    with pytest.raises(wp.UsageError):
        wp.load(model, **arguments)


def test_into_fills_strided_and_tied_tensors(file):
    stored = {
        "left": torch.randn(900, 700),
        "right": torch.randn(900, 700),
        "turned": torch.randn(5, 7),
        "tied": torch.randn(3),
    }
    wp.save(stored, file)
    left, right = torch.zeros(900, 1400).chunk(2, dim=1)
    tied = torch.nn.Parameter(torch.zeros(3))
    targets = {
        "left": left,
        "right": right,
        "turned": np.zeros((7, 5), np.float32).T,
        "tied": tied,
        "alias": tied,
    }
    wp.load(file, into=targets)
    assert_same({name: torch.as_tensor(targets[name]) for name in stored}, stored)


def test_into_takes_a_module_and_tells_autograd(file):
    source, target = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    wp.save(source, file)
    stale = target(torch.ones(3, requires_grad=True)).sum()
    wp.load(file, into=target)
    assert_same(target.state_dict(), source.state_dict())
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({}, '"b" is not expected'),
        ({"b": torch.zeros(4), "c": torch.zeros(1)}, '"c" is missing'),
        ({"b": torch.zeros(2, 2)}, r"F32 \[4\] but should be F32 \[2, 2\]"),
        ({"b": torch.zeros(4, dtype=torch.int32)}, "should be I32"),
        ({"b": torch.zeros(1).expand(4)}, "share memory"),
        ({"b": np.broadcast_to(np.zeros(4, np.float32), 4)}, "read-only"),
    ],
)
def test_into_checks_everything_before_it_writes(file, others, message):
    wp.save({"a": torch.ones(4), "b": torch.ones(4)}, file)
    first = torch.zeros(4)
    with pytest.raises(wp.Error, match=message) as caught:
        wp.load(file, into={"a": first, **others})
    assert not isinstance(caught.value, wp.PartialWrite)
    assert not first.any()


def test_into_refuses_overlaps_and_tied_targets_with_two_values(file):
    wp.save({"a": torch.ones(4), "b": torch.zeros(4)}, file)
    memory = torch.zeros(6)
    with pytest.raises(wp.MismatchError, match="share memory"):
        wp.load(file, into={"a": memory[:4], "b": memory[2:]})
    with pytest.raises(wp.PartialWrite, match="different values"):
        wp.load(file, into={"a": memory[:4], "b": memory[:4]})


def test_damage_found_while_filling_is_a_partial_write(tmp_path, out):
    tensors = llama_tensors(vocab=5000)
    wp.split(write_model(tmp_path / "model", tensors), out, workers=2)
    flip_bit(weights(out, "worker1"), -1)
    with pytest.raises(wp.PartialWrite, match="damaged"):
        wp.load(out, into=tensors)


@pytest.mark.parametrize("left", [0, 4 * 4096 - 1])
@pytest.mark.parametrize(
    "view", [lambda x: x[1000:], lambda x: x.view(64, 64).t(), lambda x: x[1::2]._neg_view()]
)
def test_a_tensor_whose_storage_was_freed_is_refused(file, view, left):
    base = torch.ones(4096)
    tensors = {"a": view(base)}
    wp.save(tensors, file)
    base.untyped_storage().resize_(left)
    for call in (lambda: wp.save(tensors, file, force=True), lambda: wp.load(file, into=tensors)):
        with pytest.raises(wp.UnsupportedError, match=f"16384 bytes of its storage, which has {left}"):
            call()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(2, device="meta"), "meta device"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantised"),
        (lambda: torch.zeros(2, dtype=torch.uint8).view(torch.bits8), "[Bb]it"),
    ],
)
def test_a_tensor_with_no_plain_values_gets_one_line(file, make, cause):
    with pytest.raises(wp.UnsupportedError, match=cause) as caught:
        wp.save({"a": make()}, file)
    assert "\n" not in str(caught.value)
