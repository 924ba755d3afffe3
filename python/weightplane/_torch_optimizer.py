"""Gives an optimizer, fresh or not, its saved state."""

from collections.abc import Sequence
from typing import Any

import torch

from ._errors import MismatchError
from ._state import Keys
from ._torch_state import new_tensor

# Moments that have a value for each element of their parameter. Others may be factored or packed.
_ELEMENTWISE = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "sum", "square_avg"}


class SavedOptimizer:
    """Matches `optimizer` with the saved one, whose `groups` are given if they are to be restored."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, name: str, groups: list[dict[str, Any]] | None
    ) -> None:
        self._optimizer, self._name = optimizer, name
        own = optimizer.state_dict()["param_groups"]
        if groups is not None:
            self._check(own, groups)
        # DCP turns the numbers into text, and `get_state_dict` puts names in their place.
        numbers = [str(number) for group in groups or own for number in group["params"]]
        self._parameters = dict(
            zip(numbers, (each for group in optimizer.param_groups for each in group["params"]), strict=True)
        )

    def target(self, path: Keys, dtype_name: str, shape: Sequence[int], existing: Any) -> Any:
        """A tensor to fill. A moment is shaped and sharded as its parameter; another shape is refused."""
        new = new_tensor(dtype_name, shape)
        if path[0] != "state" or len(path) < 3:
            return new
        parameter = self._parameters.get(str(path[1]))
        if parameter is None:
            raise MismatchError(
                f"the saved optimizer {self._name!r} has state for {path[1]!r}, which is no parameter"
            )
        if path[-1] not in _ELEMENTWISE and (not shape or list(shape) != list(parameter.shape)):
            return new
        is_reusable = isinstance(existing, torch.Tensor) and (existing.dtype, existing.shape) == (
            new.dtype,
            parameter.shape,
        )
        return existing if is_reusable else torch.empty_like(parameter, dtype=new.dtype)

    def load(self, saved: dict[str, Any]) -> None:
        groups = [
            group | {"params": [str(number) for number in group["params"]]} for group in saved["param_groups"]
        ]
        state = {str(number): moments for number, moments in saved.get("state", {}).items()}
        numbers = {name: number for number, name in enumerate(self._parameters)}
        groups = [group | {"params": [numbers[name] for name in group["params"]]} for group in groups]
        self._optimizer.load_state_dict(
            saved | {"param_groups": groups, "state": {numbers[name]: state[name] for name in state}}
        )
        # torch casts moments to their parameters' dtype, which would round those that were kept wider.
        for name, moments in state.items():
            own = self._optimizer.state[self._parameters[name]]
            own |= {
                key: it.to(own[key].device)
                for key, it in moments.items()
                if isinstance(it, torch.Tensor) and it.ndim and it.dtype != own[key].dtype
            }

    def _check(self, own: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
        sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (own, groups))
        if sizes != saved_sizes:
            raise MismatchError(
                f"optimizer {self._name!r} has groups of {sizes} parameters; the saved one had {saved_sizes}"
            )
        # Releases of torch add switches, but another optimizer has other numbers.
        numeric = {
            key for key, value in self._optimizer.defaults.items() if type(value) in (int, float, tuple)
        }
        for group, saved in zip(own, groups, strict=True):
            if lacking := numeric - set(saved):
                raise MismatchError(
                    f"the saved optimizer {self._name!r} is of another kind: it has no {sorted(lacking)}"
                )
            if "param_names" in group and group["param_names"] != saved.get(
                "param_names", group["param_names"]
            ):
                raise MismatchError(
                    f"optimizer {self._name!r} has other parameters than the saved one, or another order"
                )
