"""split, merge, load and save."""

import os
from pathlib import Path

import models
import torch
from harness import Bench, call, command, copy_and_sync, remove, rust, sync
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import weightplane as wp


def file_jobs(bench: Bench, model: Path, label: str, *, warm: bool = True) -> None:
    out, layers, tp4 = bench.outputs / "out", bench.folder / "layers", bench.folder / "tp4"

    def row(work: str, verb: str, source: Path, *args: object) -> None:
        ours = command(verb, source, *args, "-o", out)
        bench.compare(work + label, ours, {"`cp` + `sync`": copy_and_sync(source, out)}, [source], warm=warm)

    row("`split --workers 4`", "split", model, "--workers", 4)
    wp.split(model, layers, workers=4)
    row("`merge` of those", "merge", layers)
    remove(layers)
    row("`split --tp 4`", "split", model, "--tp", 4)
    wp.split(model, tp4, tp=4)
    row("`merge` of those", "merge", tp4)
    row("`split` of those to `--tp 2`", "split", tp4, "--tp", 2)
    remove(tp4)


def files(bench: Bench) -> None:
    model, out = models.llama(bench.folder, bench.gigabytes), bench.outputs / "out"
    file_jobs(bench, model, "")
    peer = {"`cp` + `sync`": copy_and_sync(model, out)}
    bench.compare("`wp.split(tp=4)`", call(lambda: wp.split(model, out, tp=4)), peer, [model])
    bench.compare("Rust `split`, TP 4", rust("split", model, 4, out), peer, [model])
    bench.compare("`split --tp 16`", command("split", model, "--tp", 16, "-o", out), peer, [model])


def small(bench: Bench) -> None:
    file_jobs(bench, models.llama(bench.folder, 0.1, hidden=512), ", 0.1 GB")


def cold(bench: Bench) -> None:
    file_jobs(bench, models.llama(bench.folder, bench.gigabytes), ", cold", warm=False)


def slices(model: Path, tp: int, *, own: bool) -> dict[str, torch.Tensor]:
    """Rank 0's share through safetensors. Unless `own`, cuts of rows stay views of the mapped file."""
    share = {}
    with safe_open(model / "model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118
            whole = file.get_slice(name)
            shape = whole.get_shape()
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                share[name] = whole[:, : shape[1] // tp].contiguous()
                continue
            piece = whole[: shape[0] // tp if len(shape) == 2 else None]
            share[name] = piece.clone() if own else piece.contiguous()
    return share


def touch(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Read one value from each page, as the first use of mapped tensors must."""
    for tensor in tensors.values():
        tensor.view(-1)[:: os.sysconf("SC_PAGESIZE") // tensor.itemsize].sum()
    return tensors


def load(bench: Bench) -> None:
    model = models.llama(bench.folder, bench.gigabytes)

    def row(tp: int) -> None:
        peers = {
            "safetensors slices, copied": call(lambda: slices(model, tp, own=True)),
            "safetensors slices, `.contiguous()`, pages touched": call(
                lambda: touch(slices(model, tp, own=False))
            ),
            "safetensors slices, `.contiguous()`": call(lambda: slices(model, tp, own=False)),
        }
        mapped = {name: peers[name] for name in list(peers)[-1:]}
        ours = call(lambda: wp.load(model, tp=tp, rank=0, mmap=True))
        bench.compare(f"`wp.load(tp={tp}, rank=0, mmap=True)`", ours, mapped, [model])
        bench.compare(
            f"`wp.load(tp={tp}, rank=0)`", call(lambda: wp.load(model, tp=tp, rank=0)), peers, [model]
        )

    row(2)
    row(4)
    peer = {"safetensors slices, copied": call(lambda: slices(model, 4, own=True))}
    bench.compare("Rust `load`, TP 4", rust("load", model, 4), peer, [model])


def many(bench: Bench) -> None:
    tensors, file, out = (
        models.small_tensors(),
        bench.folder / "many.safetensors",
        bench.outputs / "out.safetensors",
    )
    wp.save(tensors, file, force=True)

    def their_save() -> None:
        save_file(tensors, out)
        sync(out)

    bench.compare(
        "`wp.save`, 100,000 tensors",
        call(lambda: wp.save(tensors, out)),
        {"safetensors + sync": call(their_save)},
    )
    peers = {
        "safetensors": call(lambda: load_file(file)),
        "safetensors, `pread`": call(lambda: load_file(file, backend="pread")),
    }
    bench.compare("`wp.load`, 100,000 tensors", call(lambda: wp.load(file)), peers, [file])
    ours = command("split", file, "--workers", 4, "-o", bench.outputs / "out")
    bench.compare(
        "`split --workers 4`, 100,000 tensors", ours, {"`cp` + `sync`": copy_and_sync(file, out)}, [file]
    )
