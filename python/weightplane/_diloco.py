"""DiLoCo: ranks train alone, and every so often take one outer step together."""

from collections.abc import Mapping
from typing import Any

from . import _weights
from ._average import diff, load_into
from ._errors import GroupError, UsageError
from ._group import Group
from ._memory import _are_its_own
from ._outer import OuterOptimizer, buffers_of


class DiLoCo:
    """Wraps a torch optimizer. All ranks start from the weights of rank 0.

    If a rank is lost in a round, the survivors shrink `group`, redo the round and go on.

    Args:
        every: The inner steps in a round.
        group: The ranks; by default those that the launcher started.
        lr, momentum: Those of the outer Nesterov step.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        *,
        every: int,
        group: Group | None = None,
        lr: float = 0.7,
        momentum: float = 0.9,
    ) -> None:
        if every < 1:
            raise UsageError(f"a round needs at least one step, not {every}")
        self.model, self.optimizer, self.every = model, optimizer, every
        self.outer = OuterOptimizer("nesterov", lr=lr, momentum=momentum, buffers=buffers_of(model))
        self.group = group or Group.from_env()
        self._steps = 0
        state = _weights.flat(model)
        for tensor in state.values():
            self.group.broadcast(tensor)
        if not _are_its_own(model, state):
            load_into(model, state)
        # Parameters that are not trained never differ, and may be most of the model.
        frozen = {
            each.data_ptr(): each for each in model.parameters() if each.numel() and not each.requires_grad
        }
        self._frozen = {
            name: frozen[each.data_ptr()] for name, each in state.items() if each.data_ptr() in frozen
        }
        self._shared = {name: each.clone() for name, each in state.items() if name not in self._frozen}

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Take an inner step, and end the round if it is due."""
        loss = self.optimizer.step(*args, **kwargs)
        self._steps += 1
        if self._steps >= self.every:
            self.sync()
        return loss

    def sync(self) -> None:
        """End the round now. Every rank must."""
        # What was unfrozen in this round has no shared copy to step from, so it joins as its plain mean.
        thawed = {
            name: each.new_zeros(each.shape) for name, each in self._frozen.items() if each.requires_grad
        }
        while (mean := self._try_to_average(self._shared | thawed)) is None:
            pass
        joining = {name: mean.pop(name) for name in thawed}
        self._shared = self.outer.step(self._shared, mean, diff=True)
        outer = self.outer.state_dict()
        for name, values in joining.items():
            self._shared[name] = values.to(self._frozen.pop(name).dtype)
            outer["first"][name] = values.new_zeros(values.shape)
        self.outer.load_state_dict(outer)
        load_into(self.model, self._shared, strict=False)
        self._steps = 0

    def _try_to_average(self, shared: dict[str, Any]) -> dict[str, Any] | None:
        import torch

        update, kinds = diff(self.model, shared), dict[Any, list[str]]()
        for name, tensor in update.items():
            kinds.setdefault(tensor.dtype, []).append(name)
        joined = {dtype: torch.cat([update[name].flatten() for name in kinds[dtype]]) for dtype in kinds}
        last = self.group.completed + len(joined)
        try:
            for dtype, values in joined.items():
                self.group.all_reduce(values, "max" if dtype == torch.int64 else "mean")
            # Whoever passes this knows that all have the mean. So none goes on with it while others redo it.
            self.group.barrier()
        except GroupError:
            self.group = self.group.shrink()
            if self.group.completed < last:
                return None
        for dtype, names in kinds.items():
            parts = joined[dtype].split_with_sizes([update[name].numel() for name in names])
            update |= {name: part.view(update[name].shape) for name, part in zip(names, parts, strict=True)}
        return update

    def state_dict(self) -> dict[str, Any]:
        """What all ranks share. The model and the inner optimizer are saved beside it."""
        return {"shared": dict(self._shared), "outer": self.outer.state_dict(), "steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_into(self._shared, state["shared"])
        self.outer.load_state_dict(state["outer"])
        self._steps = state["steps"]
