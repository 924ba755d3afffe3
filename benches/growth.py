"""The main jobs at ten times a size. Their peer is ten runs at that size, so a ratio up to 1 is linear."""

from collections.abc import Callable
from pathlib import Path

import models
import numpy as np
from harness import Bench, Work, command, remove
from versions import on_copy, store_of

import weightplane as wp

Jobs = dict[str, Callable[[Path], Work]]


def growth(bench: Bench) -> None:
    out = bench.outputs / "out"
    of_models: Jobs = {
        "`split --workers 4`": lambda model: command("split", model, "--workers", 4, "-o", out),
        "`checkpoint save`": lambda model: command("checkpoint", "save", out, model, "--step", 1),
    }
    tp: Jobs = {"`split --tp 4`": lambda model: command("split", model, "--tp", 4, "-o", out)}
    rows(bench, "1 GB", [models.llama(bench.folder, size, hidden=512) for size in (0.1, 1)], of_models | tp)
    rows(bench, "100,000 tensors", [tensors(bench.folder, count) for count in (10_000, 100_000)], of_models)

    of_stores: Jobs = {"`verify`": lambda store: command("verify", store)}
    of_tables: Jobs = {
        "`checkpoint export`": lambda store: command(
            "checkpoint", "export", store, "--to", "recsdk", "-o", out
        ),
        "`checkpoint compact`": lambda store: on_copy(store, out, command("checkpoint", "compact", out)),
    }
    rows(bench, "10M rows", [table(bench.folder, count) for count in (10**6, 10**7)], of_tables | of_stores)
    of_stores["`checkpoint list`"] = lambda store: command("checkpoint", "list", store)
    of_stores["`convert` of step 50"] = lambda store: command("convert", f"{store}@50", "-o", out)
    rows(bench, "1,000 versions", [store_of(bench.folder, count) for count in (100, 1000)], of_stores)


def rows(bench: Bench, size: str, inputs: list[Path], jobs: Jobs) -> None:
    for name, job in jobs.items():
        small, large = (bench.best([job(path)], [path])[0] for path in inputs)
        peer = f"10 runs at a tenth, of {small.peak_mib:.0f} MiB"
        bench.report(f"{name}, {size}", large.seconds, {peer: 10 * small.seconds}, large.peak_mib or 0)
    for path in inputs:
        remove(path)


def tensors(folder: Path, count: int) -> Path:
    values = np.random.default_rng(0).random((count, 16, 16), np.float32)
    path = folder / f"tensors-{count}.safetensors"
    wp.save({f"layers.{n // 10}.part{n % 10}.weight": value for n, value in enumerate(values)}, path)
    return path


def table(folder: Path, count: int) -> Path:
    random, path = np.random.default_rng(0), folder / f"table-{count}"
    keys, store = np.arange(count) * 7919, wp.Checkpoints(path)
    store.save(0, {"users": wp.Table(keys, {"embedding": random.random((count, 4), np.float32)})})
    update = wp.TableUpdate(keys[::100], {"embedding": random.random((count // 100, 4), np.float32)})
    store.save(1, {"users": update})
    return path
