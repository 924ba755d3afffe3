"""Expert parallelism with balancing, for the MoE models of transformers 5."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from .._errors import MismatchError, UnsupportedError, UsageError
from .._group import Group
from ._balancer import Balancer
from ._sharing import share
from ._torch_gradients import UpdatesAtSteps, guard, travel
from ._torch_weights import keep_in_state, load_share, pool


class BalancedExperts(torch.nn.Module):
    """Sends each token to the ranks that hold its experts' slots, and sums what comes back.

    `local(hidden, slot, weight)` runs this rank's slots, as transformers' experts modules do.
    """

    def __init__(self, local: torch.nn.Module, balancer: Balancer, layer: int, group: Any = None) -> None:
        super().__init__()
        self.local, self.balancer, self.layer, self.group = local, balancer, layer, group

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        balancer, (tokens, top_k) = self.balancer, top_k_index.shape
        with balancer.layer(self.layer):
            slots, order = balancer.route(self.layer, top_k_index).flatten().long().sort(stable=True)
            # Picks that are no expert's number sort last, and are sent nowhere.
            counts = torch.bincount(slots // balancer.local_slots, minlength=balancer.ranks + 1)[:-1]
            ones = [1] * balancer.ranks
            sent, received = counts.tolist(), self._exchange(counts, ones, ones).tolist()
            slots, order = slots[: sum(sent)], order[: sum(sent)]
            rows = travel(hidden_states[order // top_k], self._exchange, sent, received)
            own = self._exchange(slots % balancer.local_slots, sent, received)[:, None]
            if len(rows):
                rows = self.local(rows, own, torch.ones_like(own, dtype=top_k_weights.dtype))
            guard(rows, balancer, self.layer)
        results = hidden_states.new_zeros(tokens * top_k, hidden_states.shape[-1])
        results[order] = travel(rows, self._exchange, received, sent)
        weighted = results.view(tokens, top_k, results.shape[-1]) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)

    def _exchange(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        if self.balancer.ranks == 1:
            return rows
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        if isinstance(self.group, Group):
            self.group.all_to_all(rows, arrived, send_rows=sent, receive_rows=received)
        else:
            dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self.group)
        return arrived


def balance(
    model: torch.nn.Module,
    *,
    slots: int,
    host: Callable[[str], Mapping[str, Any]] | None = None,
    weights: Mapping[str, torch.Tensor] | None = None,
    group: Any = None,
    **settings: Any,
) -> Balancer:
    """Spread the experts of `model` over `slots` on the ranks of `group`, and keep them balanced.

    All ranks call it, and then run the model equally often, each on its own tokens. A call of the model
    is one iteration, unless it is made inside `balancer.iteration(...)`. `settings` are `Balancer`'s.

    `host(path)` gives the weights of the experts module at `path`, by parameter name, such as tensors
    mapped from the model's files. Without it, the model's own go to memory that the ranks share.

    `weights` is this rank's share of the model, as `wp.load(model, ep=ranks, rank=rank)` gives it. It is
    loaded into `model`, and the ranks pool their experts.

    The experts are frozen, and the rest may be trained. Experts then move when an optimizer steps.
    """
    if host and weights is not None:
        raise UsageError("host and weights both say where the experts come from; give one of them")
    found = {path: module for path, module in model.named_modules() if path and _stacked(module)}
    if not found:
        raise UnsupportedError("the model has no module with num_experts and stacked parameters for them")
    if len(sizes := {len(each) for module in found.values() for each in _stacked(module).values()}) > 1:
        raise MismatchError(f"the layers must have equally many experts, not {sorted(sizes)}")
    [experts] = sizes
    balancer = Balancer(layers=len(found), experts=experts, slots=slots, group=group, **settings)
    balanced = {path: BalancedExperts(found[path], balancer, at, group) for at, path in enumerate(found)}
    if weights is not None:
        load_share(model, weights, [f"{path}.{name}" for path in found for name in _stacked(found[path])])
    own, hosted = {}, {}
    for layer, (path, module) in enumerate(found.items()):
        stacked = _stacked(module)
        whole = (
            stacked
            if weights is None
            else pool(weights, path, stacked, balanced[path]._exchange, balancer.ranks)
        )
        hosted[path] = given = host(path) if host else _shared(whole, balancer.ranks, group)
        if sorted(given) != sorted(stacked):
            raise MismatchError(f"{path} has the weights {sorted(stacked)}, but host gave {sorted(given)}")
        own[path] = {
            name: each.new_zeros(balancer.local_slots, *each.shape[1:]) for name, each in stacked.items()
        }
        for name, tensor in own[path].items():
            balancer.register(layer, name, slots=tensor, experts=given[name])
    balancer.start()

    # Nothing can fail from here on, so a model is rebuilt wholly or not at all.
    for layer, (path, module) in enumerate(found.items()):
        for name, tensor in own[path].items():
            # DDP would give every rank the first one's slots, if they were parameters or buffers.
            delattr(module, name)
            setattr(module, name, tensor)
        vars(module)["num_experts"] = balancer.local_slots
        model.set_submodule(path, balanced[path])
        keep_in_state(balanced[path], hosted[path], balancer, layer)
    _count_calls(model, balancer)
    return balancer


def _stacked(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The weights of an experts module, scales and biases too. A router's are only a matrix."""
    experts = getattr(module, "num_experts", None)
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    stacked = {name: tensor.detach() for name, tensor in tensors if tensor.shape[:1] == (experts,)}
    return stacked if any(tensor.ndim > 2 for tensor in stacked.values()) else {}


def _shared(stacked: dict[str, torch.Tensor], ranks: int, group: Any) -> Mapping[str, Any]:
    if ranks == 1:
        return {name: each.cpu().pin_memory() if each.is_cuda else each for name, each in stacked.items()}
    # Shared in one piece, they stay stacked, and a state dict needs no copy of them.
    return {name: whole for name, [whole] in share(1, lambda _: stacked, group=group).items()}


def _count_calls(model: torch.nn.Module, balancer: Balancer) -> None:
    opened, has_routed = None, False
    steps = UpdatesAtSteps(balancer)

    def is_ours() -> bool:
        return balancer.is_running and opened == balancer.next_iteration - 1

    def begin(*_: object) -> None:
        nonlocal opened, has_routed
        # A call that failed has left its iteration open. If that was before any exchange, the other
        # ranks may still be waiting in it, so it goes on.
        if has_routed:
            end()
        if not balancer.is_running:
            opened, has_routed = balancer.begin(updates=not steps.defers(model)), False

    def route(*_: object) -> None:
        nonlocal has_routed
        has_routed = True

    def end(*_: object) -> None:
        if is_ours():
            balancer.end()

    model.register_forward_pre_hook(begin)
    model.register_forward_hook(end)
    for module in model.modules():
        if isinstance(module, BalancedExperts):
            module.register_forward_pre_hook(route)
