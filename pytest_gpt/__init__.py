"""Tune an inference engine, pin the winner, and fail CI when its accuracy or speed regresses.

The names in `__all__` and `testing.BackendContract` are the public API. Every other submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_gpt.api import GuardFailed, load, tune
    from pytest_gpt.backends.protocol import Backend
    from pytest_gpt.data.rows import Rows
    from pytest_gpt.guard.declaration import Part
    from pytest_gpt.limits.accuracy.score import Score
    from pytest_gpt.limits.accuracy.tolerance import Tolerance
    from pytest_gpt.limits.latency import Latency
    from pytest_gpt.limits.throughput import Throughput
    from pytest_gpt.topk.harness.check import check_topk, replay_topk
    from pytest_gpt.topk.harness.infer import infer_topk_options
    from pytest_gpt.topk.oracle.assertion import assert_topk
    from pytest_gpt.topk.speed.grid import compare_kernels
    from pytest_gpt.workloads.generation.generate import Generate

__version__ = "0.5.0"
__all__ = [
    "Backend",
    "Generate",
    "GuardFailed",
    "Latency",
    "Part",
    "Rows",
    "Score",
    "Throughput",
    "Tolerance",
    "assert_topk",
    "check_topk",
    "compare_kernels",
    "infer_topk_options",
    "load",
    "replay_topk",
    "tune",
]

# pytest imports this package in every suite, so its exports load on first use.
_HOMES = {
    "Backend": "backends.protocol",
    "Generate": "workloads.generation.generate",
    "GuardFailed": "api",
    "Latency": "limits.latency",
    "Part": "guard.declaration",
    "Rows": "data.rows",
    "Score": "limits.accuracy.score",
    "Throughput": "limits.throughput",
    "Tolerance": "limits.accuracy.tolerance",
    "assert_topk": "topk.oracle.assertion",
    "check_topk": "topk.harness.check",
    "compare_kernels": "topk.speed.grid",
    "infer_topk_options": "topk.harness.infer",
    "load": "api",
    "replay_topk": "topk.harness.check",
    "tune": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
