"""Optimizers for the server of a federated job, and for DiLoCo."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from . import _native, _weights
from ._errors import MismatchError
from ._memory import _lend, _like
from ._weights import Given, Weights


class OuterOptimizer:
    """Steps the global weights along the clients' mean diff. Settings default to Flower's, or DiLoCo's.

    It has `state_dict` and `load_state_dict`, so a checkpoint takes it as it is.

    Args:
        momentum, beta2: The decay of the first and second moments.
        buffers: The names of the floats that are averaged and not stepped, besides integers, a module's
            buffers and the statistics of normalisation layers.
    """

    def __init__(
        self,
        method: Literal["fedavgm", "fedadam", "fedyogi", "fedadagrad", "nesterov"],
        *,
        lr: float | None = None,
        momentum: float | None = None,
        beta2: float | None = None,
        tau: float | None = None,
        buffers: Iterable[str] | None = None,
    ) -> None:
        self._settings = {"method": method, "lr": lr, "momentum": momentum, "beta2": beta2, "tau": tau}
        self._buffers = None if buffers is None else list(buffers)
        _native.average.check_optimizer(self._settings)
        #: The steps made so far.
        self.round = 0
        self._first: dict[str, Any] = {}
        self._second: dict[str, Any] = {}

    def step(self, weights: Weights, average: Weights, *, diff: bool = False) -> dict[str, Any]:
        """Return the new global weights. `average` is the clients' mean, as weights or with `diff` as a diff.

        Neither input is changed, nor on an error is the optimizer.
        """
        own, mean = Given.of(weights), Given.of(average)
        found = buffers_of(weights)
        buffers = self._buffers if found is None else found + (self._buffers or [])
        framework = _weights.framework_of([own, mean])
        moments = (self.round, _lend(self._first, writable=False), _lend(self._second, writable=False))
        results = _native.average.step(
            self._settings | {"buffers": buffers},
            own.native,
            (mean.native, diff),
            moments,
            _like(framework, _weights.device_of([own, mean], framework)),
        )
        stepped, self._first, self._second = [_weights.adopt(each, framework) for each in results]
        self.round += 1
        return _weights.in_order(stepped, own)

    def state_dict(self) -> dict[str, Any]:
        method, first, second = self._settings["method"], dict(self._first), dict(self._second)
        return {"method": method, "round": self.round, "first": first, "second": second}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["method"] != self._settings["method"]:
            raise MismatchError(f"the state is that of {state['method']}, not {self._settings['method']}")
        self.round, self._first, self._second = state["round"], dict(state["first"]), dict(state["second"])


def buffers_of(module: Any) -> list[str] | None:
    """What a module's state holds besides its parameters. None for anything else."""
    if not hasattr(module, "named_buffers"):
        return None
    # Wrappers may rename the state, so its tensors are told by where they lie.
    buffers = {buffer.data_ptr() for buffer in module.buffers()}
    names = {name for name, _ in module.named_buffers()}
    state = _weights.flat(module)
    return [
        name
        for name, each in state.items()
        if name in names or (hasattr(each, "data_ptr") and each.data_ptr() in buffers)
    ]
