"""Writing torch.save files that torch and Python's zipfile accept."""

import random
import zipfile

import pytest
import torch
from fixtures.torch_tensors import DTYPES, assert_same, random_tensor, random_view

import weightplane as wp


def check_crcs(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("name", ["a.pt", "a.pth", "pytorch_model.bin"])
def test_torch_loads_every_dtype_and_view(tmp_path, name):
    rng = random.Random(name)
    tensors = {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 3), "名": torch.ones(70_000, 1)}
    for dtype in DTYPES:
        tensors[str(dtype)] = random_tensor(rng, dtype, [4, 3, 5])
        tensors[f"{dtype}.view"] = random_view(rng, tensors[str(dtype)])
    path = tmp_path / name
    wp.save(tensors, path)
    check_crcs(path)
    for mmap in (False, True):
        assert_same(torch.load(path, weights_only=True, mmap=mmap), tensors)
    assert_same(wp.load(path), tensors)


def test_the_same_tensors_give_the_same_bytes(tmp_path):
    tensors = {f"w{index}": torch.randn(index * 300_001) for index in range(7)}
    wp.save(tensors, tmp_path / "a.pt")
    wp.save(dict(reversed(tensors.items())), tmp_path / "b.pt")
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()
    check_crcs(tmp_path / "a.pt")
    assert_same(torch.load(tmp_path / "a.pt"), tensors)


def test_metadata_that_has_no_place_is_reported(tmp_path):
    written = wp.save({}, tmp_path / "a.pt", metadata={"format": "pt", "licence": "MIT"})
    assert written["left_out"] == ['metadata "licence"']
    assert torch.load(tmp_path / "a.pt") == {}


@pytest.mark.full
def test_more_tensors_than_a_plain_zip_can_list(tmp_path):
    values = torch.arange(70_000)
    tensors = {f"layers.{index}.w": value for index, value in enumerate(values)}
    wp.save(tensors, tmp_path / "a.pt")
    check_crcs(tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", mmap=True)
    assert torch.equal(torch.stack([loaded[name] for name in tensors]), values)


@pytest.mark.full
def test_zip64_both_ways(tmp_path):
    """One entry is over 4 GiB, and so the next starts past 4 GiB."""
    row = torch.arange(2**17 + 1)
    tensors = {"a": torch.randn(5), "huge": row.expand(2**12, -1), "past": torch.randn(7)}
    ours, theirs = tmp_path / "ours.pt", tmp_path / "theirs.pt"
    try:
        wp.save(tensors, ours)
        check_crcs(ours)
        assert_same(torch.load(ours, weights_only=True), tensors)
        mapped = torch.load(ours, weights_only=True, mmap=True)
        assert_same(mapped, tensors)
        torch.save(mapped, theirs)
        assert_same(wp.load(theirs), tensors)
        wp.verify(theirs, against=ours)
    finally:
        # pytest keeps the folders of its last few runs.
        ours.unlink(missing_ok=True)
        theirs.unlink(missing_ok=True)
