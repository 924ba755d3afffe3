"""Inputs that nothing was tuned for."""

import json
from pathlib import Path

import numpy as np
import torch
from harness import Bench, call, command, copy_and_sync, remove, sync
from safetensors.torch import load_file, save_file

import weightplane as wp


def awkward(bench: Bench) -> None:
    one_tensor(bench)
    odd_widths(bench)
    table(bench, "10M rows x 1, random keys", np.random.default_rng(0).permutation(10_000_000) * 7919, 1)
    table(bench, "4M rows x 16, sequential keys", np.arange(4_000_000), 16)


def one_tensor(bench: Bench) -> None:
    state = {"weight": torch.arange(1 << 27, dtype=torch.int32).reshape(-1, 1 << 13)}
    file, store, out = bench.folder / "one.safetensors", bench.folder / "store", bench.outputs / "out"
    label = ", one tensor of 512 MiB"
    wp.save(state, file)
    wp.Checkpoints(store).save(1, state)

    def their_save() -> None:
        save_file(state, out)
        sync(out)

    peers = {"`cp` + `sync`": copy_and_sync(file, out)}
    bench.compare("`convert`" + label, command("convert", file, "-o", out), peers, [file])
    peers = {"safetensors + sync": call(their_save)}
    bench.compare("`store.save`" + label, call(lambda: wp.Checkpoints(out).save(1, state)), peers)
    peers = {"safetensors, unchecked": call(lambda: state["weight"].copy_(load_file(file)["weight"]))}
    ours = call(lambda: wp.Checkpoints(store).load(into=state))
    bench.compare("`store.load(into=)`" + label, ours, peers, [file, store])
    remove(file)
    remove(store)


def odd_widths(bench: Bench) -> None:
    """No cut of this model starts on a cache line, and its ranks get uneven shares."""
    hidden, width, model, out = 7 * 3 * 33, 2999, bench.folder / "odd", bench.outputs / "out"
    shapes = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    shapes |= {
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    layer = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    wp.save({f"model.layers.{n}.{name}.weight": layer[name] for n in range(24) for name in layer}, model)
    config = {"model_type": "llama", "hidden_size": hidden, "num_attention_heads": 21}
    (model / "config.json").write_text(json.dumps(config))
    ours, peers = command("split", model, "--tp", 7, "-o", out), {"`cp` + `sync`": copy_and_sync(model, out)}
    bench.compare("`split --tp 7`, odd widths, 0.4 GB", ours, peers, [model])
    wp.split(model, bundles := bench.folder / "bundles", tp=7)
    peers = {"`cp` + `sync`": copy_and_sync(bundles, out)}
    bench.compare("`merge` of those", command("merge", bundles, "-o", out), peers, [bundles])
    remove(model)
    remove(bundles)


def table(bench: Bench, label: str, keys: np.ndarray, width: int) -> None:
    arrays = {"keys": keys, "rows": np.random.default_rng(0).random((len(keys), width), np.float32)}
    state = {"users": wp.Table(keys, {"embedding": arrays["rows"]})}
    store, plain = bench.folder / "store", bench.folder / "arrays"

    def numpy_save(folder: Path, *, sort: bool) -> None:
        order = np.argsort(keys) if sort else slice(None)
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", array[order])
            sync(folder / f"{name}.npy")

    peers = {
        "NumPy + sync, unsorted": call(lambda: numpy_save(bench.outputs, sort=False)),
        "NumPy + sync, sorted": call(lambda: numpy_save(bench.outputs, sort=True)),
    }
    bench.compare(f"Save {label}", call(lambda: wp.Checkpoints(bench.outputs / "out").save(1, state)), peers)
    wp.Checkpoints(store).save(1, state)
    plain.mkdir()
    numpy_save(plain, sort=False)
    peers = {"NumPy, unchecked": call(lambda: [np.load(plain / f"{name}.npy") for name in arrays])}
    bench.compare("Restore it", call(lambda: wp.Checkpoints(store).load()), peers, [store, plain])
    remove(store)
    remove(plain)
