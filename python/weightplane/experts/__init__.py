"""Balance the load of mixture-of-experts layers, and move few weights to do it.

`plan` is a pure function from loads to a placement, and a `Balancer` applies it to a running model.
The submodules `torch`, `vllm` and `sglang` are adapters, and are imported by name.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Balancer",
    "Move",
    "Placement",
    "Table",
    "imbalance",
    "plan",
    "read_loads",
    "read_placement",
    "replay",
    "share",
]

if TYPE_CHECKING:
    from ._balancer import Balancer
    from ._placement import Move, Placement, read_placement
    from ._planner import imbalance, plan, read_loads, replay
    from ._sharing import share
    from ._table import Table
else:

    def __getattr__(name: str) -> object:
        """The modules load on first use, which keeps `import weightplane` fast."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for home in ("_balancer", "_placement", "_planner", "_sharing", "_table"):
            found = vars(importlib.import_module(f".{home}", __name__))
            globals().update({each: found[each] for each in __all__ if each in found})
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
