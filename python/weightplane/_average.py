"""Diffs and averages of weights, and loading them into a model."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

from . import _native, _options, _weights
from ._errors import UsageError
from ._memory import HasStateDict, _as_dict, _hand_back, _lend, _like, load
from ._options import Path, Size
from ._weights import Framework, Given, Weights


class Output(TypedDict, total=False):
    """With `output`, the result is written there in a fixed amount of memory, and a report is returned."""

    output: Path
    force: bool
    max_shard_size: Size
    #: Where the weights are in nested files.
    key: str
    #: The kind of tensor to return, if not that of the inputs.
    framework: Framework


def _derive(name: str, models: Iterable[Weights], settings: dict[str, Any], to: Output) -> dict[str, Any]:
    if unknown := to.keys() - Output.__annotations__.keys():
        raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")
    inputs, output = [Given.of(model) for model in models], _options.path(to.get("output"))
    write = {"force": to.get("force", False), "max_shard_size": _options.size(to.get("max_shard_size"))}
    options = settings | {"open": {"key": to.get("key")}, "output": output, "write": write}
    framework = _weights.framework_of(inputs, to.get("framework"))
    like = _like(framework, _weights.device_of(inputs, framework)) if output is None else None
    result: dict[str, Any] = _native.average.derive(name, [each.native for each in inputs], like, options)
    return _weights.in_order(_weights.adopt(result, framework), inputs[0]) if output is None else result


def average(
    models: Iterable[Weights],
    weights: Iterable[float] | None = None,
    rule: Literal["mean", "median", "trimmed"] = "mean",
    *,
    trim: float | None = None,
    partial: bool = False,
    **to: Unpack[Output],
) -> dict[str, Any]:
    """Average `models`, each a dict of tensors, a module or a MODEL, and keep their dtypes.

    Floats are summed in f64 and rounded once. Integers and booleans take their maximum.

    Args:
        weights: One for each model, for the mean. They need not add up to 1.
        trim: The share of the models that the trimmed mean drops at each end; 0.2 by default.
        partial: Let models lack tensors, and average each over those that have it.
    """
    if isinstance(models, str | os.PathLike | Mapping):
        raise UsageError("give a list of models to average")
    shares = None if weights is None else [float(each) for each in weights]
    settings = {"weights": shares, "rule": rule, "trim": trim, "partial": partial}
    return _derive("average", models, {"average": settings}, to)


def diff(local: Weights, reference: Weights, *, strict: bool = True, **to: Unpack[Output]) -> dict[str, Any]:
    """`local` minus `reference`, for each tensor of `reference`, or unless `strict` for those that both have.

    Floats give f32, or f64 if either is. Integers and booleans give int64, exactly.
    """
    return _derive("diff", [local, reference], {"fill": {"strict": strict}}, to)


def add_diff(
    reference: Weights, diff: Weights, *, strict: bool = True, **to: Unpack[Output]
) -> dict[str, Any]:
    """`reference` plus `diff`, in the dtypes of `reference`. Unless `strict`, their names may differ."""
    return _derive("add_diff", [reference, diff], {"fill": {"strict": strict}}, to)


class Loaded(NamedTuple):
    """The targets that were filled, the weights that have no target, and the targets that have no weights."""

    loaded: list[str]
    skipped: list[str]
    missing: list[str]


def load_into(
    target: Mapping[str, Any] | HasStateDict,
    weights: Weights,
    *,
    strict: bool = True,
    cast: bool = False,
    key: str | None = None,
) -> Loaded:
    """Copy `weights` into the tensors of a module or a state dict. On an error nothing has changed.

    Nested dicts on either side are matched by names such as `outer.inner`. A tensor of one axis takes the
    shape of its target.

    Args:
        strict: Whether a name that only one side has is an error. No match at all always is.
        cast: Round floats to their target's dtype, and take integers from any type that holds them.
        key: Where the weights are in a nested file.
    """
    state = _as_dict(target)
    targets = _weights.flat(state)
    options = {"fill": {"strict": strict, "cast": cast}, "open": {"key": key}}
    report = _native.average.load_into(_lend(targets, writable=True), Given.of(weights).native, options)
    _hand_back(target, state, targets)
    return Loaded(**report)


class Aggregator:
    """The weighted mean of clients that come one at a time, in 8 bytes for each element of the model.

    Args:
        reference: The model that clients started from, which must be left alone meanwhile. It is needed to
            mix weights and diffs, to clip weights, and for `partial`.
        clip: Scale down each client's diff to at most this L2 norm.
        partial: Let clients lack tensors, and average each over those that sent it.
        framework: The kind of tensor to return, if not that of the inputs.
    """

    def __init__(
        self,
        reference: Weights | None = None,
        *,
        clip: float | None = None,
        partial: bool = False,
        framework: Framework | None = None,
    ) -> None:
        if isinstance(reference, str | os.PathLike):
            reference = load(reference, framework=framework or "torch")
        self._framework, self._names = framework, list[str]()
        self._device: object = None
        given = None if reference is None else self._note(Given.of(reference))
        self._native = _native.average.Aggregator(given and given.native, {"clip": clip, "partial": partial})

    def _note(self, given: Given) -> Given:
        self._framework = self._framework or given.framework
        self._device = self._device or (given.device if given.framework else None)
        self._names = self._names or (list(given.native[0]) if isinstance(given.native, tuple) else [])
        return given

    def add(
        self,
        client: Weights,
        weight: float = 1.0,
        *,
        diff: bool = False,
        name: str | None = None,
        key: str | None = None,
    ) -> float | None:
        """Add a client's weights, or its diff. One that is refused leaves no trace.

        Returns the norm of its diff before clipping, if that is known. `name` is for messages.
        """
        given, name = Given.of(client), f"client {self.clients if name is None else name}"
        norm = self._native.add(given.native, name, diff, float(weight), {"open": {"key": key}})
        self._note(given)
        return norm

    def result(self, *, diff: bool | None = None) -> dict[str, Any]:
        """The mean so far: as the clients came, or with a reference as weights, unless `diff` is set."""
        framework = self._framework or "torch"
        like = _like(framework, self._device if self._device and framework == "torch" else "cpu")
        tensors = _weights.adopt(self._native.result(diff, like), framework)
        return {name: tensors[name] for name in self._names if name in tensors} | tensors

    @property
    def clients(self) -> int:
        """The number of clients that have been added."""
        return self._native.clients()

    def reset(self) -> None:
        """Forget all clients."""
        self._native.reset()
