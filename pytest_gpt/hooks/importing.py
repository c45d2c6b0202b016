"""`pytest-gpt import`: an update of one test, whose candidate is trtexec's engine."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard.settings import Import
from pytest_gpt.hooks import marker, options
from pytest_gpt.store import tuning_cache


def run_import(cache: Path, engine: Path | None, pytest_arguments: Sequence[str]) -> int:
    for path in (cache, engine):
        if path is not None and not path.is_file():
            raise Problem(f"{path} is not a file", "Correct the path.")
    tuning_cache.read(cache, str(cache))
    if engine is not None:
        engine = engine.absolute()
    importer = _Importer(Import(cache.absolute(), engine))
    status = pytest.main([*pytest_arguments, "--trt-update"], plugins=[importer])
    if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED):
        return 2
    if not importer.pinned:
        raise Problem("nothing was imported; the reason is above", verdict=Verdict.UNAVAILABLE)
    return 0


class _Importer:
    def __init__(self, source: Import) -> None:
        self._source = source
        self.pinned = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[options.IMPORT] = self._source
        config.option.dist = "no"  # xdist's workers would not get this object, and would search.

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        guards = [item for item in session.items if item.get_closest_marker(marker.NAME)]
        if session.items and len(guards) != 1:
            raise pytest.UsageError(
                f"an engine belongs to one guard, and this selects {counted(len(guards), 'guard')}."
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.pinned |= getattr(report, "trt_record", {}).get("pin_written", False)
