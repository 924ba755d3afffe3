"""The planner, and the replay of a trace through it."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from .. import _native, _options
from .._errors import UsageError
from .._options import Path, Size
from . import _arguments, _placement
from ._placement import Placement


def plan(
    loads: Any,
    *,
    gpus: int,
    slots: int,
    nodes: int | None = None,
    groups: int | None = None,
    dead: Iterable[int] = (),
    current: Any = None,
    tolerance: float | None = None,
    budget: int | None = None,
    noise: float | None = None,
    first_layer: int | None = None,
) -> Placement:
    """Give every expert one or more of a layer's `slots`, so that the hottest GPU has little to do.

    `loads` is `[layers, experts]`, or `[steps, layers, experts]` to be summed, or a file. With `nodes`
    and `groups`, each group of experts is kept on one node. `dead` GPUs get nothing.

    Given `current`, a `Placement`, its slots or a file, the plan copies as few experts as it can to bring
    each layer within `tolerance` of a plan from scratch (0.01 is 1%), and at most `budget` in all.
    With neither, it comes within 0.8% of the engines' own planner, and leaves alone what the sampling
    `noise` of whole-numbered loads explains.
    """
    if budget is not None and current is None:
        raise UsageError("budget limits the copies from a placement; give current too, or leave budget out")
    options = {
        "cluster": _arguments.cluster(gpus, slots, nodes, groups, dead),
        "tolerance": _arguments.real("tolerance", tolerance),
        "budget": None if budget is None else _arguments.whole("budget", budget),
        "noise": _arguments.real("noise", noise),
    }
    framework = _arguments.framework_of(loads)
    given = _arguments.loads(loads, first_layer), _placement.lend(current)
    return _placement.adopt(_native.experts.plan(*given, options, _arguments.like(framework)), framework)


def imbalance(loads: Any, placement: Any, *, gpus: int, dead: Iterable[int] = ()) -> float:
    """The top GPU load over the mean, averaged over layers, that any `placement` has under `loads`."""
    cluster = _arguments.cluster(gpus, 0, None, None, dead)
    return _native.experts.imbalance(_arguments.loads(loads), _placement.lend(placement), cluster)


def read_loads(path: Path | Sequence[Path], *, framework: Literal["numpy", "torch"] = "numpy") -> Any:
    """float64 `[steps, layers, experts]` from JSON, `.npy`, or what SGLang or TensorRT-LLM recorded."""
    return _arguments.adopt(
        _native.experts.read_loads(_arguments.loads(path), _arguments.like(framework)), framework
    )


def replay(
    trace: Any,
    *,
    gpus: int,
    slots: int,
    report: Path | None = None,
    nodes: int | None = None,
    groups: int | None = None,
    dead: Iterable[int] = (),
    current: Any = None,
    decay: float = 0.95,
    updates_per_iteration: int | None = None,
    warmup: int = 0,
    tolerance: float | None = None,
    noise: float | None = None,
    first_layer: int | None = None,
    expert_size: Size | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Run `trace`, `[steps, layers, experts]`, through a balancer's decisions, and write an HTML `report`.

    Every layer is updated in every step, unless `updates_per_iteration` says otherwise. Returns what
    `weightplane experts replay --json` prints.
    """
    updates = sys.maxsize if updates_per_iteration is None else updates_per_iteration
    options = {
        "cluster": _arguments.cluster(gpus, slots, nodes, groups, dead),
        "policy": _arguments.policy(decay, updates, warmup, tolerance, noise),
    }
    given = _arguments.loads(trace, first_layer), _placement.lend(current)
    return _native.experts.replay(*given, options, _options.size(expert_size), _options.path(report), force)
