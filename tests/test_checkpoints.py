"""wp.Checkpoints in one process: states, retention, rollback, the background and the command."""

import collections
import logging
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_same, flip_bit, share, tree

import weightplane as wp
from weightplane.dcp import StorageReader, StorageWriter


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def store(path):
    return wp.Checkpoints(path)


def filled(value, count=1000):
    return {"w": torch.full((count,), float(value))}


def network(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2))
    adam = torch.optim.Adam(model.parameters(), lr=0.1 / 3)
    return {"model": model, "adam": adam, "schedule": torch.optim.lr_scheduler.MultiStepLR(adam, [2, 4])}


def train(parts, steps):
    for step in steps:
        parts["adam"].zero_grad()
        parts["model"](
            torch.randn(5, 4, generator=torch.Generator().manual_seed(step))
        ).square().sum().backward()
        parts["adam"].step()
        parts["schedule"].step()


def test_plain_values_come_back_as_they_went_in(store):
    state = {
        "numbers": [1, -(2**70), 0.1 + 0.2, 1e-320, math.inf, -0.0, True, None, 2 + 3j],
        "keys": {1: "a", "$": (b"\xff", {2}), "雪\n": frozenset({(1, 2)})},
        "odd keys": {(1, 2): 3, None: {}},
        "empty": {},
        "kinds": [
            torch.bfloat16,
            torch.Size([2]),
            torch.device("cpu"),
            collections.Counter([3, 3]),
            np.float32(0.1),
        ],
    }
    store.save(0, state | {"nan": math.nan})
    loaded = store.load()
    assert math.isnan(loaded.pop("nan"))
    assert repr(loaded) == repr(state)


def test_tensors_keep_their_containers_and_frameworks(store):
    tensors = [torch.randn(3, 4).T, torch.tensor(7), torch.zeros(0, 2).bfloat16()]
    store.save(1, {"list": tensors, "numpy": np.random.get_state(), 5: {"a.b": (tensors[0], "text")}})
    loaded = store.load()
    assert_same(dict(enumerate(loaded["list"])), dict(enumerate(tensors)))
    assert torch.equal(loaded[5]["a.b"][0], tensors[0])
    np.testing.assert_equal(loaded["numpy"], np.random.get_state())
    np.random.set_state(loaded["numpy"])
    assert isinstance(store.load(framework="numpy")["list"][0], np.ndarray)


@pytest.mark.parametrize(
    "state", [{"a": Path("x")}, {"a": {"b": torch.ones(1)}, "a.b": 1}, [torch.ones(1)]], ids=str
)
def test_what_cannot_be_saved_leaves_no_store(store, path, state):
    with pytest.raises(wp.UsageError):
        store.save(1, state)
    assert not path.exists()


def test_resumed_training_matches_an_unbroken_run(store, path):
    unbroken, first, second = network(0), network(0), network(1)
    train(unbroken, range(6))
    assert store.resume(into=first) is None
    train(first, range(3))
    store.save(3, first | {"epoch": 1, "rng": wp.PerRank(torch.get_rng_state())})
    target = second | {"epoch": 0, "rng": wp.PerRank()}
    assert wp.Checkpoints(path).resume(into=target) == 3
    assert target["epoch"] == 1
    assert torch.equal(target["rng"].value, torch.get_rng_state())
    train(second, range(3, 6))
    assert_same(second["model"].state_dict(), unbroken["model"].state_dict())
    assert store.load()["adam"]["param_groups"] == first["adam"].state_dict()["param_groups"]
    assert list(store.load()["adam"]["state"]) == list(range(6))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda target: target.pop("schedule"), "schedule.* is not expected"),
        (lambda target: target.update(extra=torch.ones(1)), '"extra" is missing'),
        (lambda target: target["model"].double(), "should be F64"),
        (
            lambda target: target.update(adam=torch.optim.Adam(target["model"][0].parameters())),
            r"groups of \[2\]",
        ),
    ],
)
def test_a_target_that_does_not_match_is_left_alone(store, change, message):
    saved, target = network(0), network(1)
    train(saved, range(1))
    store.save(1, saved)
    change(target)
    before = {name: tensor.clone() for name, tensor in target["model"].state_dict().items()}
    with pytest.raises(wp.MismatchError, match=message):
        store.load(into=target)
    assert_same(target["model"].state_dict(), before)


class Wrapper:
    """An object with a state of its own, as DCP's users write them."""

    def __init__(self, **parts):
        self.parts = parts

    def state_dict(self):
        return dict(self.parts)

    def load_state_dict(self, parts):
        self.parts = parts


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        (
            lambda net: Wrapper(w=torch.ones(2)),
            lambda net: Wrapper(w=torch.ones(2).bfloat16()),
            "should be BF16",
        ),
        (lambda net: Wrapper(step_size=1), lambda net: Wrapper(t_max=1), "t_max.* is missing"),
        (
            lambda net: torch.optim.SGD(net.parameters()),
            lambda net: torch.optim.Adam(net.parameters()),
            "another kind",
        ),
        (
            lambda net: torch.optim.Adam(net.named_parameters()),
            lambda net: torch.optim.Adam([*net.named_parameters()][::-1]),
            "another order",
        ),
    ],
)
def test_another_kind_of_object_is_refused(store, saved, target, message):
    net = torch.nn.Linear(2, 2)
    store.save(1, {"it": saved(net)})
    with pytest.raises(wp.MismatchError, match=message):
        store.load(into={"it": target(net)})


def test_objects_inside_others_and_values_that_grow_are_restored(store):
    grown = {"metrics": {"loss": 1.0}, "best": {"w": torch.ones(1)}, "log": [{"a": 1}, {"a": 2}]}
    store.save(1, grown | {"own": wp.PerRank({"loader": Wrapper(seen=torch.arange(3)), "n": 4})})
    loader = Wrapper(seen=torch.arange(0))
    target = {"metrics": {"old": 0}, "best": None, "log": [], "own": wp.PerRank({"loader": loader})}
    store.load(into=target)
    assert target.pop("own").value == {"loader": loader, "n": 4}
    assert loader.parts["seen"].tolist() == [0, 1, 2]
    assert target == grown


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_optimizer_crosses_between_dcp_and_the_store(store):
    unbroken, resumed = network(0), network(1)
    train(unbroken, range(2))
    del resumed["schedule"]
    dcp.save({name: unbroken[name] for name in resumed}, storage_writer=StorageWriter(store, step=1))
    store.resume(into=resumed)
    for own, saved in zip(resumed["model"].parameters(), unbroken["model"].parameters(), strict=True):
        assert_same(resumed["adam"].state[own], unbroken["adam"].state[saved])
    store.save(2, resumed)
    unbroken["adam"].param_groups[0]["lr"] = 9
    dcp.load({"adam": unbroken["adam"]}, storage_reader=StorageReader(store))
    assert unbroken["adam"].param_groups[0]["lr"] == resumed["adam"].param_groups[0]["lr"]


def test_a_worker_process_finishes_its_background_save(store, path):
    script = """if True:
        import multiprocessing, sys, numpy, weightplane as wp
        save = lambda: wp.Checkpoints(sys.argv[1]).save_async(1, {"w": numpy.ones(1 << 22)})
        multiprocessing.get_context("fork").Process(target=save).start()"""
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert store.steps() == [1]


def test_a_warm_start_takes_chosen_names(store):
    saved = network(0)
    store.save(1, saved)
    new = torch.nn.ModuleDict({"body": torch.nn.Linear(4, 8), "head": torch.nn.Linear(8, 3)})
    head = new["head"].weight.clone()
    store.load(into={"net": new}, only="model.0", rename={"model.0": "net.body"})
    assert torch.equal(new["body"].weight, saved["model"][0].weight)
    assert torch.equal(new["head"].weight, head)
    part = store.load(into={"model": {"2": torch.nn.Linear(8, 2)}}, only="model.2")["model"]["2"]
    assert torch.equal(part.weight, saved["model"][2].weight)
    assert list(store.load(only="model.*.bias", rename={"model": "net"})["net"]) == [
        "0.bias",
        "1.bias",
        "2.bias",
    ]
    with pytest.raises(wp.MismatchError, match="matches no"):
        store.load(only="encoder")


def test_what_has_not_changed_is_not_written_again(path):
    store, frozen = wp.Checkpoints(path, keep=2), torch.randn(1 << 20)
    reports = [store.save(step, {"base": frozen, "tied": frozen, "lora": filled(step)}) for step in range(5)]
    assert [report["kind"] for report in reports] == ["base"] + ["delta"] * 4
    assert reports[0]["bytes"] < 1.01 * frozen.nbytes
    assert reports[4]["bytes"] < 5000
    assert store.steps() == [3, 4]
    assert torch.equal(store.load(3)["tied"], frozen)
    assert store.compact()["kind"] == "base"
    assert_same(store.load()["lora"], filled(4))


def test_retention_survives_restarts_and_frees_space(path):
    for step in range(1, 12):
        wp.Checkpoints(path, keep=2, keep_every=4).save(
            step, filled(step, 100_000) | {"constant": torch.ones(1)}
        )
    assert wp.Checkpoints(path).steps() == [4, 8, 10, 11]
    assert sum(file.stat().st_size for file in path.rglob("*") if file.is_file()) < 4.1 * 400_000
    assert wp.Checkpoints(path).prune(keep=1)["removed"] == [4, 8, 10]
    assert wp.verify(path)["steps"] == [11]


def test_a_rollback_supersedes_the_later_steps(store):
    for step in (10, 20, 30):
        store.save(step, filled(step))
    before = tree(Path(store.path))
    with pytest.raises(wp.ExistsError, match="step 20 already exists"):
        store.save(20, filled(0))
    assert store.resume(10, into=filled(0)) == 10
    assert tree(Path(store.path)) == before
    store.save(20, filled(21))
    assert [(each["step"], each["parent"]) for each in store.list()] == [(10, None), (20, 10)]
    assert_same(store.load(), filled(21))
    with pytest.raises(wp.NotFoundError, match="no step 30; it has 10, 20"):
        store.load(30)


def test_stores_are_private_and_removal_follows_no_link(tmp_path, store, path):
    for step in (1, 2, 3):
        store.save(step, filled(step))
    modes = {(each.is_dir(), each.stat().st_mode & 0o777) for each in [path, *path.rglob("*")]}
    assert modes == {(True, 0o750), (False, 0o640)}
    (tmp_path / "precious").mkdir()
    (tmp_path / "precious/file").write_text("x")
    first, second = (path / "versions" / each["folder"] for each in store.list()[:2])
    (first / "link").symlink_to(tmp_path / "precious")
    shutil.rmtree(second)
    second.symlink_to(tmp_path / "precious")
    store.prune(keep=1)
    assert len(list((path / "versions").iterdir())) == 1
    assert (tmp_path / "precious/file").read_text() == "x"


def test_damage_is_named_and_never_falls_back(cli, store, path):
    for step in (1, 2):
        store.save(step, {"first": filled(step, 100_000), "second": filled(-step, 100_000)})
    (file,) = (path / "versions" / store.list()[1]["folder"]).glob("*.tensors")
    flip_bit(file, 700_000)
    with pytest.raises(wp.CorruptError, match=f"{file.name}.*second.w"):
        store.load()
    message = cli.fails("verify", path)
    assert all(word in message for word in ["whole steps are 1", "step 2", file.name, "second.w"]), message
    store.resume(1)
    store.save(2, filled(5))
    cli("verify", path)


def test_a_background_save_is_a_snapshot(store, caplog):
    state = filled(1, 1 << 20) | {"table": wp.Table(torch.tensor([5, 3]), {"v": torch.ones(2)})}
    pending = store.save_async(1, state)
    state["w"].zero_()
    state["table"].keys.zero_()
    with caplog.at_level(logging.INFO, "weightplane"):
        assert pending.wait()["step"] == 1
    assert "write" in caplog.text
    assert store.load()["w"].all()
    assert store.load()["table"].keys.tolist() == [3, 5]


def test_a_background_failure_surfaces_at_wait_the_next_save_or_exit(store, path):
    store.save(5, filled(1))
    with pytest.raises(wp.ExistsError, match="background save of step 5"):
        store.save_async(5, filled(2)).wait()
    store.save_async(4, filled(2))
    with pytest.raises(wp.ExistsError, match="background save of step 4"):
        store.save(6, filled(2))
    script = (
        "import sys, weightplane as wp; wp.Checkpoints(sys.argv[1]).save_async(int(sys.argv[2]), {'a': 1})"
    )
    failed = subprocess.run([sys.executable, "-c", script, path, "3"], capture_output=True, text=True)
    assert failed.returncode == 1
    assert "background save of step 3" in failed.stderr
    subprocess.run([sys.executable, "-c", script, path, "7"], check=True)
    assert store.steps() == [5, 7]


def test_memory_stays_flat_over_100_background_saves(path):
    store, state, resident = wp.Checkpoints(path, keep=1), filled(0, 1 << 20), []
    for step in range(100):
        state["w"] += 1
        store.save_async(step, state).wait()
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE"))
    assert resident[-1] - resident[9] < 3 * state["w"].nbytes


def test_a_step_is_a_model_for_every_command(cli, tmp_path, store, path, model, tensors, out):
    table = wp.Table(torch.tensor([9, -4]), {"v": torch.tensor([[1.0], [2.0]])})
    store.save(7, {"model": tensors, "optimizer": filled(1), "users": table, "epoch": 2}, files=model)
    assert store.files()["config.json"] == (model / "config.json").read_bytes()
    assert cli.json("inspect", f"{path}@7")["values"] == {"epoch": 2}
    cli("split", f"{path}@latest", "--tp", 2, "-o", out)
    assert_same(share(out, "rank1"), wp.load(model, tp=2, rank=1))
    cli("convert", f"{path}@7", "-o", tmp_path / "exported")
    cli("verify", tmp_path / "exported", "--against", model)
    assert_same(
        wp.load(f"{path}@7", key="users"), {"keys": table.keys.flip(0), "v": table.columns["v"].flip(0)}
    )
    assert "@latest" in cli.fails("inspect", path, status=2)
    assert "input" in cli.fails("convert", f"{path}@7", "-o", path, "--force")


def test_the_command_saves_lists_compacts_and_prunes(cli, path, model):
    assert "does not exist" in cli.fails("checkpoint", "list", path)
    assert "name a store" in cli.fails("checkpoint", "save", model, model, "--step", 0, status=2)
    with pytest.raises(wp.UsageError, match="holds a model's weights"):
        wp.Checkpoints(model).save(0, {"epoch": 1})
    assert "at least 1" in cli.fails("checkpoint", "prune", path, "--keep", 0, status=2)
    assert "as a base" in cli("checkpoint", "save", path, model, "--step", 0)
    assert cli.json("checkpoint", "save", path, model, "--step", 5)["bytes"] == 0
    assert cli("checkpoint", "list", path).splitlines()[2].split()[:3] == ["5", "delta", "0"]
    assert "already exists" in cli.fails("checkpoint", "save", path, model, "--step", 5)
    cli("checkpoint", "compact", path)
    assert cli.json("checkpoint", "prune", path, "--keep", 1)["removed"] == [0]
    cli("verify", f"{path}@5", "--against", model)
    assert wp.inspect(f"{path}@5")["metadata"] == wp.inspect(model)["metadata"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_switches_by_one_argument(store, path):
    state = {"model": network(0)["model"].state_dict(), "groups": [{"lr": 0.5}], "pickled": range(3)}
    dcp.save(state, storage_writer=StorageWriter(path))
    dcp.async_save(state, storage_writer=StorageWriter(store, step=9)).result()
    target = {"model": network(1)["model"].state_dict(), "groups": [{"lr": 0}], "pickled": None}
    dcp.load(target, storage_reader=StorageReader(path))
    assert_same(target.pop("model"), state["model"])
    assert target == {"groups": [{"lr": 0.5}], "pickled": range(3)}
    assert store.steps() == [0, 9]
    assert_same(store.load()["model"], state["model"])


WRITER = """
import sys, numpy, weightplane as wp
store = wp.Checkpoints(sys.argv[1], keep=3)
step = store.resume() or 0
print(flush=True)
while True:
    step += 1
    rows = [step % 7], {"v": numpy.full((1, 3), step)}
    table = wp.TableUpdate(*rows) if step > 1 else wp.Table(*rows)
    store.save(step, {"w": numpy.full(300_000, step), "table": table})
    print(step, flush=True)
    if step % 5 == 0:
        store.compact()
"""


@pytest.mark.parametrize("runs", [10, pytest.param(200, marks=pytest.mark.full)])
def test_kill_9_never_loses_a_save_that_returned(store, path, runs):
    confirmed = 0
    for run in range(runs):
        with subprocess.Popen(
            [sys.executable, "-c", WRITER, path], stdout=subprocess.PIPE, text=True
        ) as process:
            process.stdout.readline()
            confirmed = confirmed or int(process.stdout.readline())
            time.sleep(run * 0.0137 % 0.08)
            process.kill()
            confirmed = max([confirmed, *map(int, process.stdout.read().split())])
        step, state = store.steps()[-1], store.load()
        assert confirmed <= step <= confirmed + 1
        assert (state["w"] == step).all()
        assert sorted(state["table"].columns["v"][:, 0]) == list(range(max(step - 6, 1), step + 1))
        confirmed = step
    assert store.prune(keep=1)["in_progress"] == 0
    wp.verify(path)
    assert not list(path.glob("versions/*/.weightplane-partial-*"))


def test_a_store_of_format_1_opens():
    store = wp.Checkpoints(Path(__file__).parent / "fixtures/store-v1")
    assert wp.verify(store.path)["steps"] == [1, 2]
    state = store.load(rank=1, world=2)
    assert torch.equal(state["sharded"], torch.arange(12.0).reshape(3, 4))
    assert (state["epoch"], state["rng"].value, state["moments"][0].tolist()) == ((2, b"x"), 1, [0.5])
    assert state["users"].keys.tolist() == [-3, 5]
    assert state["users"].columns["embedding"].tolist() == [[-3, -3], [50, 50]]
    assert store.load(1)["users"].keys.tolist() == [-4, -3, 0, 1, 4, 5]
    assert store.files() == {"config.json": b"{}"}


def test_a_store_whose_manifests_are_in_parts_opens():
    store = wp.Checkpoints(Path(__file__).parent / "fixtures/store-v1-parts")
    assert wp.verify(store.path)["steps"] == [1, 2]
    for step in (1, 2):
        rows = torch.arange(768.0).reshape(6, 128)
        rows[:4, 0] = -step
        saved = {"rows": rows, "columns": torch.arange(12.0).reshape(2, 6), "whole": torch.ones(2)}
        assert_same(store.load(step), saved)
        assert_same(store.load(step, into={name: each * 0 for name, each in saved.items()}), saved)
