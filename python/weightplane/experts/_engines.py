"""What the plug-ins for vLLM and SGLang share."""

from collections.abc import Iterable

import torch

from ._planner import plan


def replan(
    loads: torch.Tensor,
    current: torch.Tensor | None,
    *,
    gpus: int,
    slots: int,
    nodes: int,
    groups: int | None,
    dead: Iterable[int] = (),
    tolerance: float | None = None,
    budget: int | None = None,
) -> torch.Tensor:
    # Once an engine has added or removed GPUs, its old map no longer says what is where.
    usable = current.cpu() if current is not None and current.shape == (loads.shape[-2], slots) else None
    is_grouped = bool(groups and nodes > 1 and groups % nodes == 0)
    placement = plan(
        loads.cpu(),
        gpus=gpus,
        slots=slots,
        nodes=nodes if is_grouped else None,
        groups=groups if is_grouped else None,
        dead=dead,
        current=usable,
        tolerance=tolerance,
        budget=None if usable is None else budget,
    )
    return torch.asarray(placement.slots)
