"""Split, checkpoint, all-reduce, balance and average model weights across workers.

A `model` is a weights file, a model's folder, one bundle or a folder of bundles, given as a local
path or a URL such as `hf://org/name`. Importing this package imports neither torch nor NumPy.
"""

# The command needs none of the names, and importing them, or even `typing`, takes longer than `inspect` does.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        # Modules ask for each other while they load, which must not start on all the rest.
        if name in ("experts", "patch", "reports"):
            return import_module(f".{name}", __name__)
        if not name.startswith("_") or name in ("__all__", "__version__"):
            api = import_module("._api", __name__)
            globals().update({each: getattr(api, each) for each in ["__all__", *api.__all__]})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
