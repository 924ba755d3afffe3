"""The expert planner beside vLLM's and SGLang's, and the runtime's routing and copying.

WEIGHTPLANE_BENCH_LOADS names recorded loads to use too: three or more files, separated by commas, that
are windows of one model's traffic in order.
"""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import engines
import numpy as np
import torch
import traffic
from harness import Bench, call
from traffic import Array

import weightplane as wp

# A planner takes loads and the old placement.
Planner = Callable[[torch.Tensor, Any], Any]


class Case(NamedTuple):
    layers: int
    experts: int
    slots: int
    gpus: int
    nodes: int = 1
    groups: int = 1

    def __str__(self) -> str:
        by_node = f", {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{self.layers} x {self.experts}, {self.slots} on {self.gpus}{by_node}"


CASES = [
    Case(58, 256, 288, 32),
    Case(58, 256, 288, 32, nodes=4, groups=8),
    Case(58, 256, 320, 64),
    Case(58, 256, 288, 144),
    Case(48, 128, 144, 8),
]
TORCH_THREADS = torch.get_num_threads()
REPLANS = 50
# vLLM takes a millisecond a layer, so the long runs use only some layers.
LAYERS_IN_LONG_RUNS = 8


def planners(case: Case) -> dict[str, Planner]:
    engines.make_importable()
    from sglang.srt.eplb.eplb_algorithms import deepseek_vec
    from vllm.distributed.eplb.policy import DefaultEplbPolicy, EplbStats

    _, _, slots, gpus, nodes, groups = case
    return {
        "ours": lambda loads, old: (
            wp.experts.plan(loads, gpus=gpus, slots=slots, nodes=nodes, groups=groups, current=old).slots
        ),
        "vllm": lambda loads, old: DefaultEplbPolicy().rebalance_experts(
            EplbStats(loads, slots, groups, nodes, gpus), old
        ),
        # The faster of SGLang's two. Its other is the algorithm that vLLM has.
        "sglang": lambda loads, old: deepseek_vec.rebalance_experts(
            loads[None], slots, slots // gpus, groups, nodes, nodes > 1
        )[0],
    }


def workloads(case: Case, windows: int, *, is_long: bool = False) -> Iterator[tuple[str, list[Array]]]:
    layers = LAYERS_IN_LONG_RUNS if is_long else case.layers
    if files := os.environ.get("WEIGHTPLANE_BENCH_LOADS"):
        recorded = [wp.experts.read_loads(file).sum(0)[:layers, : case.experts] for file in files.split(",")]
        yield (
            "recorded",
            traffic.drifting(recorded[0], windows) if is_long else [each.astype(int) for each in recorded],
        )
    for kind in traffic.KINDS:
        yield kind, traffic.generated(kind, layers, case.experts, windows)


def timed(planner: Planner, loads: Array, old: Any, rounds: int) -> tuple[Any, float]:
    """The placement, and the best time in milliseconds."""
    times, tensor = [], torch.from_numpy(loads)
    for nth in range(rounds):
        # Such small tensors are often faster on one thread, so the rounds take turns.
        torch.set_num_threads(TORCH_THREADS if nth % 2 else 1)
        started = time.perf_counter()
        slots = planner(tensor, old)
        times.append(1000 * (time.perf_counter() - started))
    torch.set_num_threads(TORCH_THREADS)
    return slots, min(times)


def table(*header: str) -> None:
    print(f"\n| {' | '.join(header)} |\n|---|---|{'--:|' * (len(header) - 2)}")


def row(*cells: object, misses: dict[str, bool]) -> None:
    missed = ", ".join(target for target, is_missed in misses.items() if is_missed) or "none"
    print(f"| {' | '.join(map(str, cells))} | {missed} |", flush=True)


def from_scratch(rounds: int) -> None:
    table(
        "From scratch",
        "Loads",
        "Imbalance",
        "vLLM",
        "SGLang",
        "Twice on a GPU",
        "vLLM",
        "ms",
        "vLLM",
        "SGLang",
        "Targets missed",
    )
    for case in CASES:
        for kind, (loads, *_) in workloads(case, 1):
            plans, times = zip(
                *(timed(each, loads, None, rounds) for each in planners(case).values()), strict=True
            )
            balance = [traffic.imbalance(each, loads, case.gpus) for each in plans]
            twins = [traffic.twins(each, case.gpus) for each in plans[:2]]
            misses = {
                "imbalance": balance[0] > balance[1] + 1e-9,
                "duplicates": twins[0] > 0,
                "speed": times[0] > min(times[1] / 5, times[2]),
            }
            row(
                case,
                kind,
                *(f"{each:.4f}" for each in balance),
                *twins,
                *(f"{each:.1f}" for each in times),
                misses=misses,
            )


def follow(planner: Planner, windows: list[Array], gpus: int, rounds: int) -> Array:
    """Means over the replans: imbalance, imbalance in the next window, share copied, and time."""
    old, results = planner(torch.from_numpy(windows[0]), None), []
    for loads, later in pairwise(windows[1:]):
        new, took = timed(planner, loads, old, rounds)
        balance = [traffic.imbalance(new, each, gpus) for each in (loads, later)]
        results.append([*balance, traffic.copied(old, new, gpus), took])
        old = new
    return np.asarray(np.mean(results, axis=0))


def replans(title: str, count: int, rounds: int) -> None:
    table(
        title,
        "Loads",
        "Imbalance",
        "vLLM",
        "Next window",
        "vLLM",
        "Copied",
        "vLLM",
        "ms",
        "vLLM",
        "Targets missed",
    )
    for case in CASES:
        for kind, windows in workloads(case, count + 2, is_long=count > 1):
            ours, theirs = (
                follow(planners(case)[name], windows, case.gpus, rounds) for name in ("ours", "vllm")
            )
            bounds = {
                "imbalance": 1.01,
                "next window": 1.03,
                "copies": 1 / (10 if case.gpus <= 32 else 7),
                "speed": 1,
            }
            cells = [
                format(side[at], spec)
                for at, spec in enumerate([".3f", ".3f", ".1%", ".1f"])
                for side in (ours, theirs)
            ]
            name = case._replace(layers=len(windows[0]))
            row(name, kind, *cells, misses=dict(zip(bounds, ours > theirs * [*bounds.values()], strict=True)))


def expert_plans(bench: Bench) -> None:
    from_scratch(bench.rounds)
    replans("One replan", 1, bench.rounds)
    replans(f"{REPLANS} replans", REPLANS, 1)
    print()
    bench.header()


def expert_runtime(bench: Bench) -> None:
    experts, slots, calls = 256, 288, 1000
    [loads] = traffic.generated("lognormal", 1, experts, 1)
    placement = wp.experts.plan(loads, gpus=1, slots=slots)
    with wp.experts.Balancer(
        layers=1, experts=experts, slots=slots, initial=placement, updates_per_iteration=0
    ) as balancer:
        balancer.start()
        routing = wp.experts.Table(torch.from_numpy(placement.slots[0]), experts)
        counted = torch.zeros(experts, dtype=torch.int64)

        def eager(picks: torch.Tensor) -> torch.Tensor:
            """Counts, and picks a replica by position as vLLM does, which is less work than an even split."""
            counted.add_(torch.bincount(picks.flatten(), minlength=experts))
            replica = torch.arange(len(picks))[:, None] % routing.counts[picks]
            return torch.asarray(routing.slots[routing.starts[picks] + replica])

        def repeat(route: Callable[[torch.Tensor], object], picks: torch.Tensor) -> None:
            for _ in range(calls):
                route(picks)

        with balancer.iteration(), balancer.layer(0):
            for tokens in (256, 8192):
                picks = torch.multinomial(torch.from_numpy(loads).float().expand(tokens, -1), 8)
                ours, theirs = (
                    call(partial(repeat, route, picks)) for route in (partial(balancer.route, 0), eager)
                )
                bench.compare(
                    f"count and route {tokens} tokens, {calls} times", ours, {"eager torch": theirs}
                )

    host, own = (
        torch.ones(16, 2048, 4096, dtype=torch.bfloat16),
        torch.zeros(16, 2048, 4096, dtype=torch.bfloat16),
    )
    with wp.experts.Balancer(layers=1, experts=16, slots=16, copy_threads=TORCH_THREADS) as balancer:
        balancer.register(0, "weight", slots=own, experts=host)
        balancer.start()
        bench.compare(
            "rewrite 16 slots of 17 MB",
            call(balancer.refresh),
            {"`Tensor.copy_`": call(lambda: own.copy_(host))},
        )


SUITES: list[Callable[[Bench], None]] = [expert_plans, expert_runtime]
