"""Generated expert loads, and measures of a placement that share no code with the planner."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]


def _ranked(weights: Array, layers: int, random: np.random.Generator) -> Array:
    return random.permuted(np.tile(weights, (layers, 1)), axis=1)


# The popularity of experts, from a generator and the numbers of layers and experts.
KINDS: dict[str, Callable[[np.random.Generator, int, int], Array]] = {
    "lognormal": lambda random, layers, experts: random.lognormal(0, 0.7, (layers, experts)),
    "zipf": lambda random, layers, experts: _ranked(np.arange(1, experts + 1) ** -0.7, layers, random),
    "uniform": lambda random, layers, experts: random.uniform(size=(layers, experts)),
    "spiky": lambda random, layers, experts: (
        random.lognormal(0, 0.3, (layers, experts))
        * _ranked(np.where(np.arange(experts) < 4, 20.0, 1.0), layers, random)
    ),
}


def drifting(base: Array, windows: int, seed: int = 0, picks: float = 2e7) -> list[Array]:
    """Counts that wander about `base`. About 5% of the load shifts from each window to the next."""
    random, offsets, counts = np.random.default_rng(seed), np.zeros(base.shape), []
    for _ in range(windows):
        popularity = base * np.exp(offsets)
        counts.append(random.poisson(popularity / popularity.sum(1, keepdims=True) * picks))
        offsets = 0.97 * offsets + random.normal(0, 0.125, base.shape)
    return counts


def generated(kind: str, layers: int, experts: int, windows: int, seed: int = 0) -> list[Array]:
    return drifting(KINDS[kind](np.random.default_rng(seed), layers, experts), windows, seed + 1)


def gpu_loads(slots: Any, loads: Array, gpus: int) -> Array:
    """`[layers, gpus]`, with an expert's load split evenly over its replicas. Empty slots have none."""
    slots, totals = np.asarray(slots), []
    for row, load in zip(slots, loads, strict=True):
        replicas = np.bincount(row[row >= 0], minlength=len(load))
        totals.append(np.where(row >= 0, load[row] / replicas[row], 0).reshape(gpus, -1).sum(1))
    return np.stack(totals)


def imbalance(slots: Any, loads: Array, gpus: int) -> float:
    totals = gpu_loads(slots, loads, gpus)
    return float((totals.max(1) / totals.mean(1)).mean())


def copied(old: Any, new: Any, gpus: int) -> float:
    """The share of slots whose expert was not on their GPU before."""
    old, new = (np.asarray(each).reshape(len(each), gpus, -1) for each in (old, new))
    return float(1 - (new[..., None] == old[:, :, None]).any(-1).mean())


def twins(slots: Any, gpus: int) -> int:
    """How often a GPU holds an expert again."""
    held = np.sort(np.asarray(slots).reshape(len(slots), gpus, -1))
    return int(((held[..., 1:] == held[..., :-1]) & (held[..., 1:] >= 0)).sum())
