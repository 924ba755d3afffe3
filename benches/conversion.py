"""PyTorch's formats, and casts."""

import warnings
from pathlib import Path

import models
import torch
import torch.distributed.checkpoint as dcp
from harness import Bench, Work, call, command, copy_and_sync, remove, sync

import weightplane as wp


def formats(bench: Bench) -> None:
    tensors = wp.load(models.llama(bench.folder, bench.gigabytes))
    pt, checkpoint, out = bench.folder / "model.pt", bench.folder / "dcp", bench.outputs / "out.safetensors"
    torch.save(tensors, pt)
    with warnings.catch_warnings(action="ignore"):
        dcp.save(tensors, checkpoint_id=checkpoint)  # type: ignore[attr-defined]

    def copy(source: Path) -> dict[str, Work]:
        return {"`cp` + `sync`": copy_and_sync(source, out)}

    def their_save() -> None:
        torch.save(tensors, bench.outputs / "out.pt")
        sync(bench.outputs / "out.pt")

    bench.compare("`convert`, `.pt` to safetensors", command("convert", pt, "-o", out), copy(pt), [pt])
    bench.compare(
        "`convert`, DCP to safetensors",
        command("convert", checkpoint, "-o", out),
        copy(checkpoint),
        [checkpoint],
    )
    bench.compare(
        "`wp.load` of a `.pt`",
        call(lambda: wp.load(pt)),
        {"`torch.load`": call(lambda: torch.load(pt))},
        [pt],
    )
    ours = call(lambda: wp.save(tensors, bench.outputs / "out.pt"))
    bench.compare("`wp.save` to a `.pt`", ours, {"`torch.save` + sync": call(their_save)})

    torch.save(models.small_tensors(), pt)
    bench.compare(
        "`wp.load` of a `.pt`, 100,000 tensors",
        call(lambda: wp.load(pt)),
        {"`torch.load`": call(lambda: torch.load(pt))},
        [pt],
    )
    remove(pt)
    remove(checkpoint)


def casts(bench: Bench) -> None:
    model, out = models.llama(bench.folder, bench.gigabytes, dtype=torch.float32), bench.outputs / "out"
    for dtype in ("bf16", "f16", "f8_e4m3"):
        ours = command("convert", model, "--dtype", dtype, "-o", out)
        bench.compare(
            f"`convert`, f32 to {dtype}", ours, {"`cp` + `sync`": copy_and_sync(model, out)}, [model]
        )
    remove(model)
