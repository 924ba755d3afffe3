"""Loads and placements in files, and the commands."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import traffic
import yaml
from safetensors.torch import save_file

import weightplane as wp
from weightplane.experts import plan, read_loads, read_placement

SIZES = ["--gpus", 4, "--slots", 20]


@pytest.fixture
def trace():
    return np.stack(traffic.generated("zipf", 3, 16, 12))


@pytest.fixture
def loads(tmp_path, trace):
    np.save(tmp_path / "loads.npy", trace)
    return tmp_path / "loads.npy"


@pytest.fixture
def statistics(tmp_path, trace):
    """TensorRT-LLM's folder, for layers 9 to 11 and iterations 95 on, which sort otherwise as text."""
    folder = tmp_path / "statistics"
    folder.mkdir()
    (folder / "meta_info.json").write_text(json.dumps({"num_experts": 16, "num_experts_per_token": 2}))
    for rank, part in enumerate([trace // 3, trace - trace // 3]):
        vectors = {
            f"{95 + step}_{9 + layer}": torch.tensor(part[step, layer]).int()
            for step, layer in np.ndindex(12, 3)
        }
        save_file(vectors, folder / f"rank{rank}.safetensors")
    return folder


WRITERS = {
    "npy": lambda file, trace: np.save(file, trace.astype("i4")),
    "big-endian Fortran npy": lambda file, trace: np.save(file, np.asfortranarray(trace.astype(">f8"))),
    "json": lambda file, trace: file.write(json.dumps(trace.tolist()).encode()),
    "json with a BOM": lambda file, trace: file.write(
        json.dumps({"loads": trace.tolist()}, indent=1).encode("utf-8-sig")
    ),
    "UTF-16 json": lambda file, trace: file.write(json.dumps(trace.tolist()).encode("utf-16")),
    "SGLang's json": lambda file, trace: file.write(
        json.dumps({"logical_count": (trace * 1.0).tolist()}).encode()
    ),
    "SGLang's dump": lambda file, trace: torch.save(
        {"rank": 0, "logical_count": torch.tensor(trace).int(), "average_utilization_rate_over_window": None},
        file,
    ),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_loads_are_told_by_their_content(tmp_path, trace, kind):
    with (tmp_path / "loads").open("wb") as file:
        WRITERS[kind](file, trace)
    assert np.array_equal(read_loads(tmp_path / "loads"), trace)


def test_tensorrt_llms_ranks_are_summed_and_its_layers_kept(cli, statistics, trace, tmp_path):
    assert np.array_equal(read_loads(statistics), trace)
    cli("experts", "plan", statistics, *SIZES, "-o", tmp_path / "out.yaml")
    assignments = dict(zip([9, 10, 11], plan(trace, gpus=4, slots=20).slots.tolist(), strict=True))
    expected = {"num_slots": 20, "layer_updates_per_iter": 0, "initial_global_assignments": assignments}
    assert yaml.safe_load((tmp_path / "out.yaml").read_text()) == expected

    refusal = cli.fails("experts", "plan", statistics, *SIZES, "-o", statistics / "meta_info.json", "--force")
    assert "meta_info.json" in refusal
    (statistics / "meta_info.json").write_text('{"num_experts": 8}')
    with pytest.raises(wp.CorruptError, match=r"has the shape \[16\], but meta_info.json says 8 experts"):
        read_loads(statistics)
    (statistics / "rank0.safetensors").unlink()
    with pytest.raises(wp.CorruptError, match=r"it has no rank0\.safetensors"):
        read_loads(statistics)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "nor valid JSON"),
        (b"[[1, NaN]]", "it has NaN in it"),
        (b"[[1, -1]]", "expert 1 in layer 0 is -1"),
        (b"[[1, 2], [3]]", r"entry \[1\] has 1 values, but the first has 2"),
        (b'[[1, "2"]]', r'entry \[0\]\[1\] is "2", not a number'),
        (b'{"counts": [1]}', "neither of the keys"),
        (b"[[[[1]]]]", r"shape \[1, 1, 1, 1\]"),
        (b"\x93NUMPY\x01\x00\x04\x00{'a'", "its header is damaged"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "not that of a plain array"),
        (b"\x93NUMPY\x01\x00\x51\x00{" + b"(" * 80, "not that of a plain array"),
    ],
)
def test_bad_loads_are_named(tmp_path, content, message):
    (tmp_path / "loads").write_bytes(content)
    with pytest.raises(wp.CorruptError, match=message):
        read_loads(tmp_path / "loads")


def test_other_arrays_and_dumps_are_refused(tmp_path, loads):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "many.npz", np.ones(2))
    torch.save({"records": [{"global_physical_count": torch.ones(2)}]}, tmp_path / "per_pass.pt")
    loads.write_bytes(loads.read_bytes()[:-1])
    messages = {
        "objects.npy": "O",
        "many.npz": "numpy.save",
        "per_pass.pt": "mode stat",
        loads.name: "needs 4608 bytes",
    }
    for name, message in messages.items():
        with pytest.raises(wp.CorruptError, match=f"{name} does not hold loads: .*{message}"):
            read_loads(tmp_path / name)


def test_a_damaged_npy_header_never_panics(loads):
    whole, refused = loads.read_bytes(), 0
    for at, byte in np.ndindex(90, 4):
        loads.write_bytes(whole[:at] + b"9\0(\xff"[byte : byte + 1] + whole[at + 1 :])
        try:
            read_loads(loads)
        except wp.Error:
            refused += 1
    assert refused > 300


@pytest.mark.parametrize("format", ["json", "tensorrt-llm", "sglang"])
def test_each_format_is_a_current_placement(cli, tmp_path, loads, format):
    first, second = tmp_path / "first", tmp_path / "second.json"
    cli("experts", "plan", loads, *SIZES, "--first-layer", 2, "--format", format, "-o", first)
    report = cli.json("experts", "plan", loads, *SIZES, "--first-layer", 2, "--current", first, "-o", second)
    assert (report["moves"], report["copied"], report["previous_imbalance"]) == ([], 0, report["imbalance"])
    placement = read_placement(second)
    assert (placement.layer_ids, placement.gpus) == ([2, 3, 4], 4)
    assert np.array_equal(placement.slots, plan(loads, gpus=4, slots=20).slots)
    placement.save(second, format=format, force=True)
    assert second.read_text() == first.read_text()


def test_sglangs_file_has_one_key_and_rows_for_dense_layers(cli, tmp_path, loads):
    placement = plan(loads, gpus=4, slots=20, first_layer=2)
    placement.save(tmp_path / "map.json", format="sglang")
    rows = [[*range(16), *range(4)]] * 2 + placement.slots.tolist()
    assert json.loads((tmp_path / "map.json").read_text()) == {"physical_to_logical_map": rows}
    with pytest.raises(wp.MismatchError, match="has 5 layers and the loads 3; if the loads leave out dense"):
        plan(loads, gpus=4, slots=20, current=tmp_path / "map.json")
    with pytest.raises(wp.UnsupportedError, match="dead GPUs"):
        plan(loads, gpus=5, slots=20, dead=[1]).save(tmp_path / "dead.json", format="sglang")


def test_a_large_yaml_file_as_tensorrt_llm_dumps_it(tmp_path):
    rows = np.random.default_rng(0).integers(0, 256, (58, 320))
    config = {
        "num_slots": 320,
        "ep_size": 64,
        "initial_global_assignments": dict(enumerate(rows.tolist(), 3)),
    }
    (tmp_path / "eplb.yaml").write_text(yaml.dump(config))
    placement = read_placement(tmp_path / "eplb.yaml")
    assert (placement.slots.tolist(), placement.layer_ids) == (rows.tolist(), list(range(3, 61)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("num_slots: 4", "none of the keys"),
        (
            "num_slots: 3\ninitial_global_assignments: {0: [0, 1]}",
            "has 2 slots in a layer, where 3 are expected",
        ),
        ('{"slots": [[0, 1], [0]]}', "row 1 of the placement has 1 slots"),
        ('{"slots": []}', "it is empty"),
        ('{"weightplane_placement": 2, "slots": [[0]]}', "version 2"),
        ('{"slots": [[0], [0]], "layer_ids": [4, 4]}', "ascending"),
        ("[[0, 1.5]]", "1.5"),
        ("just words", "does not hold a placement"),
    ],
)
def test_bad_placements_are_named(tmp_path, text, message):
    (tmp_path / "placement").write_text(text)
    with pytest.raises(wp.Error, match=message):
        read_placement(tmp_path / "placement")


def test_the_command_reports_and_keeps_its_inputs(cli, tmp_path, loads, trace):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    plan(trace[0, :, ::-1], gpus=4, slots=20).save(old)
    command = ["experts", "plan", loads, *SIZES, "--nodes", 2, "--groups", 4, "--current", old]
    text = cli(*command, "-o", new)
    assert re.search(
        r"\d+ experts to copy, [\d.]+% of the slots: \d+ within a node, \d+ between nodes, 0 from host", text
    )
    assert f"without --groups the imbalance would be {plan(trace, gpus=4, slots=20).imbalance:.3f}" in text
    assert "--force" in cli.fails(*command, "-o", new)
    assert cli(*command, "-o", new, "--force") == text
    before = old.read_text()
    assert "old.json" in cli.fails(*command, "-o", old, "--force")
    assert "is too small" in cli.fails(*command, "-o", tmp_path / "none.json", "--budget", 0)
    assert "tolerance must be" in cli.fails(
        *command, "-o", tmp_path / "none.json", "--tolerance", -1, status=2
    )
    assert (old.read_text(), (tmp_path / "none.json").exists()) == (before, False)


def test_a_replay_is_one_page_that_loads_nothing(cli, tmp_path, loads, trace):
    named = shutil.copy(loads, tmp_path / "<img src=x>&.npy")
    page = tmp_path / "report.html"
    report = cli.json(
        "experts", "replay", named, *SIZES, "--decay", 0.5, "--expert-size", "1MB", "--report", page
    )
    in_order = [[(4 * gpu + slot) % 16 for gpu in range(4) for slot in range(5)]] * 3
    static = [traffic.imbalance(in_order, step, 4) for step in trace]
    assert [step["static_imbalance"] for step in report["steps"]] == pytest.approx(static)
    assert report["steps"][-1]["imbalance"] < 1.15 < static[-1]
    assert report["bytes"] == 10**6 * sum(step["copies"] for step in report["steps"]) > 0

    html = page.read_text()
    assert html.count("<svg") == 2 + 2 * 3
    assert "&lt;img src=x&gt;&amp;.npy" in html
    assert not re.search(r"<img|https?:|url\(|NaN|inf\b", html)

    # SGLang's recorder leaves the rows that it has not reached at zero.
    padded = np.concatenate([trace, 0 * trace])
    assert wp.experts.replay(padded, gpus=4, slots=20, decay=0.5)["steps"] == report["steps"]
    with pytest.raises(wp.CorruptError, match="two or more steps"):
        wp.experts.replay(trace[0], gpus=4, slots=20, report=tmp_path / "short.html")
    assert not (tmp_path / "short.html").exists()
