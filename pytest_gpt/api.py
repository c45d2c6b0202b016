"""The way in for scripts, notebooks and services. `load` must not pay for what only `tune` imports."""

from __future__ import annotations

import inspect
import math
import os
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

from pytest_gpt.core.keywords import NAMES, Keywords
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.serving.export import open_export

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from pytest_gpt.report.result import Result

_MOST_THREADS = 999
"""As many as a route can name."""


class GuardFailed(AssertionError):
    """No engine passed. `verdict` says why, as in `"inaccurate"`, and `result` has every trial."""

    verdict: str
    result: Result


def tune(*, budget: float | None = None, timeout: float = 1800, **keywords: Unpack[Keywords]) -> Result:
    """Find the fastest engine that is within the tolerance, or check one's own `engine`. No pin is written.

    The keywords are those of the marker `trt_tune`, with paths from the working folder.

    Args:
        backend: With a list, each that can run is tuned, and their winners race.
        budget: Start no new route after this many seconds, on each backend.
        timeout: The seconds that one route may take.

    Raises:
        GuardFailed: No engine passed, or the backend cannot run here.
        ValueError: An argument is wrong. The message says which, and what to do.
    """
    for name in keywords:
        if name not in NAMES:
            raise TypeError(f"tune() got an unexpected keyword argument {name!r}")
    from pytest_gpt.guard import standalone
    from pytest_gpt.report.progress import progress_for
    from pytest_gpt.report.result import Result, ResultData
    from pytest_gpt.report.spelling import PYTHON

    seconds = None if budget is None else _seconds("budget", budget), _seconds("timeout", timeout)
    progress = progress_for(standalone.NAME)
    with ExitStack() as stack:
        outcome = stack.enter_context(standalone.run(keywords, *seconds, progress))
        problem, winner = outcome.problem, outcome.winner
        if problem and problem.verdict is Verdict.INVALID:
            raise ValueError(PYTHON.in_full(problem, verdict=False))
        exportable = winner.exportable if winner else None
        found = ResultData(
            PYTHON.record(outcome.record, problem), exportable, lambda: PYTHON.explained(outcome.explain())
        )
        weakref.finalize(found, stack.pop_all().close)  # The files stay, for an export or an explanation.
    result = Result.of(found)
    if problem is None:
        return result
    failure = GuardFailed(PYTHON.in_full(problem))
    failure.verdict, failure.result = problem.verdict.value, result
    raise failure


def _with_each_keyword(signature: inspect.Signature) -> inspect.Signature:
    """So that `help` and a notebook's completion show them."""
    declaring = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in NAMES]
    own = [one for one in signature.parameters.values() if one.kind is one.KEYWORD_ONLY]
    return signature.replace(parameters=[*declaring, *own])


tune.__signature__ = _with_each_keyword(inspect.signature(tune))  # type: ignore[attr-defined]


def load(
    folder: str | os.PathLike[str],
    *,
    threads: int | None = None,
    outputs: Literal["numpy", "device"] = "numpy",
    plugins: Sequence[str | os.PathLike[str]] = (),
) -> Any:
    """Open an export, with the settings that its engine was checked under. Use the result in a `with`, or close it.

    An export with parts gives a mapping from each name to its engine.

    Args:
        folder: What `result.export`, `pytest-gpt export` or `pytest-gpt tune` wrote.
        threads: How many threads one call may use, in place of the route's count.
        outputs: With "device", outputs stay on the engine's device, as DLPack arrays. On a CPU those are NumPy's.
        plugins: The guard's plugin libraries, which an export does not hold.

    Raises:
        ValueError: The export is damaged, is for another target, or would be wrong on this CPU.
        RuntimeError: The runtime cannot load it.
    """
    if not isinstance(outputs, str) or outputs not in ("numpy", "device"):
        raise ValueError(f'outputs must be "numpy" or "device", not {outputs!r}.')
    if threads is not None:
        threads = _thread_count(threads)
    try:
        return open_export(folder, plugins, threads=threads, outputs_on_device=outputs == "device")
    except Problem as problem:
        from pytest_gpt.report.spelling import PYTHON  # It imports the reports, which a service has no other use for.

        raise ValueError(PYTHON.in_full(problem, verdict=False)) from None


def _thread_count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"threads is a whole number, not {value!r}.")
    if not 1 <= int(value) <= _MOST_THREADS:
        raise ValueError(
            f"threads must be from 1 to {_MOST_THREADS}, not {value!r}. Leave it out for the route's count."
        )
    return int(value)


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is a number of seconds, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a number of seconds above 0, not {value!r}.")
    return float(value)
