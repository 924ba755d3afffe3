"""An aggregator for NVFlare's FedAvg workflow."""

import logging
import re
import threading
from typing import Any, NamedTuple

from nvflare.app_common.abstract.fl_model import FLModel, MetaKey, ParamsType
from nvflare.app_common.aggregators.model_aggregator import ModelAggregator as Base

from . import _weights
from ._average import Aggregator
from ._errors import Error, MismatchError, UsageError


class _Camp(NamedTuple):
    """The clients whose results have one layout."""

    total: Aggregator
    kind: ParamsType | None
    names: list[str]
    metrics: dict[str, list[tuple[float, float]]]


def _layout(tensors: dict[str, Any]) -> frozenset[object]:
    return frozenset(
        (name, tuple(getattr(each, "shape", ())), str(getattr(each, "dtype", "")).removeprefix("torch."))
        for name, each in _weights.flat(tensors).items()
    )


class ModelAggregator(Base):  # type: ignore[misc]
    """The mean of the clients' weights or diffs, each weighted by its steps in the round.

    A client that is refused is logged and left out of the round. So are those whose tensors have other
    names, shapes or dtypes than most have; a tie is an error.

    Args:
        aggregation_weights: Factors for the weights of clients, by name.
        exclude_vars: A regular expression for the tensors to leave out.
        clip: Scale down each diff to at most this L2 norm. Clients must then send diffs.
    """

    def __init__(
        self,
        aggregation_weights: dict[str, float] | None = None,
        exclude_vars: str | None = None,
        clip: float | None = None,
    ) -> None:
        super().__init__()
        # NVFlare rebuilds a job from the attributes that are named as the arguments are.
        self.aggregation_weights, self.exclude_vars, self.clip = aggregation_weights, exclude_vars, clip
        self._lock = threading.Lock()
        self.reset_stats()

    def reset_stats(self) -> None:
        # The global model is not known here, and whoever comes first must not decide what is sound.
        self._camps: dict[object, _Camp] = {}

    def accept_model(self, model: FLModel) -> bool:
        meta = model.meta or {}
        name, steps = meta.get("client_name"), meta.get(MetaKey.NUM_STEPS_CURRENT_ROUND)
        tensors = {
            key: value.materialize() if hasattr(value, "materialize") else value
            for key, value in (model.params or {}).items()
            if not (self.exclude_vars and re.search(self.exclude_vars, key))
        }
        with self._lock:
            try:
                weight = float(1 if steps is None else steps) * (self.aggregation_weights or {}).get(
                    str(name), 1
                )
                form = (model.params_type, _layout(tensors))
                camp = self._camps.get(form) or _Camp(Aggregator(clip=self.clip), model.params_type, [], {})
                camp.total.add(tensors, weight, diff=model.params_type == ParamsType.DIFF, name=name)
            except (Error, TypeError, ValueError) as error:
                logging.getLogger("weightplane").error(f"left out the result of {name}: {error}")
                return False
            self._camps[form] = camp
            camp.names.append(str(name))
            for key, value in (model.metrics or {}).items():
                if weight and isinstance(value, int | float):
                    camp.metrics.setdefault(key, []).append((weight, value))
        return True

    def aggregate_model(self) -> Any:
        with self._lock:
            if not self._camps:
                raise UsageError("no client's result was accepted in this round")
            most, *others = sorted(self._camps.values(), key=lambda camp: -len(camp.names))
            for camp in others:
                fault = (
                    f"{camp.names} sent other names, shapes, dtypes or another params_type than {most.names}"
                )
                if len(camp.names) == len(most.names):
                    raise MismatchError(fault)
                logging.getLogger("weightplane").error(f"left out results: {fault}")
            metrics = {
                key: sum(weight * value for weight, value in pairs) / sum(weight for weight, _ in pairs)
                for key, pairs in most.metrics.items()
            }
            meta = {"nr_aggregated": most.total.clients}
            result = FLModel(
                params=most.total.result(), params_type=most.kind, metrics=metrics or None, meta=meta
            )
            self.reset_stats()
        return result
