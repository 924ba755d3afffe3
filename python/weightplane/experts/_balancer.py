"""The balancer of a running model."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, cast

from .. import _native
from .._errors import UsageError
from .._memory import _device_of, _lend
from . import _arguments, _placement
from ._arguments import whole
from ._group import Ranks
from ._placement import Placement
from ._table import Table

if TYPE_CHECKING:
    from .. import _native_experts


class Balancer:
    """One rank's part in keeping the experts of a running model balanced. Each rank is one GPU.

        balancer = wp.experts.Balancer(layers=24, experts=32, slots=40)
        balancer.register(0, "down", slots=own_slots, experts=host_copy)   # for each layer and name
        balancer.start()
        with balancer.iteration():
            with balancer.layer(0):
                slots = balancer.route(0, picks)   # the slots may be read in here

    `slots` counts those of one layer on all ranks. `group` is a torch process group or a `wp.Group`, and
    by default torch's own if it is up. It is used only in `start` and at the end of an iteration, on the
    calling thread. All ranks must give the same settings.
    """

    def __init__(
        self,
        *,
        layers: int,
        experts: int,
        slots: int,
        group: Any = None,
        nodes: int | None = None,
        groups: int | None = None,
        dead: Iterable[int] = (),
        initial: Any = None,
        decay: float = 0.95,
        updates_per_iteration: int = 1,
        warmup: int = 0,
        tolerance: float | None = None,
        noise: float | None = None,
        offset_by_rank: bool = True,
        copy_threads: int | None = None,
        timeout: float = 300,
    ) -> None:
        self._ranks = Ranks(group)
        options = {
            "layers": whole("layers", layers),
            "experts": whole("experts", experts),
            "cluster": _arguments.cluster(self._ranks.size, slots, nodes, groups, dead),
            "policy": _arguments.policy(decay, updates_per_iteration, warmup, tolerance, noise),
            "offset_by_rank": bool(offset_by_rank),
            "rank": self._ranks.rank,
            "copy_threads": None if copy_threads is None else whole("copy_threads", copy_threads),
            "timeout": _arguments.real("timeout", timeout),
        }
        native = _native.experts.Balancer(options, _placement.lend(initial))
        self._native = cast("_native_experts.Balancer", _OneAtATime(native))
        self._experts, self._is_closed = experts, False
        self._framework = _arguments.framework_of(None)
        self._device: object = "cpu"
        self.rank, self.ranks = self._ranks.rank, self._ranks.size
        self.local_slots = slots // self.ranks
        """Slot `s` is the local slot `s % local_slots` of rank `s // local_slots`."""

    def register(self, layer: int, name: str, *, slots: Any = None, experts: Any = None) -> None:
        """Give the weight `name` of this rank's `slots`, and of the host copy of all `experts`.

        Each is a stacked tensor, a list, or a dict by index that holds only some. Tensors may have any
        strides, and are used in place. All names of a layer move together. Slots may be on one GPU; pin
        the host copy for those.
        """
        for given, are_slots in ((slots, True), (experts, False)):
            if given is not None:
                indexed = _indexed(name, given)
                indices = [whole("an index", index) for index in indexed]
                self._native.register(
                    whole("layer", layer), name, are_slots, indices, _lent(name, indexed, are_slots)
                )
                first = next(iter(indexed.values()), None)
                self._framework = _arguments.framework_of(first)
                if are_slots and indexed:
                    self._device = _device_of(first)

    def start(self) -> None:
        """Check that the weights are complete and the ranks agree, and fill the slots. All ranks call it."""
        if self._device != "cpu":
            # Another stream than that of `register` may have set the slots up.
            sys.modules["torch"].cuda.current_stream(self._device).synchronize()
        self._native.start(self._ranks.sum_in_place)

    def warm_up(self, iterations: int) -> None:
        """Count picks, but update nothing, in the next `iterations`."""
        self._native.warm_up(whole("iterations", iterations))

    def begin(self, number: int | None = None, *, statistics: bool = True, updates: bool = True) -> int:
        """Start an iteration, and return its number. They count from 0, with no gaps."""
        number = self.next_iteration if number is None else whole("the iteration", number)
        self._native.begin(number, bool(statistics), bool(updates))
        return number

    def end(self, number: int | None = None) -> None:
        """End the iteration. All ranks meet here, unless it has neither statistics nor updates."""
        number = max(self.next_iteration - 1, 0) if number is None else whole("the iteration", number)
        self._use_current_stream()
        self._native.end(number, self._ranks.sum_in_place)

    @contextlib.contextmanager
    def iteration(
        self, number: int | None = None, *, statistics: bool = True, updates: bool = True
    ) -> Iterator[int]:
        """`begin` and `end`. An exception leaves the iteration open, as the other ranks may be elsewhere."""
        number = self.begin(number, statistics=statistics, updates=updates)
        yield number
        self.end(number)

    @contextlib.contextmanager
    def layer(self, layer: int) -> Iterator[None]:
        """Wait until the layer's slots are whole, and keep them so. Once for a layer in an iteration."""
        self._use_current_stream()
        self._native.enter(whole("layer", layer))
        try:
            yield
        finally:
            self._use_current_stream()
            self._native.leave(layer)

    def route(self, layer: int, picks: Any) -> Any:
        """Count `picks`, and give the slot for each, as `Table.route` does. A pass may call it in chunks."""
        if _device_of(picks) != "cpu":
            # From torch's allocator, so that a graph can capture the call.
            routed = picks.new_empty(picks.shape)
            self._native.route_into(whole("layer", layer), picks.contiguous(), routed)
            return routed
        framework, lent = _arguments.framework_of(picks), _arguments.lend("picks", picks)
        return _arguments.adopt(
            self._native.route(whole("layer", layer), lent, _arguments.like(framework)), framework
        )

    def refresh(self, weights: Mapping[int, Mapping[str, Any]] | None = None) -> None:
        """Replace the host weights of some layers, `{layer: {name: experts}}`, and rewrite their slots.

        Every rank calls it between the same two iterations. With no argument, all slots are rewritten from
        the host weights as they are now.
        """
        new = {
            whole("layer", layer): {
                name: _lent(name, dict(enumerate(_rows(name, each))), False) for name, each in named.items()
            }
            for layer, named in (weights or {}).items()
        }
        self._use_current_stream()
        self._native.refresh(None if weights is None else new)

    def close(self) -> None:
        """Finish the updates that have begun, stop the thread and let go of the weights."""
        self._is_closed = True
        self._native.close()

    def _use_current_stream(self) -> None:
        if self._device != "cpu":
            self._native.use_stream(sys.modules["torch"].cuda.current_stream(self._device).cuda_stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_running(self) -> bool:
        """Whether an iteration has begun and not ended."""
        return self._native.is_running()

    @property
    def next_iteration(self) -> int:
        """The number that the next iteration must have."""
        return self._native.next_iteration()

    @property
    def loads(self) -> Any:
        """The decayed picks of all ranks, float64 `[layers, experts]`."""
        return _arguments.adopt(self._native.loads(_arguments.like(self._framework)), self._framework)[0]

    @property
    def placement(self) -> Placement:
        """What the slots of all ranks hold, with its imbalance under `loads`. It waits for all updates."""
        return _placement.adopt(self._native.placement(_arguments.like(self._framework)), self._framework)

    @property
    def copies(self) -> int:
        """The experts that updates have copied to any rank. It waits for all updates."""
        return self._native.copied()[0]

    @property
    def bytes_copied(self) -> int:
        """What updates have written on this rank. It waits for all updates."""
        return self._native.copied()[1]

    def table(self, layer: int) -> Table:
        """The routing table that `layer` is using or will use next. It waits for the layer's update."""
        row = self._native.row(whole("layer", layer))
        return Table(_arguments.as_array(row, self._framework), self._experts)


class _OneAtATime:
    """Makes threads take turns. The native object would fail the second, which may be the forward pass."""

    def __init__(self, native: object) -> None:
        self._target, self._lock = native, threading.RLock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method, lock = getattr(self._target, name), self._lock

        def locked(*args: Any) -> Any:
            with lock:
                return method(*args)

        setattr(self, name, locked)
        return locked


def _rows(name: str, given: Any) -> list[Any]:
    if isinstance(given, list | tuple):
        return list(given)
    if not getattr(given, "ndim", 0):
        raise UsageError(
            f"{name!r} must be a stacked tensor or a list of tensors, not {type(given).__name__}"
        )
    stacked = given.detach() if hasattr(given, "detach") else given
    # The ellipsis makes even a single number a view.
    return [stacked[index, ...] for index in range(len(stacked))]


def _indexed(name: str, given: Any) -> dict[int, Any]:
    return dict(given if isinstance(given, Mapping) else enumerate(_rows(name, given)))


def _lent(name: str, indexed: dict[int, Any], writable: bool) -> object:
    return _lend({f"{name}[{index}]": tensor for index, tensor in indexed.items()}, writable=writable)
