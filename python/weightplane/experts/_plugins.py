"""The entry points that vLLM and SGLang load. They do nothing unless WEIGHTPLANE_EPLB=1."""

import importlib
import os

from .._errors import UsageError


def _install(engine: str) -> None:
    switch = os.environ.get("WEIGHTPLANE_EPLB", "")
    if switch not in ("", "0", "1"):
        raise UsageError(f"WEIGHTPLANE_EPLB must be 0 or 1, not {switch!r}")
    if switch == "1":
        importlib.import_module(f".{engine}", __package__).install()


def vllm() -> None:
    _install("vllm")


def sglang() -> None:
    _install("sglang")
