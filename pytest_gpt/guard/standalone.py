"""A guard outside a test suite: it searches or checks once, and knows no pins."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from pytest_gpt.core.explanation import Explanation
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.progress import Progress
from pytest_gpt.guard import modes
from pytest_gpt.guard.best_backend import best_of
from pytest_gpt.guard.guard import Guard
from pytest_gpt.guard.held_export import HeldExport
from pytest_gpt.guard.record import Record
from pytest_gpt.guard.result import GuardResult
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.guard.settings import Settings

NAME = "tune"


@contextmanager
def run(
    keywords: Mapping[str, object], budget: float | None, timeout: float, progress: Progress
) -> Iterator[GuardResult]:
    """Its files last for the block."""
    settings = Settings(modes.TUNE, Path.cwd(), budget=budget, timeout=timeout)
    with ExitStack() as stack:
        with closing(Runtimes(settings)) as runtimes:

            def guard(own: Mapping[str, object], mode: modes.Mode) -> GuardResult:
                return Guard(NAME, replace(settings, mode=mode), runtimes, progress, stack).run(own, settings.root)

            backends = keywords.get("backend")
            if isinstance(backends, list | tuple) and backends:
                result = best_of(backends, keywords, guard)
            else:
                result = guard(keywords, modes.TUNE)

        def explain() -> Explanation:
            with closing(runtimes):
                return result.explain()

        yield replace(result, explain=explain)


def check(
    export: HeldExport, keywords: Mapping[str, object], timeout: float, progress: Progress
) -> tuple[Record, Problem | None]:
    """Hold an export to its limits. `keywords` are its own, with the samples."""
    settings = Settings(modes.CHECK, Path.cwd(), timeout=timeout)
    with ExitStack() as stack, closing(Runtimes(settings)) as runtimes:
        result = Guard(export.pin.test, settings, runtimes, progress, stack).run(keywords, settings.root, export)
    return replace(result.record, route=export.pin.route), result.problem
