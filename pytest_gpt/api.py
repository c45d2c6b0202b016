"""The way in for scripts, notebooks and services. `load` must not pay for what only `tune` imports."""

from __future__ import annotations

import math
import os
import sys
import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpt.backends import registry
from pytest_gpt.backends.protocol import Unavailable
from pytest_gpt.backends.runtime import Runtime
from pytest_gpt.core import files
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem, listing, reason
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.models import outline
from pytest_gpt.report.spelling import PYTHON
from pytest_gpt.serving.exported import ExportRuntime
from pytest_gpt.serving.loaded import LoadedEngine, LoadedParts
from pytest_gpt.store import export
from pytest_gpt.store.pin import Pin

if TYPE_CHECKING:
    from pytest_gpt.report.result import Result


class GuardFailed(AssertionError):
    """No engine passed. `verdict` says why, as in `"inaccurate"`, and `result` has every trial."""

    verdict: str
    result: Result


def tune(
    *,
    model: object = None,
    parts: object = None,
    run: object = None,
    data: object = None,
    tolerance: object = None,
    holdout: object = None,
    latency: object = None,
    throughput: object = None,
    determinism: str | None = None,
    routes: object = None,
    engine: object = None,
    search: str | None = None,
    groups: object = None,
    shapes: object = None,
    backend: str | Sequence[str] | None = None,
    plugins: object = None,
    max_engine_mb: float | None = None,
    max_memory_mb: float | None = None,
    max_load_ms: float | None = None,
    budget: float | None = None,
    timeout: float = 1800,
) -> Result:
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
    keywords = {name: value for name, value in locals().items() if name not in ("budget", "timeout")}
    from pytest_gpt.guard import standalone
    from pytest_gpt.report.progress import ProgressLines
    from pytest_gpt.report.result import Found, Result

    seconds = None if budget is None else _seconds("budget", budget), _seconds("timeout", timeout)
    progress = ProgressLines(standalone.NAME, lambda line: print(line, file=sys.stderr, flush=True))
    with ExitStack() as stack:
        outcome = stack.enter_context(standalone.run(keywords, *seconds, progress))
        problem, passed = outcome.problem, outcome.passed
        if problem and problem.verdict is Verdict.INVALID:
            raise ValueError(PYTHON.in_full(problem, verdict=False))
        winner = (passed.pin, passed.engine) if passed else None
        found = Found(PYTHON.record(outcome.record, problem), winner, lambda: PYTHON.explained(outcome.explain()))
        weakref.finalize(found, stack.pop_all().close)  # The files stay, for an export or an explanation.
    result = Result.of(found)
    if problem is None:
        return result
    failure = GuardFailed(PYTHON.in_full(problem))
    failure.verdict, failure.result = problem.verdict.value, result
    raise failure


def load(folder: str | os.PathLike[str], *, plugins: Sequence[str | os.PathLike[str]] = ()) -> Any:
    """Open an export, with the settings that its engine was checked under. Use the result in a `with`, or close it.

    An export with parts gives a mapping from each name to its engine.

    Args:
        folder: What `result.export`, `pytest-gpt export` or `pytest-gpt tune` wrote.
        plugins: The guard's plugin libraries, which an export does not hold.

    Raises:
        ValueError: The export is damaged, is for another target, or would be wrong on this CPU.
        RuntimeError: The runtime cannot load it.
    """
    path = Path(folder).expanduser()
    try:
        pin = export.read_pin(path)
        runtime = _runtime_for(pin, path)
        libraries = _libraries(pin, [plugins] if isinstance(plugins, str | os.PathLike) else plugins)
    except Problem as problem:
        raise ValueError(PYTHON.in_full(problem, verdict=False)) from None
    engines = Engine([path / name for name in pin.exported], parts=pin.engine_parts).split()

    def loaded(part: str) -> LoadedEngine:
        known = pin.outlines.get((pin.of_part(part) if part else pin).matched.reference)
        signature = outline.signature(known) if known else None
        valid = outline.valid_shapes(pin, part)
        return LoadedEngine(runtime, engines[part], libraries, signature, part or "engine", pin.matched.supplied, valid)

    try:
        return LoadedParts(loaded, engines) if pin.engine_parts else loaded("")
    except Exception as error:  # A runtime raises anything.
        if isinstance(error, Problem) and error.verdict is Verdict.INVALID:
            raise ValueError(PYTHON.in_full(error, verdict=False)) from None
        advice = f"It was checked with {pin.matched.platform.runtime}. Install that, or tune and export it again."
        if len(libraries) < len(pin.matched.plugins):
            advice = f"Give its libraries as plugins=: {listing([plugin.name for plugin in pin.matched.plugins])}."
        raise RuntimeError(f"The engine in {path} does not load: {reason(error)}\n\n{advice}") from None


def _runtime_for(pin: Pin, folder: Path) -> Runtime:
    checked, advice = pin.matched.platform, "Load it where it was made for, or tune and export it on this machine."
    if checked.backend not in registry.names():
        raise Problem(
            f"the export {folder} is for the backend {checked.backend}, which is not installed",
            "Install the package that offers it.",
        )
    try:
        runtime = ExportRuntime(registry.find(checked.backend), pin, folder)
        here = runtime.device().platform
    except Problem:
        raise
    except Exception as error:
        why = str(error) if isinstance(error, Unavailable) else reason(error)
        raise Problem(f"the export {folder} is for {checked.target}, which cannot run here: {why}", advice) from None
    if here.target != checked.target:
        raise Problem(f"the export {folder} is for {checked.target}, and this is {here.target}", advice)
    if here.runtime != checked.runtime:
        message = f"The engine in {folder} was checked with {checked.runtime}, and runs with {here.runtime}."
        warnings.warn(f"{message} Its accuracy and speed may differ.", stacklevel=3)
    return runtime


def _libraries(pin: Pin, given: Sequence[str | os.PathLike[str]]) -> list[Path]:
    paths = [Path(path).expanduser().absolute() for path in given]
    for path in paths:
        files.require_file(path, path.name, "plugins")
        if files.sha256(path) not in (plugin.sha256 for plugin in pin.matched.plugins):
            checked = listing([plugin.name for plugin in pin.matched.plugins]) or "none"
            raise Problem(f"plugins: the engine was not checked with this {path.name}", f"Give the guard's: {checked}.")
    return paths


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is a number of seconds, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a number of seconds above 0, not {value!r}.")
    return float(value)
