"""Tune an inference engine, pin the winner, and fail CI when its accuracy or speed regresses.

The names in `__all__` are the public API. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_gpt.core.limits import Latency, Tolerance
    from pytest_gpt.topk.check import check_topk, replay_topk
    from pytest_gpt.topk.grid import compare_kernels
    from pytest_gpt.topk.oracle import assert_topk

__version__ = "0.1.0"
__all__ = ["Latency", "Tolerance", "assert_topk", "check_topk", "compare_kernels", "replay_topk"]

# pytest imports this package in every suite, so its exports load on first use.
_HOMES = {
    "Latency": "core.limits",
    "Tolerance": "core.limits",
    "assert_topk": "topk.oracle",
    "check_topk": "topk.check",
    "compare_kernels": "topk.grid",
    "replay_topk": "topk.check",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
