"""For --trt-html: the grids that a test or its fixtures timed, as plain data on its reports."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_gpt.core.schema import from_plain, to_plain
from pytest_gpt.topk.speed import recording


class Grids:
    def __init__(self) -> None:
        self._timed: list[recording.Grid] = []
        self._reported: list[tuple[str, recording.Grid]] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with recording.recorded(self._timed):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._timed:
            report.trt_grids = to_plain(self._timed)  # type: ignore[attr-defined]
            self._timed.clear()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        plain = getattr(report, "trt_grids", ())
        for grid in plain:
            for cell in grid["cells"]:
                if cell.get("high") is None:
                    cell.pop("high", None)  # JSON has no infinity, and that is the default.
        self._reported += [(report.nodeid, from_plain(recording.Grid, grid)) for grid in plain]

    def gathered(self) -> list[tuple[str, recording.Grid]]:
        """Each grid with its test. Those that missed a limit come first."""
        return sorted(self._reported, key=lambda pair: (not pair[1].missed, pair[0]))
