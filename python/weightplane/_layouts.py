"""The layouts of a patch's receivers, as the native module takes them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from . import _options
from ._errors import UsageError
from ._options import Path, Size


class Layout(TypedDict, total=False):
    """How receivers divide a model, with the keywords of `wp.load`."""

    workers: int
    memory: Size | Sequence[Size]
    topology: Path
    tp: int
    pp: int
    ep: int
    families: Path


def resolve(layout: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(layout, Mapping):
        raise UsageError(f'a layout is a dict such as {{"tp": 2}}, not {layout!r:.80}')
    if unknown := set(layout) - set(Layout.__annotations__):
        raise UsageError(f"unknown arguments: {', '.join(sorted(unknown))}")
    return _options.layout(**{"memory": None, "topology": None, "families": None, **layout})


def resolve_all(layouts: Layout | Iterable[Layout]) -> list[dict[str, Any]]:
    return [resolve(layout) for layout in ([layouts] if isinstance(layouts, Mapping) else layouts)]


def share(layout: Mapping[str, Any], rank: int | None, config: Path | None) -> dict[str, Any]:
    return {"layout": resolve(layout), "rank": _options.count("rank", rank), "config": _options.path(config)}
