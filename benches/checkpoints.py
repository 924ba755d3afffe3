"""Checkpoints of dense tensors and of keyed tables."""

import itertools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import models
import numpy as np
import torch
import torch.distributed.checkpoint
from harness import Bench, Sample, call, command, copy_and_sync, program, remove, sync
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import weightplane as wp

dcp: Any = torch.distributed.checkpoint
warnings.filterwarnings("ignore", "torch.distributed is")


def dense(bench: Bench) -> None:
    # No two tensors are alike, or the store would write them once.
    state = {
        name: torch.randn(tensor.shape).bfloat16()
        for name, tensor in models.llama_tensors(1.07, 2048).items()
    }
    out, file = bench.outputs / "out", bench.outputs / "out.safetensors"

    def safetensors_save() -> None:
        save_file(state, file)
        sync(file)

    megabytes = sum(tensor.nbytes for tensor in state.values()) >> 22
    peers = {
        "DCP": call(lambda: dcp.save(state, checkpoint_id=out)),
        "DCP, two threads": call(
            lambda: dcp.save(state, storage_writer=dcp.FileSystemWriter(out, thread_count=2))
        ),
        "safetensors + sync": call(safetensors_save),
        "`dd` of zeros, direct": program(
            *f"dd if=/dev/zero of={out} bs=4M count={megabytes} oflag=direct conv=fsync status=none".split()
        ),
    }
    bench.compare("`store.save`, 1 GiB", call(lambda: wp.Checkpoints(out).save(1, state)), peers)

    ours, theirs, plain = bench.folder / "store", bench.folder / "dcp", bench.folder / "plain.safetensors"
    wp.Checkpoints(ours).save(1, state)
    dcp.save(state, checkpoint_id=theirs)
    save_file(state, plain)
    target = {name: tensor.clone() for name, tensor in state.items()}
    peers = {
        "DCP": call(lambda: dcp.load(target, checkpoint_id=theirs)),
        "safetensors, unchecked": call(
            lambda: [target[name].copy_(each) for name, each in load_file(plain).items()]
        ),
    }
    bench.compare(
        "`store.load(into=)`, 1 GiB",
        call(lambda: wp.Checkpoints(ours).load(into=target)),
        peers,
        [ours, theirs, plain],
    )
    for path in (ours, theirs, plain):
        remove(path)

    store, steps, stager = (
        wp.Checkpoints(ours, keep=1),
        itertools.count(),
        DefaultStager(StagingOptions(False, False, False, False)),
    )

    def stall(start: Any, finish: str) -> Any:
        def run() -> Sample:
            started = []
            sample = call(lambda: started.append(start()))()
            getattr(started[0], finish)()
            return sample

        return run

    peers = {
        "one copy of the state": call(lambda: [target[name].copy_(tensor) for name, tensor in state.items()]),
        "DCP": stall(lambda: dcp.async_save(state, checkpoint_id=out), "result"),
        "DCP, reused stager": stall(
            lambda: dcp.async_save(state, checkpoint_id=out, async_stager=stager), "result"
        ),
    }
    bench.compare(
        "`store.save_async` stall, 1 GiB", stall(lambda: store.save_async(next(steps), state), "wait"), peers
    )
    remove(ours)

    many = models.small_tensors()
    many = dict(itertools.islice(many.items(), 10_000))
    peers = {"DCP": call(lambda: dcp.save(many, checkpoint_id=out))}
    bench.compare(
        "`store.save`, 10,000 small tensors", call(lambda: wp.Checkpoints(out).save(1, many)), peers
    )


def tables(bench: Bench) -> None:
    rows, names, random = 5_000_000, ("embedding", "momentum"), np.random.default_rng(0)
    keys = random.permutation(np.unique(random.integers(-(2**62), 2**62, rows)))
    buffers = {name: random.random((len(keys), 64), np.float32) for name in names}
    store, arrays = wp.Checkpoints(bench.folder / "store"), bench.folder / "arrays"
    arrays.mkdir()

    def numpy_save(folder: Any, step: int, keys: np.ndarray, columns: dict[str, np.ndarray]) -> None:
        for name, array in {"keys": keys, **columns}.items():
            np.save(folder / f"{step}-{name}.npy", array)
            sync(folder / f"{step}-{name}.npy")

    def numpy_merge() -> dict[str, np.ndarray]:
        """At its best: the base is sorted already, and each column is copied once."""
        base_keys = np.load(arrays / "0-keys.npy")
        deltas = [np.load(arrays / f"{step}-keys.npy") for step in range(1, 11)]
        touched = np.unique(np.concatenate(deltas))
        new = touched[base_keys[np.searchsorted(base_keys, touched) % len(base_keys)] != touched]
        merged = {name: np.empty((len(base_keys) + len(new), 64), np.float32) for name in names}
        for name, column in merged.items():
            with (arrays / f"0-{name}.npy").open("rb", buffering=0) as file:
                file.seek(-column[: len(base_keys)].nbytes, os.SEEK_END)
                file.readinto(column[: len(base_keys)].data)
        for step, delta in enumerate(deltas, 1):
            places = np.searchsorted(base_keys, delta) % len(base_keys)
            places = np.where(
                base_keys[places] == delta, places, len(base_keys) + np.searchsorted(new, delta)
            )
            for name, column in merged.items():
                column[places] = np.load(arrays / f"{step}-{name}.npy")
        return merged | {"keys": np.concatenate([base_keys, new])}

    base = {"users": wp.Table(keys, buffers)}
    peers = {"NumPy + sync, unsorted": call(lambda: numpy_save(bench.outputs, 0, keys, buffers))}
    bench.compare(
        "Save 5M rows x 64, one slot",
        call(lambda: wp.Checkpoints(bench.outputs / "out").save(0, base)),
        peers,
    )
    store.save(0, base)
    order = np.argsort(keys)
    numpy_save(arrays, 0, keys[order], {name: buffer[order] for name, buffer in buffers.items()})
    for step in range(1, 11):
        touched = order[np.sort(random.choice(len(keys), rows // 100, replace=False))]
        # A tenth of each update's keys are new.
        keys[touched[::10]] += 1
        update = {"users": wp.TableUpdate(keys[touched], buffers, rows=touched)}
        written = store.save(step, update)["bytes"]
        numpy_save(arrays, step, keys[touched], {name: buffer[touched] for name, buffer in buffers.items()})
    inputs = [bench.folder / "store", arrays]
    bench.compare(
        "Restore it, with 10 deltas of 1%",
        call(lambda: store.load(10)),
        {"NumPy merge": call(numpy_merge)},
        inputs,
    )

    def numpy_update() -> None:
        numpy_save(
            bench.outputs, 1, keys[touched], {name: buffer[touched] for name, buffer in buffers.items()}
        )

    steps = itertools.count(11)
    work = f"Save a 1% update ({written / (len(touched) * 512):.3f}x its rows' bytes)"
    bench.compare(work, call(lambda: store.save(next(steps), update)), {"NumPy + sync": call(numpy_update)})
    for path in inputs:
        remove(path)


def huge_table(bench: Bench) -> None:
    rows, batch, path, out = 50_000_000, 2_000_000, bench.folder / "store", bench.outputs / "out"

    def batches() -> Iterator[wp.Table]:
        values = np.random.default_rng(0).random((batch, 8), np.float32)
        for start in range(rows // batch):
            yield wp.Table(np.arange(start, rows, rows // batch), {"embedding": values})

    store, steps = wp.Checkpoints(path, keep=1), itertools.count(1)
    store.save(0, {"users": wp.TableBatches(batches())})
    update = wp.TableUpdate(np.arange(0, rows, 100), {"embedding": np.ones((rows // 100, 8), np.float32)})

    def compact() -> Sample:
        store.save(next(steps), {"users": update})
        sample = command("checkpoint", "compact", path)()
        store.save(next(steps), {"users": update})
        return sample

    peers = {"`cp` + `sync`": copy_and_sync(path, out)}
    export = command("checkpoint", "export", path, "--step", 0, "--to", "recsdk", "-o", out)
    bench.compare("`checkpoint export`, 50M rows x 8", export, peers, [path])
    bench.compare("`checkpoint compact`, 50M rows x 8", compact, peers, [path])
    remove(path)
