"""Patches of tensors in memory."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_same, llama_tensors, write_model
from stepping import cloned, stepped
from test_quantised import Gptq, quantise

import weightplane as wp

FIXTURE = Path(__file__).parent / "fixtures/patch-v1"
DTYPES = [
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e8m0fnu),
    *(torch.float4_e2m1fn_x2, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint64),
]


def noise(size, seed):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def refused(tensors, patch, error, match, **options):
    before = cloned(tensors)
    with pytest.raises(error, match=match):
        wp.patch.apply(tensors, patch, **options)
    assert_same(tensors, before)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_bit_pattern_survives(dtype):
    old = {name: noise(40_008, 0).view(dtype) for name in ("few", "most", "all", "none")}
    new = stepped(old, 1) | {"all": noise(40_008, 2).view(dtype), "none": old["none"]}
    new["most"] = stepped(old, 3, share=0.8)["most"]
    replica = cloned(old)
    addresses = [tensor.data_ptr() for tensor in replica.values()]
    wp.patch.apply(replica, wp.patch.make(old, new))
    assert_same(replica, new)
    assert [tensor.data_ptr() for tensor in replica.values()] == addresses


def test_signed_zeros_nan_payloads_scalars_and_numpy():
    old = {
        "a": np.array([0, 0x7FC00000, 0x7F800000, 5] * 9, np.uint32).view(np.float32),
        "flag": np.array(True),
    }
    new = {"a": np.array([1 << 31, 0x7FC00001, 0xFFC00000, 5] * 9, np.uint32).view(np.float32)}
    new |= {"flag": np.array(False), "b": np.arange(5).astype(ml_dtypes.bfloat16), "empty": np.zeros((0, 3))}
    wp.patch.apply(old, memoryview(wp.patch.make(old, new)))
    assert {name: (a.dtype, a.shape, a.tobytes()) for name, a in old.items()} == {
        name: (a.dtype, a.shape, a.tobytes()) for name, a in new.items()
    }


def test_tensors_come_go_and_change_their_form():
    old = {"kept": torch.randn(9), "gone": torch.ones(2), "shape": torch.ones(2, 3), "dtype": torch.ones(4)}
    new = {
        "kept": old["kept"],
        "new": torch.randn(3),
        "shape": torch.ones(3, 2),
        "dtype": torch.ones(4).half(),
    }
    for after in [new, *({**old, name: new[name]} for name in ("new", "shape")), {"kept": old["kept"]}]:
        replica, patch = cloned(old), wp.patch.make(old, after)
        wp.patch.apply(replica, patch)
        assert_same(replica, after)
        refused(replica, patch, wp.MismatchError, "applied already")

    module = torch.nn.Linear(2, 2)
    patch = wp.patch.make(module, {"weight": torch.zeros(2, 2)})
    with pytest.raises(wp.MismatchError, match="adds, removes or reshapes bias"):
        wp.patch.apply(module, patch)
    assert module.weight.all()


def test_the_wrong_base_changes_nothing():
    steps = [{"first": torch.randn(300_000).bfloat16(), "last": torch.randn(50)}]
    steps += [stepped(steps[0], 1)]
    steps += [stepped(steps[1], 2)]
    first, second = wp.patch.make(*steps[:2]), wp.patch.make(*steps[1:])
    refused(cloned(steps[0]), second, wp.MismatchError, "skipped")
    refused(cloned(steps[1]), first, wp.MismatchError, "applied already")
    refused(cloned(steps[0]) | {"last": torch.ones(50)}, first, wp.MismatchError, 'tensor "last"')
    refused(cloned(steps[0]) | {"last": torch.ones(51)}, first, wp.MismatchError, r"should be F32 \[50\]")
    refused(cloned(steps[0]) | {"more": torch.ones(1)}, first, wp.MismatchError, '"more" is not expected')
    refused({"last": steps[0]["last"]}, first, wp.MismatchError, '"first" is missing')


def test_any_damage_changes_nothing():
    old = {"a": torch.randn(500).bfloat16(), "b": torch.randn(20), "c": torch.arange(64)}
    patch = wp.patch.make(old, stepped(old, 1, 0.1) | {"c": old["c"] + 1, "d": torch.ones(2)})
    for place in range(len(patch)):
        flipped = patch[:place] + bytes([patch[place] ^ 1 << place % 8]) + patch[place + 1 :]
        for damaged in (flipped, patch[:place]):
            refused(old, damaged, (wp.CorruptError, wp.UnsupportedError), "damaged|not a Weightplane|version")
    refused(old, patch + b"\0", wp.CorruptError, "damaged")


def test_a_dense_patch_is_decoded_twice_rather_than_kept_and_threads_do_not_matter():
    old = {"w": noise(5_000_000, 0), "v": torch.randn(100_000).bfloat16()}
    new = stepped(old, 1) | {"w": noise(5_000_000, 1)}
    patch = wp.patch.make(old, new, threads=1)
    assert patch == wp.patch.make(old, new, threads=5)
    wp.patch.apply(old, patch, threads=3)
    assert_same(old, new)


def test_sizes():
    generator = torch.Generator().manual_seed(0)
    master = 0.05 * torch.randn(1_000_000, generator=generator)
    old = {"w": master.bfloat16()}
    new = {"w": (master + 1e-6 * torch.randn(len(master), generator=generator)).bfloat16()}
    changed = int((old["w"] != new["w"]).sum())
    # Positions alone take 8.2 bits each if the exponents are not used.
    assert 8 * len(wp.patch.make(old, new)) < 7.5 * changed
    assert len(wp.patch.make(old, old)) < 0.0001 * 2_000_000
    assert len(wp.patch.make(old, {"w": noise(2_000_000, 0).view(torch.bfloat16)})) < 1.001 * 2_000_000


def test_very_many_small_tensors_are_checked_without_being_listed():
    old = {f"layers.{number}.weight": torch.full((512,), float(number)) for number in range(1000)}
    assert len(wp.patch.make(old, old)) < 0.0001 * 2_048_000
    new = cloned(old) | {"layers.7.weight": torch.ones(512)}
    patch = wp.patch.make(old, new)
    refused(cloned(old) | {"layers.8.weight": torch.ones(512)}, patch, wp.MismatchError, "does not list")
    refused(old, patch, wp.LayoutError, "name their layout", workers=2, rank=0)
    wp.patch.apply(old, patch)
    assert_same(old, new)


def test_views_and_tied_weights():
    old = {"a": torch.randn(400, 300), "b": torch.randn(400, 300), "t": torch.randn(7, 5)}
    new, fused = stepped(old, 1), torch.cat([old["a"], old["b"]], dim=1)
    replica = dict(zip("ab", fused.chunk(2, dim=1), strict=True)) | {"t": old["t"].T.contiguous().T}
    patch = wp.patch.make(replica, new)
    assert patch == wp.patch.make(old, new)
    wp.patch.apply(replica, patch)
    assert_same(replica, new)

    for names in ("a", "ab"):
        tied = dict.fromkeys("ab", old["a"].clone())
        wp.patch.apply(tied, wp.patch.make(dict.fromkeys(names, old["a"]), dict.fromkeys(names, new["a"])))
        assert_same(tied, dict.fromkeys("ab", new["a"]))
    untying = wp.patch.make(tied, {"a": old["a"], "b": new["a"]})
    refused(tied, untying, wp.MismatchError, "share memory")


def test_a_tied_name_is_never_left_with_the_wrong_values():
    tied = dict.fromkeys("ab", torch.ones(4))
    refused(
        tied, wp.patch.make({"a": tied["a"]}, {"a": torch.ones(5)}), wp.MismatchError, '"b" is not expected'
    )
    refused(tied, wp.patch.make({"a": tied["a"]}, {}), wp.MismatchError, '"b" is not expected')

    # With so many that do not change, the patch does not list "b".
    tied |= {f"small{number}": torch.ones(1) for number in range(300)}
    refused(tied, wp.patch.make(tied, tied | {"a": torch.zeros(4)}), wp.MismatchError, "share memory")


def test_a_share_of_a_group_index_is_counted_from_zero(tmp_path):
    new, scheme = llama_tensors(layers=1, hidden=128, kv=64, width=256), Gptq()
    quantise(new, scheme)
    model = write_model(tmp_path / "new", new, quantization_config=scheme.config)
    expected = wp.load(model, tp=2, rank=1)
    for is_added in (False, True):
        old, share = (
            {name: tensor.clone() for name, tensor in tensors.items() if not (is_added and "g_idx" in name)}
            for tensors in (new, expected)
        )
        wp.patch.apply(share, wp.patch.make(old, new, tp=2, config=model / "config.json"), tp=2, rank=1)
        assert_same(share, expected)


@pytest.fixture
def pair(tmp_path):
    old = llama_tensors(hidden=64, width=96, kv=32, vocab=52)
    return write_model(tmp_path / "old", old), write_model(tmp_path / "new", stepped(old, 1, 0.1))


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [({"tp": 4}, 4), ({"tp": 2, "pp": 2}, 4), ({"pp": 4}, 4), ({"workers": 3}, 3), ({}, 1)],
)
def test_each_rank_patches_its_share(pair, layout, ranks):
    old, new = pair
    patch = wp.patch.make(wp.load(old), wp.load(new), tp=4, layouts=[{"pp": 2}], config=new / "config.json")
    for rank in range(ranks):
        who = layout | {"rank": rank} if layout else {}
        share = wp.load(old, **who)
        wp.patch.apply(share, patch, **who)
        assert_same(share, wp.load(new, **who))


def test_fused_weights_and_experts(tmp_path):
    from transformers import AutoModelForCausalLM, MixtralConfig, Phi3Config

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "vocab_size": 64, "pad_token_id": 0, "eos_token_id": 1}
    for config, layout in [(Phi3Config(**sizes), {"tp": 2}), (MixtralConfig(**sizes), {"ep": 2})]:
        old, new = tmp_path / config.model_type, tmp_path / "new.safetensors"
        AutoModelForCausalLM.from_config(config).save_pretrained(old)
        wp.save(stepped(wp.load(old), 1), new, force=True)
        layout |= {"config": old / "config.json"}
        patch = wp.patch.make(wp.load(old), wp.load(new), **layout)
        for rank in range(2):
            share = wp.load(old, rank=rank, **layout)
            wp.patch.apply(share, patch, rank=rank, **layout)
            assert_same(share, wp.load(new, rank=rank, **layout))


def test_a_share_that_cuts_a_tile_or_is_another_ranks_is_refused(pair, out):
    wp.patch.make_file(*pair, out, tp=2)
    refused(wp.load(pair[0], tp=4, rank=1), out, wp.LayoutError, "would cut a tile", tp=4, rank=1)
    refused(wp.load(pair[0], tp=2, rank=1), out, wp.MismatchError, "other weights", tp=2, rank=0)
    refused(wp.load(pair[0], tp=2, rank=1), out, wp.UsageError, "rank", tp=2)
    refused(wp.load(pair[0], tp=2, rank=1), out, wp.UsageError, "rank 2", tp=2, rank=2)


def test_a_rank_reads_no_tile_of_another(pair, out):
    wp.patch.make_file(*pair, out, tp=2)
    # The last rank's tiles come last.
    out.write_bytes(out.read_bytes()[:-2000] + bytes(2000))
    share = wp.load(pair[0], tp=2, rank=0)
    wp.patch.apply(share, out, tp=2, rank=0)
    assert_same(share, wp.load(pair[1], tp=2, rank=0))
    refused(wp.load(pair[0], tp=2, rank=1), out, wp.CorruptError, "damaged", tp=2, rank=1)


def test_the_fixture_is_read_and_written_as_ever():
    old, new = (wp.load(FIXTURE / f"{name}.safetensors") for name in ("old", "new"))
    patch = (FIXTURE / "step.patch").read_bytes()
    # Its header is deflated, which a release of that library may do in another way.
    header_end = 28 + int.from_bytes(patch[12:20], "little")
    assert wp.patch.make(old, new).endswith(patch[header_end:])
    wp.patch.apply(old, patch)
    assert_same(old, new)


def test_wrong_arguments():
    tensors = {"w": torch.ones(3)}
    patch = wp.patch.make(tensors, tensors)
    for call in [
        lambda: wp.patch.apply(tensors, 3),
        lambda: wp.patch.apply(tensors, patch, pt=2),
        lambda: wp.patch.apply(tensors, patch, rank=0),
        lambda: wp.patch.make(tensors, [1]),
        lambda: wp.patch.make(tensors, tensors, threads=0),
        lambda: wp.patch.make(tensors, tensors, layouts=["tp"]),
    ]:
        with pytest.raises(wp.UsageError):
            call()
