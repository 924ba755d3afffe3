"""A store with 1,000 versions, beside a folder with a safetensors file for each step."""

import itertools
import os
import shutil
from pathlib import Path

import torch
from harness import Bench, Sample, Work, call, command, program, remove, sync
from safetensors.torch import load_file, save_file

import weightplane as wp

VERSIONS = 1000
PEER = "a safetensors file for each step"


def state_at(step: int) -> dict[str, torch.Tensor]:
    return {f"layers.{number}.weight": torch.full((64, 64), step + number / 32) for number in range(16)}


def store_of(folder: Path, versions: int) -> Path:
    path = folder / f"versions-{versions}"
    if not path.exists():
        store = wp.Checkpoints(path)
        for step in range(versions):
            store.save(step, state_at(step))
    return path


def on_copy(source: Path, copy: Path, work: Work) -> Work:
    """For work that changes its input. Making the copy is not timed."""

    def run() -> Sample:
        shutil.copytree(source, copy)
        os.sync()
        return work()

    return run


def versions(bench: Bench) -> None:
    files, copy, label = bench.folder / "files", bench.outputs / "copy", f", {VERSIONS:,} versions"
    path = bench.folder / "store"
    shutil.copytree(store_of(bench.folder, VERSIONS), path)
    store, target, steps = wp.Checkpoints(path), state_at(0), itertools.count(VERSIONS)
    files.mkdir()
    for step in range(VERSIONS):
        save_file(state_at(step), files / f"{step:08}")

    def their_save(state: dict[str, torch.Tensor]) -> None:
        save_file(state, files / ".draft")
        sync(files / ".draft")
        (files / ".draft").rename(files / f"{next(steps):08}")
        sync(files)

    def their_prune() -> None:
        for name in sorted(os.listdir(copy))[:-10]:
            (copy / name).unlink()

    def row(work: str, ours: Work, theirs: Work) -> None:
        bench.compare(work + label, ours, {PEER: theirs})

    row(
        "`store.save`",
        call(lambda: store.save(step := next(steps), state_at(step))),
        call(lambda: their_save(state_at(0))),
    )
    row(
        "`store.list`",
        call(lambda: wp.Checkpoints(path).list()),
        call(lambda: [(file.name, file.stat()) for file in sorted(files.iterdir())]),
    )
    row(
        "`store.load`",
        call(lambda: wp.Checkpoints(path).load()),
        call(lambda: {name: it.clone() for name, it in load_file(files / max(os.listdir(files))).items()}),
    )
    follower = store.follow(into=target)
    follower.poll()
    row("`follower.poll` with no news", call(follower.poll), call(lambda: max(os.listdir(files))))
    row(
        "`store.prune(keep=10)`",
        on_copy(path, copy, call(lambda: wp.Checkpoints(copy).prune(keep=10))),
        on_copy(files, copy, call(their_prune)),
    )

    model = bench.folder / "next.safetensors"

    def command_save() -> Sample:
        save_file(state_at(step := next(steps)), model)
        return command("checkpoint", "save", path, model, "--step", step)()

    save = 'cp "$1" "$2/.draft" && sync "$2/.draft" && mv "$2/.draft" "$2/next" && sync "$2"'
    row("`checkpoint save`", command_save, program("sh", "-c", save, "sh", model, files))
    row("`checkpoint list`", command("checkpoint", "list", path), program("ls", "-l", files))
    prune = 'cd "$1" && ls | head -n -10 | xargs rm'
    row(
        "`checkpoint prune --keep 10`",
        on_copy(path, copy, command("checkpoint", "prune", copy, "--keep", 10)),
        on_copy(files, copy, program("sh", "-c", prune, "sh", copy)),
    )
    for each in (path, files, model):
        remove(each)
