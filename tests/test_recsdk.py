"""`checkpoint import` and `export`, against a NumPy writer and reader of RecSDK's format."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import recsdk_files as rec
from helpers import flip_bit, tree
from test_remote import folder_on

import weightplane as wp

USERS = {
    0: rec.table([-(2**63), -7, *range(40), 2**63 - 1]),
    10: rec.table([3, 4, 100], seed=1),
    20: rec.table([]),
    30: rec.table([4, 100, -9], seed=3),
}
ITEMS = rec.table(range(5), ["embedding"], width=3)
SAVES = [("base", 0), ("delta", 10), ("delta", 20), ("delta", 30)]


def users_at(step, *others):
    return rec.upsert(*others, *(rows for at, rows in USERS.items() if at <= step))


@pytest.fixture
def saved(tmp_path):
    root = tmp_path / "recsdk" / "run"
    for kind, step in SAVES:
        rec.write_save(root, kind, step, {"users": USERS[step]} | ({"items": ITEMS} if step == 0 else {}))
    rec.write_index(root, SAVES)
    return root


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def run_import(cli, saved, store):
    return lambda *options: cli.json("checkpoint", "import", saved, store, *options)


@pytest.fixture
def refused(cli, saved, store):
    def run(*options):
        message = cli.fails("checkpoint", "import", saved, store, *options)
        assert not store.exists()
        return message

    return run


@pytest.fixture
def export(store, out):
    return ("checkpoint", "export", store, "--to", "recsdk", "-o", out)


def stored(store, step, name="users"):
    tensors = wp.load(f"{store}@{step}", framework="numpy")
    rows = {key.removeprefix(f"{name}."): array for key, array in tensors.items() if key.startswith(name)}
    return {"key": rows.pop("keys")} | rows


def assert_rows(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, err_msg=name, strict=True)


def saves(report):
    return [(step["kind"], step["step"]) for step in report["steps"]]


@pytest.mark.parametrize("index", ["plain", "windows", "absent"])
def test_import_replays_every_step(saved, store, run_import, index):
    file = saved / "model_index.json"
    if index == "windows":
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    elif index == "absent":
        file.unlink()
    (saved / "model.ckpt-30.index").touch()
    (saved / "tmp-sparse-model.ckpt-30").mkdir()
    (saved / "sparse-model.ckpt-0/users/key-emb.npy").touch()
    report = run_import()
    assert saves(report) == SAVES
    assert report["left_out"] == ["model.ckpt-30.index", "tmp-sparse-model.ckpt-30", "users/key-emb.npy"]
    for step in USERS:
        assert_rows(stored(store, step), users_at(step))
        assert_rows(stored(store, step, "items"), rec.upsert(ITEMS))


def test_deltas_that_a_later_base_deleted_are_reported(cli, saved, store):
    rec.write_save(saved, "base", 40, {"users": USERS[30]})
    rec.write_index(saved, [*SAVES, ("base", 40)])
    shutil.rmtree(saved / "delta-sparse-model.ckpt-10")
    text = cli("checkpoint", "import", saved, store)
    assert "Imported 2 steps" in text
    assert text.count("delta-sparse-model.ckpt-10 has been deleted") == 3
    assert_rows(stored(store, 40), rec.upsert(USERS[30]))


@pytest.mark.parametrize("lost", ["sparse-model.ckpt-0", "delta-sparse-model.ckpt-20"])
def test_a_gap_in_the_last_chain_is_an_error(saved, refused, lost):
    shutil.rmtree(saved / lost)
    assert f"{lost} has been deleted" in refused()


def test_an_abandoned_run_is_not_mixed_in(saved, store, run_import):
    again = rec.table([5, 6], seed=9)
    rec.write_save(saved, "delta", 15, {"users": again})
    rec.write_save(saved, "base", 50, {"users": again})
    rec.write_index(saved, [*SAVES, ("delta", 15)])
    report = run_import()
    assert saves(report) == [*SAVES[:2], ("delta", 15)]
    assert sorted(line.split(":")[0][-2:] for line in report["skipped"]) == ["20", "30", "50"]
    assert_rows(stored(store, 15), rec.upsert(users_at(10), again))


def test_choosing_a_step_and_a_name(cli, saved, store, run_import, refused):
    rec.write_save(saved, "base", 7, {"users": USERS[10]}, name="best-model")
    assert "--name" in refused()
    assert "it has 0, 10, 20, 30" in refused("--name", "model.ckpt", "--step", 5)
    assert saves(run_import("--name", "best-model", "--ignore-index")) == [("base", 7)]
    before = tree(store)
    assert "already exists" in cli.fails("checkpoint", "import", saved, store, "--name", "model.ckpt")
    assert tree(store) == before
    shutil.rmtree(store)
    assert saves(run_import("--name", "model.ckpt", "--step", 0)) == SAVES[:1]


@pytest.mark.parametrize(
    ("file", "contents"),
    [
        ("key/slice_10.data", b""),
        ("key/slice.data", bytes(32)),
        ("key/slice.attribute", bytes(15)),
        ("key/slice.attribute", np.array([3, 4]).tobytes()),
        ("embedding/slice.data", bytes(44)),
        ("embedding/slice.attribute", np.array([3, -1, 4]).tobytes()),
        ("embedding/slice.attribute", np.array([2, 4, 4]).tobytes()),
        ("LazyAdam_velocity/slice.attribute", np.array([3, 2, 8]).tobytes()),
        ("LazyAdam_velocity/slice.data", None),
    ],
)
def test_a_damaged_last_save_is_named_before_any_commit(saved, refused, file, contents):
    path = saved / "delta-sparse-model.ckpt-30/users" / file
    path.unlink() if contents is None else path.write_bytes(contents)
    assert str(path) in refused()


@pytest.mark.parametrize("tables", [{"users": rec.table([1], width=5)}, {"others": USERS[10]}])
def test_a_delta_must_fit_its_base(saved, refused, tables):
    rec.write_save(saved, "delta", 30, tables)
    assert "does not fit the base" in refused()


def test_a_duplicate_key_says_how_far_the_import_got(cli, saved, store):
    rec.write_save(saved, "delta", 20, {"users": rec.table([8, 8])})
    message = cli.fails("checkpoint", "import", saved, store)
    assert "duplicate key 8" in message
    assert "steps before it: 0, 10" in message


def write_tier(path, data_path=None):
    """An SSD tier of two ranks for the steps of `SAVES`. Returns its rows at the last."""
    parts = []
    for kind, step in SAVES:
        for rank in range(2):
            keys = range(1000 + rank, 1060 if step == 0 else 1000 + step // 5, 2)
            files = {7: rec.table(keys[::2], seed=step), 2: rec.table(keys[1::2], seed=1), 3: rec.table([])}
            folder = f"ssd_sparse_model_rank_{rank}/users"
            rec.write_ssd(path / folder, kind, step, files, data_path and data_path / folder)
            parts += files.values()
    return rec.upsert(*parts)


def test_the_ssd_tier_is_found_beside_the_folder(cli, saved, store):
    on_ssd = write_tier(saved.parent)
    report = cli.json("checkpoint", "import", ".", store, cwd=saved)
    assert [step["ssd_rows"] for step in report["steps"]] == [60, 2, 4, 6]
    assert_rows(stored(store, 30), users_at(30, on_ssd))


def test_the_ssd_tier_may_be_spread_over_disks(tmp_path, store, run_import, refused):
    on_ssd = write_tier(tmp_path / "a", tmp_path / "b")
    assert "ssd_sparse_model_rank_0/users/7.meta.0" in refused("--ssd-path", tmp_path / "a")
    run_import("--ssd-path", tmp_path / "a", "--ssd-path", tmp_path / "b")
    assert_rows(stored(store, 30), users_at(30, on_ssd))


@pytest.mark.parametrize("file", ["users.meta.30", "delta-7.meta.30", "delta-7.data.30"])
def test_a_short_ssd_file_is_named(saved, store, run_import, refused, file):
    write_tier(saved.parent)
    path = saved.parent / "ssd_sparse_model_rank_1/users" / file
    path.write_bytes(path.read_bytes()[:-1])
    assert f"{path} is damaged" in refused()
    run_import("--no-ssd")
    assert_rows(stored(store, 30), users_at(30))


def test_a_wrong_ssd_offset_and_a_missing_rank(cli, saved, store, refused):
    write_tier(saved.parent)
    flip_bit(saved.parent / "ssd_sparse_model_rank_1/users/7.meta.0", 20)
    assert "7.data.0 is damaged" in cli.fails("checkpoint", "import", saved, store)
    shutil.rmtree(store, ignore_errors=True)
    shutil.rmtree(saved.parent / "ssd_sparse_model_rank_0")
    assert "lacks ssd_sparse_model_rank_0" in refused()


def test_export_writes_bases_deltas_indexes_and_side_data(cli, saved, out, run_import, export):
    history = saved / "sparse-model.ckpt-0/users/history_record"
    history.mkdir()
    (history / "slice.data").write_bytes(b"opaque!")
    (history / "slice.attribute").write_bytes(np.array([0, 4, 4]).tobytes())
    run_import()
    report = cli.json(*export, "--step", 30)
    assert (saves(report), report["left_out"]) == (SAVES, [])
    assert "negative" in report["warning"]
    for kind, step in SAVES:
        folder = rec.save_folder(out, kind, step) / "users"
        assert_rows(rec.read_slices(folder, rec.ADAM), rec.upsert(USERS[step]))
        assert_rows(rec.replay(out, step, "items", ["embedding"]), rec.upsert(ITEMS))
        assert tree(folder / "history_record") == tree(history)
    text = (out / "model_index.json").read_text()
    index = json.loads(text)
    assert text == json.dumps(index, indent=4)
    assert [entry["export_tag"] for entry in index] == ["DueTime", "Seconds", "Seconds", "Seconds"]
    assert index[0]["timestamp"].isdigit()
    assert json.loads((out / "delta_export_time_ms.json").read_text()) == {"delta_30": index[3]["cost_ms"]}
    assert not any(path.stat().st_mode & 0o027 for path in out.rglob("*"))


def test_export_replaces_only_earlier_output(cli, out, run_import, export):
    run_import()
    assert "Wrote 4 steps" in cli(*export)
    assert "--force" in cli.fails(*export)
    assert saves(cli.json(*export, "--force", "--since", 20)) == [("base", 20), ("delta", 30)]
    assert not (out / "sparse-model.ckpt-0").exists()
    assert_rows(rec.replay(out, 30, "users"), users_at(30))
    (out / "checkpoint").touch()
    assert "not earlier output" in cli.fails(*export, "--force")


def test_export_of_the_ssd_tier_comes_back(cli, tmp_path, saved, out, run_import, export):
    base = rec.table([*range(-50, -1), *range(31_000)])
    rec.write_save(saved, "base", 0, {"users": base})
    run_import()
    cli(*export, "--ssd", "--ranks", 3, "--ssd-from-key", -20)
    expected = rec.upsert(base, *list(USERS.values())[1:])
    assert_rows(rec.replay(out, 30, "users"), expected)
    assert rec.read_slices(out / "sparse-model.ckpt-0/users", [])["key"].tolist() == list(range(-50, -20))
    for rank in range(3):
        files = list(rec.read_ssd(out / f"ssd_sparse_model_rank_{rank}/users", "base", 0, rec.ADAM))
        assert len(files) == 2
        assert all((abs(rows["key"]) % 3 == rank).all() for rows in files)
    cli("checkpoint", "import", out, tmp_path / "again")
    assert_rows(stored(tmp_path / "again", 30), expected)


def test_export_renames_columns(cli, out, run_import, export):
    run_import()
    assert '"typo"' in cli.fails(*export, "--column", "typo=embedding")
    assert "cannot be the folder" in cli.fails(*export, "--column", "LazyAdam_momentum=key")
    cli(*export, "--column", "LazyAdam_momentum=ftrl_linear", "--column", "LazyAdam_velocity=ftrl_accum")
    found = rec.replay(out, 30, "users", ["ftrl_accum"])["ftrl_accum"]
    np.testing.assert_array_equal(found, users_at(30)["LazyAdam_velocity"])


def test_a_failed_export_leaves_nothing(cli, saved, store, out, run_import, export):
    rec.write_save(saved, "delta", 30, {"users": rec.table([-1])})
    run_import()
    assert "key -1" in cli.fails(*export)
    rows = max(store.glob("versions/step0-*/*.rows"), key=lambda path: path.stat().st_size)
    flip_bit(rows, 1000)
    assert str(rows) in cli.fails(*export, "--step", 20)
    assert not out.exists()


@pytest.mark.full
@pytest.mark.parametrize("server", ["S3", "HDFS"])
def test_both_directions_on_remote_storage(cli, saved, server):
    root = folder_on(server)
    cli("checkpoint", "import", saved, f"{root}/store")
    export = ("checkpoint", "export", f"{root}/store", "--to", "recsdk", "-o", f"{root}/out")
    cli(*export, "--step", 10)
    cli(*export, "--force", "--ssd", "--ranks", 2, "--ssd-from-key", 20)
    assert saves(cli.json("checkpoint", "import", f"{root}/out", f"{root}/again")) == SAVES
    assert_rows(stored(f"{root}/again", 30), users_at(30))


def peak_bytes(*command):
    """The child is started from a small process, as it inherits its parent's peak."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return 1024 * int(subprocess.check_output([sys.executable, "-c", script, *map(str, command)]))


@pytest.mark.parametrize("count", [1_200_000, pytest.param(50_000_000, marks=pytest.mark.full)])
def test_tables_of_many_batches_take_bounded_memory(cli, tmp_path, store, out, export, count):
    def rows(keys, value):
        return {"key": keys, "embedding": (keys % 1000 + value).astype("<f4")[:, None]}

    # The two halves interleave, so that batches must be merged.
    keys = np.arange(count).reshape(-1, 2).T.ravel()
    rec.write_save(tmp_path / "big", "base", 1, {"users": rows(keys, 0)})
    rec.write_save(tmp_path / "big", "delta", 2, {"users": rows(np.arange(0, count, 100), 0.5)})
    assert peak_bytes(cli.program, "checkpoint", "import", tmp_path / "big", store) < 512 << 20
    assert peak_bytes(cli.program, *export, "--since", 2) < 512 << 20
    expected = rows(np.arange(count), 0)
    expected["embedding"][::100] += 0.5
    assert_rows(rec.read_slices(out / "sparse-model.ckpt-2/users", ["embedding"]), expected)


def test_python_does_what_the_command_does(cli, saved, store, export, out, tmp_path):
    assert wp.import_recsdk(saved, store) == cli.json("checkpoint", "import", saved, tmp_path / "other")
    cli(*export, "--step", 20, "--ssd", "--ranks", 2, "--ssd-from-key", 4)
    report = wp.export_recsdk(store, again := tmp_path / "again", step=20, ssd_ranks=2, ssd_from_key=4)
    assert [each["step"] for each in report["steps"]] == [0, 10, 20]
    assert tree(again) == tree(out)
    with pytest.raises(wp.UsageError, match="needs ssd_ranks"):
        wp.export_recsdk(store, again, ssd_from_key=4)
