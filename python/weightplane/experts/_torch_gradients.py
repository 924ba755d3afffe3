"""Lets gradients pass through frozen experts that are on other ranks, and move between steps."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._errors import UsageError
from ._balancer import Balancer

Exchange = Callable[[torch.Tensor, list[int], list[int]], torch.Tensor]


class _Travel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, exchange: Exchange, sent: list[int], received: list[int]
    ) -> Any:
        ctx.send_back = lambda gradient: exchange(gradient, received, sent)
        return exchange(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return ctx.send_back(*gradients), None, None, None


def travel(rows: torch.Tensor, exchange: Exchange, sent: list[int], received: list[int]) -> torch.Tensor:
    """`exchange(rows, sent, received)`, whose gradient comes back the way that the rows went."""
    arrived: torch.Tensor = _Travel.apply(rows, exchange, sent, received)
    return arrived


def guard(output: torch.Tensor, balancer: Balancer, layer: int) -> None:
    """Refuse a gradient for `output` once the layer has other experts. torch cannot see slots change."""
    if not output.requires_grad:
        return
    before = balancer._native.row(layer)

    def check(_gradient: torch.Tensor) -> None:
        if balancer._native.row(layer) != before:
            raise UsageError(
                f"the experts of layer {layer} have moved since the forward pass, so its gradients would be "
                "wrong; call model.train() first, and give updates=False to an iteration that you begin"
            )

    output.register_hook(check)  # type: ignore[no-untyped-call]


class UpdatesAtSteps:
    """Puts a training pass's updates off until an optimizer steps, when no backward pass needs the slots."""

    def __init__(self, balancer: Balancer) -> None:
        self._balancer, self._is_due = balancer, False
        # The hook is the whole process's, and must not keep the model alive.
        update = weakref.WeakMethod(self._update)
        handle = register_optimizer_step_pre_hook(lambda *_: (method := update()) and method())
        weakref.finalize(self, handle.remove)

    def defers(self, model: torch.nn.Module) -> bool:
        """Whether the call of `model` that is starting must leave the slots alone."""
        is_training = model.training and torch.is_grad_enabled()
        self._is_due |= is_training
        return is_training

    def _update(self) -> None:
        if self._is_due and not (self._balancer.is_running or self._balancer._is_closed):
            self._is_due = False
            self._balancer.end(self._balancer.begin(statistics=False))
