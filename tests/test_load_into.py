"""`wp.load_into`."""

import numpy as np
import pytest
import torch
from helpers import assert_same

import weightplane as wp


def network():
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def test_flattened_arrays_fill_a_module_and_a_state_of_two_levels(tmp_path):
    source, target = network(), network()
    weights = {name: tensor.numpy().flatten() for name, tensor in source.state_dict().items()}
    assert wp.load_into(target, weights) == (sorted(weights), [], [])
    assert_same(target.state_dict(), source.state_dict())

    target = network()
    wp.save(source, tmp_path / "source.pt")
    wp.load_into(
        {name: child.state_dict() for name, child in target.named_children()}, tmp_path / "source.pt"
    )
    assert_same(target.state_dict(), source.state_dict())


def test_a_module_whose_state_is_a_copy_gets_it_back():
    class Prompted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.zeros(2))

        def state_dict(self):
            return {"prompt": {"table": self.table.detach().clone()}}

        def load_state_dict(self, state):
            self.table.data.copy_(state["prompt"]["table"])

    wp.load_into(module := Prompted(), {"prompt.table": torch.ones(2)})
    assert module.table.tolist() == [1, 1]


def test_without_strict_it_says_what_it_did():
    target = {"a": np.zeros(1), "b": np.zeros(1)}
    assert wp.load_into(target, {"a": np.ones(1), "c": np.ones(1)}, strict=False) == (["a"], ["c"], ["b"])
    assert target == {"a": 1, "b": 0}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"extra": torch.ones(1)}, {}, '"extra" is not expected'),
        ({"1.bias": None}, {}, '"1.bias" is missing'),
        ({"0.weight": torch.ones(2, 3)}, {"strict": False}, r"\[2, 3\] but should be F32 \[3, 2\]"),
        ({"1.bias": torch.ones(3, 1)}, {}, r"\[3, 1\] but should be F32 \[3\]"),
        ({"1.weight": torch.ones(3).double()}, {}, "is F64"),
        ({"1.weight": torch.full((3,), 1e300, dtype=torch.float64)}, {"cast": True}, "does not fit F32"),
        ({"1.num_batches_tracked": torch.tensor(6.57)}, {"cast": True}, "does not fit I64"),
    ],
)
def test_on_an_error_nothing_has_changed(change, options, message):
    before = snapshot(target := network())
    weights = {name: tensor for name, tensor in (snapshot(network()) | change).items() if tensor is not None}
    with pytest.raises(wp.MismatchError, match=message):
        wp.load_into(target, weights, **options)
    assert_same(target.state_dict(), before)


def test_no_match_suggests_the_prefix():
    plain, wrapped = network(), torch.nn.ModuleDict({"module": network()})
    other = torch.nn.ModuleDict({"model": network()})
    for target, weights, hint in [
        (plain, wrapped, 'without the prefix "module."'),
        (other, plain, 'with the prefix "model."'),
        (other, wrapped, '"model." in place of the prefix "module."'),
    ]:
        with pytest.raises(wp.MismatchError, match=hint):
            wp.load_into(target, weights, strict=False)


def test_cast_rounds_floats_and_takes_exact_integers():
    target = {"w": torch.zeros(2).bfloat16(), "n": torch.tensor(0)}
    wp.load_into(target, {"w": np.array([1.001, -np.inf]), "n": np.array(7.0)}, cast=True)
    assert (target["w"].tolist(), target["n"].item()) == ([1, -np.inf], 7)


def test_tied_and_swapped_tensors():
    tied, other = torch.zeros(2), torch.zeros(1)
    target = {"a": other, "head": tied, "table": tied}
    with pytest.raises(wp.MismatchError, match="share memory in the target"):
        wp.load_into(target, {"a": torch.ones(1), "head": torch.ones(2), "table": torch.zeros(2)})
    assert (tied.any(), other.any()) == (False, False)
    assert wp.load_into(target, {"a": torch.ones(1), "table": torch.ones(2)}).loaded == list(target)

    first, second = torch.zeros(3), torch.ones(3)
    wp.load_into({"a": first, "b": second}, {"a": second, "b": first})
    assert (first.sum(), second.sum()) == (3, 0)


def test_a_damaged_file_changes_nothing(tmp_path):
    wp.Checkpoints(tmp_path).save(1, {"a": torch.ones(2**21), "b": torch.ones(2**21)})
    file = max(tmp_path.rglob("*.tensors"), key=lambda path: path.stat().st_size)
    data = bytearray(file.read_bytes())
    data[-100_000] ^= 1
    file.write_bytes(data)
    target = {"a": torch.zeros(2**21), "b": torch.zeros(2**21)}
    with pytest.raises(wp.CorruptError):
        wp.load_into(target, f"{tmp_path}@1")
    assert not any(tensor.any() for tensor in target.values())
