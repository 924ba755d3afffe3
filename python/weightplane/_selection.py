"""What to restore, and for whom."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from ._errors import UsageError

# A rule by name, or the ascending bounds between the ranks' ranges of keys.
Sharding: TypeAlias = Literal["modulo", "recsdk", "unsigned", "replicated"] | Sequence[int]

_RULES = {"modulo": {"modulo": "python"}, "recsdk": {"modulo": "recsdk"}, "unsigned": {"modulo": "unsigned"}}


class Selection(TypedDict, total=False):
    """What to restore, and for whom.

    Attributes:
        only: Globs. Only the entries that match, or that lie under a name that does, are restored.
        rename: Old and new dotted parts of the names, replaced in order.
        rank, world: Whose share to read, if not this process's.
        sharding: How tables are shared out: one rule for all, or a dict of rules by table.
        capacity: Give each new table this many rows, padded with key -1 and zeros.
        pad: Pad the tables of `into` likewise.
    """

    only: str | Iterable[str]
    rename: Mapping[str, str]
    rank: int
    world: int
    sharding: Sharding | Mapping[str, Sharding]
    capacity: int
    pad: bool


def resolve(selection: Selection, rank: int, world: int) -> dict[str, Any]:
    if unknown := set(selection) - set(Selection.__annotations__):
        raise UsageError(f"unknown arguments: {', '.join(sorted(unknown))}")
    if "world" in selection and "rank" not in selection:
        rank = 0 if selection["world"] == 1 else rank
    only, sharding = selection.get("only"), selection.get("sharding")
    patterns = [] if only is None else [only] if isinstance(only, str) else [*only]
    if only is not None and not patterns:
        raise UsageError("only is empty, so nothing would be restored")
    rules = sharding if isinstance(sharding, Mapping) else {} if sharding is None else {"*": sharding}
    return {
        "rank_and_world": (selection.get("rank", rank), selection.get("world", world)),
        "only": patterns,
        "rename": [*(selection.get("rename") or {}).items()],
        "sharding": {table: _rule(rule) for table, rule in rules.items()},
        "capacity": selection.get("capacity"),
        "pad": selection.get("pad", False),
    }


def _rule(sharding: Sharding) -> object:
    if not isinstance(sharding, str):
        return {"ranges": [int(bound) for bound in sharding]}
    if sharding != "replicated" and sharding not in _RULES:
        raise UsageError(
            f"sharding must be {', '.join(_RULES)}, replicated or a list of bounds, not {sharding!r}"
        )
    return _RULES.get(sharding, sharding)
