"""The planner in place of SGLang 1.0's `rebalance_experts`."""

import sys
from typing import Any

import torch

from ._engines import replan
from ._table import Table

_HOOKED = "sglang.srt.eplb.eplb_algorithms.rebalance_experts"


def rebalance_experts(
    tokens_per_expert: torch.Tensor,
    num_physical_experts: int,
    num_local_physical_experts: int,
    num_groups: int | None,
    num_nodes: int,
    algorithm: Any,
    *,
    current: torch.Tensor | None = None,
    active_ranks: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The expert in each slot, the slots of each expert padded with -1, and their numbers.

    `algorithm` says only whether groups are kept on nodes, and whether dead ranks are left out. The
    `current` map and the `active_ranks` are the running engine's unless they are given.
    """
    if active_ranks is None and algorithm.name.startswith("elasticity_aware"):
        active_ranks = _engine_ranks()
    gpus = num_physical_experts // num_local_physical_experts
    flags = [] if active_ranks is None else active_ranks.tolist()[:gpus]
    slots = replan(
        tokens_per_expert,
        _engine_map() if current is None else current,
        gpus=gpus,
        slots=num_physical_experts,
        nodes=num_nodes,
        groups=num_groups if algorithm.name.endswith("hierarchical") else None,
        dead=[rank for rank, is_active in enumerate(flags) if not is_active],
    )
    tables = [Table(row, tokens_per_expert.shape[-1]) for row in slots]
    counts = torch.stack([table.counts for table in tables]).long()
    is_replica = torch.arange(int(counts.max()), device="cpu") < counts[..., None]
    replicas = torch.full(is_replica.shape, -1, device="cpu")
    replicas[is_replica] = torch.cat([table.slots for table in tables]).long()
    # SGLang gathers by this map, so its own planner too writes 0 for the slots of dead ranks.
    return slots.clamp(min=0), replicas, counts


def _engine_map() -> torch.Tensor | None:
    """SGLang does not pass its placement to the planner. It has none before this module is loaded."""
    locations = sys.modules.get("sglang.srt.eplb.expert_location")
    metadata = locations.get_global_expert_location_metadata() if locations else None
    return None if metadata is None else torch.asarray(metadata.physical_to_logical_map_cpu)


def _engine_ranks() -> torch.Tensor | None:
    from sglang.srt.elastic_ep.elastic_ep import ElasticEPStateManager

    state = ElasticEPStateManager.instance()
    return None if state is None else torch.asarray(state.active_ranks)


def install() -> None:
    """Register the hook. SGLang applies it once it has loaded all plug-ins."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(_HOOKED, rebalance_experts, HookType.REPLACE)
