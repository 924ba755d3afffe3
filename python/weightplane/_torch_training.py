"""Watches which rows of an embedding training changes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ._errors import UsageError

_SPARING = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)
# Lookups are held back until a step shows whether an optimizer has the weight, but not for ever.
_MAX_HELD = 1024


class RowWatch:
    """Passes the changed rows of `embedding` to what `report` returns."""

    def __init__(self, embedding: Any, report: Callable[[], Callable[[torch.Tensor], None] | None]) -> None:
        if not isinstance(embedding, torch.nn.Embedding | torch.nn.EmbeddingBag):
            raise UsageError(f"expected an nn.Embedding or nn.EmbeddingBag, not {type(embedding).__name__}")
        self._embedding, self._report = embedding, report
        # `None` once an optimizer steps it: gradients then say it all, and are the same on every replica.
        self._lookups: list[torch.Tensor] | None = []
        self._handles = [
            embedding.register_forward_hook(self, with_kwargs=True),
            register_optimizer_step_post_hook(self._after_step),
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model is not watched.
        return functools.partial, (_ignore,)

    def __call__(
        self, _module: object, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor
    ) -> None:
        ids = args[0] if args else kwargs["input"]
        ids = ids.values() if ids.is_nested else ids
        # `max_norm` rewrites the rows that are looked up, even in evaluation.
        if self._embedding.max_norm is not None:
            self._touch(ids)
        elif output.requires_grad and self._lookups is not None:
            self._lookups.append(ids.clone())
            if len(self._lookups) > _MAX_HELD:
                self.flush()

    def flush(self) -> None:
        """Report the lookups, since without an optimizer they are all that is known."""
        while self._lookups:
            self._touch(self._lookups.pop())

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _after_step(self, optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
        weight = self._embedding.weight
        group = next(
            (each for each in optimizer.param_groups if any(weight is own for own in each["params"])), None
        )
        if group is None or weight.grad is None:
            return
        self._lookups = None
        if type(optimizer) not in _SPARING or group.get("weight_decay") or group.get("momentum"):
            self._touch(torch.arange(len(weight)))
        else:
            self._touch(weight.grad._indices() if weight.grad.is_sparse else weight.grad.any(dim=1).nonzero())

    def _touch(self, rows: torch.Tensor) -> None:
        if (add := self._report()) is not None:
            add(rows)


def _ignore(*_args: object) -> None:
    return None
