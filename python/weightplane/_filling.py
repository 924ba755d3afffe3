"""Restores a version into containers and objects that exist."""

import sys
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeAlias

from . import _native, _values
from ._errors import MismatchError, UsageError
from ._memory import _device_of
from ._state import (
    PER_RANK,
    Flat,
    Keys,
    children,
    framework,
    has_data,
    is_array,
    is_stateful,
    name_of,
    nest,
    path_of,
)
from ._tables import PerRank, Table

# Gives a part of the target its restored value, and returns that part.
Finish: TypeAlias = Callable[[], Any]


class Filling:
    """Fills a target in place. Each part is planned first, and finished once all data has been read."""

    def __init__(
        self, version: _native.Version, restore: dict[str, Any], load_into: Callable[..., Any] | None = None
    ) -> None:
        self._version, self._load_into = version, load_into or version.load_into
        self._restore: dict[str, Any] = restore | {"indexed": []}
        self._torch = framework("torch") if "torch" in sys.modules else None
        # The stored leaves at or under each path, by their paths from there; and all names above leaves.
        self._under: dict[Keys, dict[Keys, dict[str, Any]]] = {}
        self._branches: set[str] = set()
        for leaf in version.select(restore):
            path = path_of(leaf)
            for depth in range(len(path) + 1):
                self._under.setdefault(path[:depth], {})[path[depth:]] = leaf
            parts = name_of(path).split(".")
            self._branches.update(".".join(parts[:depth]) for depth in range(len(parts)))
        self._flat: list[tuple[Keys, Any, bool]] = []
        self._outcomes: list[tuple[str | None, int | None]] = []

    def has_entry(self, key: Any, *, nested: bool = False) -> bool:
        """Whether the version has `key` at its top, and if `nested`, as a container."""
        return (key,) in self._under and not (nested and () in self._under[(key,)])

    def run(self, target: object) -> Any:
        finish = self._plan(target, ())
        self._outcomes = self._load_into(Flat(self._flat), self._restore)
        return finish()

    def _plan(self, target: Any, path: Keys) -> Finish:
        if isinstance(target, PerRank):
            return self._plan_per_rank(target, (*path, PER_RANK))
        if is_stateful(target):
            return self._plan_stateful(target, path)
        if path and self._is_replaced_whole(target, path):
            return self._plan_as_stored(target, path, strict=False)
        items = None if is_array(target) else children(target)
        if items is None:
            return self._plan_leaf(target, path)
        finishers = [
            (key[1] if isinstance(key, tuple) else key, self._plan(item, (*path, key))) for key, item in items
        ]

        def finish() -> Any:
            is_mutable = isinstance(target, MutableMapping | list)
            container: Any = (
                target if is_mutable else list(target) if isinstance(target, tuple) else dict(target)
            )
            for key, finish_item in finishers:
                container[key] = finish_item()
            return tuple(container) if isinstance(target, tuple) else container

        return finish

    def _is_replaced_whole(self, target: Any, path: Keys) -> bool:
        """Plain values are one thing however they have grown, and `None` or `{}` stands for anything."""
        stored = self._under.get(path, {})
        if not stored or has_data(target):
            return False
        is_blank = target is None or (isinstance(target, dict) and not target)
        is_plain = all(leaf["value"] is not None and leaf["rank"] is None for leaf in stored.values())
        return is_plain or (is_blank and all(leaf["rank"] is None for leaf in stored.values()))

    def _plan_leaf(self, target: Any, path: Keys) -> Finish:
        index, leaf = len(self._flat), target
        if isinstance(target, Table):
            # All of its buffers may be filled, however many rows are occupied now.
            leaf = Table(target.keys, target.columns)
            self._restore["indexed"] += [name_of(path)] if target.keys is None else []
        self._flat.append((path, leaf, False))

        def finish() -> Any:
            text, rows = self._outcomes[index]
            if rows is not None:
                target.rows = rows
            return target if text is None else _values.decode(text)

        return finish

    def _plan_per_rank(self, target: PerRank, path: Keys) -> Finish:
        if self._restore["rank_and_world"][1] != self._version.world and path in self._under:
            raise MismatchError(
                f"{name_of(path[:-1])!r} was saved for each of {self._version.world} ranks, not as many as "
                "now; leave it out of the target, and choose from what load(only=...) gives"
            )
        finish_value = self._plan_as_stored(target.value, path, strict=False)

        def finish() -> Any:
            target.value = finish_value()
            return target

        return finish

    def _plan_stateful(self, target: Any, path: Keys) -> Finish:
        if not hasattr(target, "load_state_dict"):
            raise UsageError(f"{name_of(path)!r} has no load_state_dict, so it cannot be filled")
        if self._restore["only"] and name_of(path) not in self._branches:
            return lambda: target
        own, load = target.state_dict(), target.load_state_dict
        if self._torch and self._torch.is_module(target):
            finish_state = self._plan(own, path)
        elif self._torch and self._torch.is_optimizer(target):
            from ._torch_optimizer import SavedOptimizer

            saved = self._under.get((*path, "param_groups"), {})
            groups = nest(
                (inner, _values.decode(leaf["value"])) for inner, leaf in saved.items() if leaf["value"]
            )
            optimizer = SavedOptimizer(target, name_of(path), groups or None)
            finish_state, load = (
                self._plan_as_stored(own, path, strict=False, target_for=optimizer.target),
                optimizer.load,
            )
        else:
            # A data loader's state changes its form as it goes; a scheduler's or a model wrapper's does not.
            finish_state = self._plan_as_stored(own, path, strict=PER_RANK not in path)

        def finish() -> Any:
            load(finish_state())
            return target

        return finish

    def _plan_as_stored(
        self, own: Any, path: Keys, *, strict: bool, target_for: Callable[..., Any] | None = None
    ) -> Finish:
        """Plan for a state that takes the stored one's form. If `strict`, what it has must be stored too."""
        stored, existing = dict(self._under.get(path, {})), dict(_parts(own))
        if not stored:
            return self._plan(own, path)
        finishers: dict[Keys, Finish] = {}
        for inner in [
            inner for inner, part in existing.items() if is_stateful(part) or isinstance(part, PerRank)
        ]:
            finishers[inner] = self._plan(existing.pop(inner), path + inner)
            for below in self._under.get(path + inner, ()):
                del stored[inner + below]
        is_sharded = self._torch and any(map(self._torch.is_dtensor, existing.values()))
        for inner, leaf in stored.items():
            target = existing.pop(inner, None)
            if leaf["value"] is not None:
                target = target if strict and is_array(target) else None
            elif leaf["tensor"] and target_for:
                target = target_for(inner, *leaf["tensor"], target)
            elif leaf["tensor"] and not (is_array(target) and (strict or is_sharded)):
                if is_sharded and leaf["tensor"][1]:
                    raise MismatchError(
                        f"the target has no {name_of(path + inner)!r} yet, so its sharding is not known; "
                        "give the optimizer itself, beside the model"
                    )
                new = framework("numpy" if leaf["numpy"] else "torch").new_tensor(*leaf["tensor"])
                is_for_gpu = _device_of(target) != "cpu" and not leaf["numpy"]
                target = new.new_empty(new.shape, device=_device_of(target)) if is_for_gpu else new
            finishers[inner] = self._plan_leaf(target, path + inner)
        # What was not picked stays as it is, and under `strict` what was not stored is reported as missing.
        for inner, part in existing.items():
            is_blank = part is None or (isinstance(part, dict | list) and not part)
            if not is_blank and path + inner not in self._under and (strict or self._restore["only"]):
                finishers[inner] = self._plan_leaf(part, path + inner)
        return lambda: nest((inner, finish()) for inner, finish in finishers.items())


def _parts(value: object, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """The leaves under `value`, of which an object with a state of its own is one."""
    _values.check_depth(len(path), "the target")
    items = None if is_array(value) or is_stateful(value) else children(value)
    if items is None:
        yield path, value
    for key, item in items or ():
        yield from _parts(item, (*path, key))
