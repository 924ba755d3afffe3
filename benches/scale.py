"""What 64, 256 and 1,024 ranks cost, by simulation on the real code. docs/scale.md says what is simulated."""

import json
import math
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import traffic
from harness import Bench, duration, executables, remove

import weightplane as wp

WORLDS = (64, 256, 1024)
RANKS_PER_HOST = 8
LAYERS, EXPERTS = 61, 384
# The stacked experts of each layer, which are 99% of the parameters.
TENSORS = 3 * LAYERS

Figures = dict[str, str]


def scale(bench: Bench) -> None:
    # One process holds the files of all ranks.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for title, measure in {"Checkpoints": checkpoints, "Collectives": collectives, "Plans": plans}.items():
        # Two cores cannot serve the threads of a group of 1,024.
        worlds, columns = WORLDS[:-1] if measure is collectives else WORLDS, []
        for world in worlds:
            remove(bench.outputs)
            bench.outputs.mkdir()
            columns.append(measure(bench.outputs, world))
        print(f"\n| {title}, simulated | {' | '.join(f'{world:,} ranks' for world in worlds)} |")
        print("|---|" + "--:|" * len(worlds))
        for name in columns[0]:
            print(f"| {name} | {' | '.join(column[name] for column in columns)} |", flush=True)


def size(count: float) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:.3g} {name}"


def most(costs: Iterable[dict[str, Any]], key: str) -> Any:
    return max(cost[key] for cost in costs)


def checkpoints(folder: Path, world: int) -> Figures:
    run = [executables()["scale"], "checkpoints", str(folder), str(world), str(TENSORS)]
    calls = {call["name"]: call["costs"] for call in json.loads(subprocess.check_output(run, input=b""))}
    figures = {"Manifest": size(max(file.stat().st_size for file in folder.glob("shared/*/*/manifest.json")))}
    for name, (first, *others) in calls.items():
        name = name.capitalize()
        if name.startswith("Save"):
            # What rank 0 posts or fetches, another rank fetches or has posted.
            figures[f"{name}: through the coordinator"] = size(sum(cost["board_bytes"] for cost in others))
            figures[f"{name}: of that, the most for one rank"] = size(most(others, "board_bytes"))
            figures[f"{name}: CPU time of rank 0"] = duration(first["cpu_seconds"])
            figures[f"{name}: commit, once the data is synced"] = duration(first["commit_seconds"])
        else:
            figures[f"{name}: manifest read by a rank"] = size(most(others, "manifest_bytes"))
            figures[f"{name}: files that a rank opens or lists"] = str(most(others, "files"))
            figures[f"{name}: CPU time of a rank"] = duration(most(others, "cpu_seconds"))
    figures["Largest value on the coordinator"] = size(
        max(most(it, "largest_value") for it in calls.values())
    )
    return figures


def collectives(folder: Path, world: int) -> Figures:
    run = [executables()["scale"], "host", str(folder), str(world)]
    numbers = map(str, range(world // RANKS_PER_HOST))
    hosts = [subprocess.Popen([*run, it], stdin=subprocess.PIPE, stdout=subprocess.PIPE) for it in numbers]
    try:
        lines = [host.stdout.readline() for host in hosts if host.stdout]
    finally:
        # All are stopped first, so that none spends time on the news of the others' end.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for host in hosts:
                host.send_signal(number)
        for host in hosts:
            host.communicate()
    first, *others = costs = [cost for line in lines for cost in json.loads(line)]
    return {
        "Joining: through the coordinator": size(sum(cost["board_bytes"] for cost in others)),
        "Joining: of that, the most for one rank": size(most(others, "board_bytes")),
        "Joining: CPU time of rank 0": duration(first["join_cpu_seconds"]),
        "Descriptors for each rank": str(most(costs, "descriptors")),
        "Shared memory for each rank": size(most(costs, "shared_bytes")),
    }


def cpu_time(work: Callable[[], object]) -> str:
    started = time.process_time()
    work()
    return duration(time.process_time() - started)


def plans(folder: Path, world: int) -> Figures:
    ranks = world // 16
    layout: dict[str, Any] = {"pp": 16, "tp": ranks, "ep": ranks}
    whole, narrow, bundles = (
        mixture(folder / "whole", 7168, 2048),
        mixture(folder / "narrow", 1, 1),
        folder / "out",
    )
    loads = traffic.generated("zipf", LAYERS, EXPERTS, 2)
    slots = world * math.ceil(1.25 * EXPERTS / world + 1)
    placement = wp.experts.plan(loads[0], gpus=world, slots=slots)
    return {
        "Plan a split of 1T parameters": cpu_time(lambda: wp.split(whole, dry_run=True, **layout)),
        "Split it, with narrow tensors": cpu_time(lambda: wp.split(narrow, bundles, **layout)),
        "Those bundles' manifests": size(
            sum(file.stat().st_size for file in bundles.glob("*/*/bundle.json"))
        ),
        "Load one rank's bundle": cpu_time(lambda: wp.load(bundles, rank=world - 1, framework="numpy")),
        "Load one rank's share of the whole": cpu_time(
            lambda: wp.load(narrow, rank=world - 1, framework="numpy", **layout)
        ),
        "Merge the bundles": cpu_time(lambda: wp.merge(bundles, folder / "merged")),
        "Plan experts, a GPU for each rank": cpu_time(
            lambda: wp.experts.plan(loads[0], gpus=world, slots=slots)
        ),
        "Replan them": cpu_time(
            lambda: wp.experts.plan(loads[1], gpus=world, slots=slots, current=placement)
        ),
    }


def mixture(path: Path, hidden: int, width: int) -> Path:
    """A sparse file of a mixture of experts. At 7168 by 2048 it has 1T parameters in 70,000 tensors."""
    heads, head_size = 64, max(1, hidden // 56)
    layer = {f"self_attn.{name}_proj": (heads * head_size, hidden) for name in "qkv"}
    layer |= {"self_attn.o_proj": (hidden, heads * head_size), "mlp.gate": (EXPERTS, hidden)}
    for expert in range(EXPERTS):
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        layer |= {f"mlp.experts.{expert}.{name}_proj": shape for name, shape in shapes.items()}
    header, end = {}, 0
    for number in range(LAYERS):
        for name, shape in layer.items():
            offsets = [end, end := end + 2 * math.prod(shape)]
            header[f"model.layers.{number}.{name}.weight"] = {
                "dtype": "F16",
                "shape": shape,
                "data_offsets": offsets,
            }
    path.mkdir()
    text, file = json.dumps(header).encode(), path / "model.safetensors"
    file.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(file, 8 + len(text) + end)
    config = {"model_type": "qwen3_moe", "hidden_size": hidden, "num_attention_heads": heads}
    (path / "config.json").write_text(json.dumps(config | {"head_dim": head_size, "num_experts": EXPERTS}))
    return path
