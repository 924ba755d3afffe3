"""The plug-ins for NVFlare and Flower, beside their own aggregators and in real jobs on loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from federated.task import Net, train
from helpers import assert_same
from launch import free_port

import weightplane as wp

JOBS = Path(__file__).with_name("federated")


def arrays(seed):
    draw = np.random.default_rng(seed)
    return {"w": draw.normal(size=(30, 7)).astype(np.float32), "b": draw.normal(size=5).astype(np.float32)}


def reply(node, record, examples):
    from flwr.app import Message, Metadata, MetricRecord, RecordDict

    content = RecordDict(
        {"arrays": record, "metrics": MetricRecord({"num-examples": examples, "loss": node})}
    )
    return Message(content=content, metadata=Metadata(0, "", node, 0, "", "", time.time(), 60, "train"))


@pytest.mark.parametrize(
    ("stock", "stock_options", "ours"),
    [
        ("FedAvg", {}, {}),
        ("FedMedian", {}, {"rule": "median"}),
        ("FedTrimmedAvg", {}, {"rule": "trimmed"}),
        ("FedAvgM", {"server_momentum": 0.9}, {"optimizer": ("fedavgm", 0.9)}),
        ("FedAdam", {}, {"optimizer": ("fedadam", None)}),
        ("FedYogi", {}, {"optimizer": ("fedyogi", None)}),
        ("FedAdagrad", {}, {"optimizer": ("fedadagrad", None)}),
    ],
)
def test_the_strategy_matches_flowers_over_three_rounds(stock, stock_options, ours):
    from flwr.app import ConfigRecord
    from flwr.serverapp import strategy

    from weightplane.flower import Strategy, from_record, to_record

    if method := ours.get("optimizer"):
        ours = {"optimizer": wp.OuterOptimizer(method[0], momentum=method[1])}
    results = []
    for each in [
        getattr(strategy, stock)(fraction_train=0, **stock_options),
        Strategy(fraction_train=0, **ours),
    ]:
        current = to_record(arrays(0))
        for turn in (1, 2, 3):
            each.configure_train(turn, current, ConfigRecord(), None)
            replies = [reply(node, to_record(arrays(turn * 10 + node)), node) for node in range(1, 7)]
            current, metrics = each.aggregate_train(turn, replies)
        results.append(
            ({name: array.astype(np.float32) for name, array in from_record(current).items()}, dict(metrics))
        )
    torch.testing.assert_close(results[1], results[0], rtol=1e-5, atol=1e-5)


def test_the_strategy_carries_bf16_and_leaves_out_a_bad_client(caplog):
    from weightplane.flower import Strategy, from_record, to_record

    values = [1.0] * 300 + [torch.nan]
    replies = [
        reply(node, to_record({"w": torch.tensor([value]).bfloat16()}), 1)
        for node, value in enumerate(values)
    ]
    result, _ = Strategy().aggregate_train(1, replies)
    wp.load_into(target := {"w": torch.zeros(1).bfloat16()}, from_record(result))
    assert target["w"].item() == 1
    assert "left out node 300" in caplog.text


def test_the_strategy_survives_bad_weights_and_metrics():
    from weightplane.flower import Strategy, to_record

    def replies(*weights):
        return [reply(node, to_record(arrays(node)), weight) for node, weight in enumerate(weights)]

    assert Strategy().aggregate_train(1, replies(0, 0)) == (None, None)
    assert Strategy("median").aggregate_train(1, replies(0, 0))[1] is None
    assert Strategy("median").aggregate_train(1, replies(-1, 1))[1]["loss"] == 1
    uneven = replies(1, 1)
    del uneven[0].content["metrics"]["loss"]
    result, metrics = Strategy().aggregate_train(1, uneven)
    assert (list(result), metrics) == (["w", "b"], None)
    with pytest.raises(wp.UsageError, match="trim"):
        Strategy("trimmed", trim=0.7)


def test_the_aggregator_matches_nvflares_on_diffs_and_leaves_out_a_bad_client():
    from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
    from nvflare.app_common.aggregators.weighted_aggregation_helper import WeightedAggregationHelper

    from weightplane.nvflare import ModelAggregator

    ours, stock = ModelAggregator(exclude_vars="^b"), WeightedAggregationHelper(exclude_vars="^b")
    # The bad one comes first.
    for site in (4, 1, 2, 3):
        params = arrays(site) if site < 4 else {"w": np.ones(7, np.float32)}
        meta = {"client_name": f"site-{site}", "NUM_STEPS_CURRENT_ROUND": site}
        ours.accept_model(FLModel(ParamsType.DIFF, params, metrics={"loss": site}, meta=meta))
        if site < 4:
            stock.add(params, site, meta["client_name"], 0)
    result = ours.aggregate_model()
    assert (result.params_type, result.metrics) == (ParamsType.DIFF, {"loss": 14 / 6})
    torch.testing.assert_close(result.params, stock.get_result())

    assert not ours.accept_model(FLModel(ParamsType.FULL, {"w": np.full(1, np.nan)}))
    for size in (1, 2):
        ours.accept_model(FLModel(ParamsType.FULL, {"w": np.ones(size)}))
    with pytest.raises(wp.MismatchError, match="other names, shapes"):
        ours.aggregate_model()


@pytest.mark.full
def test_an_nvflare_job_matches_the_stock_result_and_goes_on_to_lightning(tmp_path):
    import lightning
    from nvflare.app_common.aggregators.weighted_aggregation_helper import WeightedAggregationHelper

    env = os.environ | {"PYTHONPATH": f"{JOBS / 'loopback'}:{JOBS}", "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [sys.executable, JOBS / "nvflare_job.py", tmp_path], env=env, cwd=tmp_path, check=True, timeout=400
    )
    found = tmp_path / "job/server/simulate_job/app_server/FL_global_model.pt"

    expected = Net().state_dict()
    for _ in range(2):
        stock = WeightedAggregationHelper()
        for site, factor in [(1, 2.0), (2, 1.0)]:
            (model := Net()).load_state_dict(expected)
            steps = train(model, site)
            stock.add(model.state_dict(), factor * steps, f"site-{site}", 0)
        expected = stock.get_result()
    # NVFlare's own makes a fraction of this counter.
    expected["layers.1.num_batches_tracked"] = torch.tensor(10)
    torch.testing.assert_close(wp.load(found), expected)

    class Module(Net, lightning.LightningModule):
        pass

    wp.convert(found, tmp_path / "model.ckpt")
    assert_same(Module.load_from_checkpoint(tmp_path / "model.ckpt").state_dict(), wp.load(found))


@pytest.mark.full
def test_a_flower_job_matches_the_stock_result(tmp_path):
    app, port = tmp_path / "app", free_port()
    app.mkdir()
    shutil.copy(JOBS / "flower_app.py", app)
    (app / "pyproject.toml").write_text(
        '[project]\nname = "job"\nversion = "1.0.0"\n[tool.flwr.app]\npublisher = "test"\n'
        '[tool.flwr.app.components]\nserverapp = "flower_app:server"\nclientapp = "flower_app:client"\n'
        f'[tool.flwr.app.config]\nfolder = "{tmp_path}"\n'
    )
    (tmp_path / "config.toml").write_text(
        f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    env, local = os.environ | {"FLWR_HOME": str(tmp_path)}, ["--insecure", "--host=127.0.0.1"]
    with contextlib.ExitStack() as servers:

        def start(*command):
            process = subprocess.Popen([*command, *local], env=env, cwd=tmp_path, start_new_session=True)
            servers.callback(process.wait)
            servers.callback(os.killpg, process.pid, signal.SIGKILL)

        start("flower-superlink", f"--port={port}", "--disable-runtime-dependency-installation")
        for _ in range(600):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        for site in (1, 2):
            start(
                "flower-supernode",
                f"--superlink=127.0.0.1:{port}",
                f"--port={free_port()}",
                f"--node-config=site={site}",
            )
        subprocess.run(["flwr", "run", app, "here", "--stream"], env=env, check=True, timeout=400)
    ours, stock = (wp.load(tmp_path / f"{name}.safetensors") for name in ("ours", "stock"))
    torch.testing.assert_close(ours, stock)
    assert ours["w"].mean() > 0.5
