"""The records of a run, gathered from pytest's reports and written out at its end."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpt.hooks import benchmark_table, options

if TYPE_CHECKING:
    from pytest_gpt.core.record import Record

_COLOURS = {"failed": "red", "skipped": "yellow", "passed": "green"}


class Reports:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._plain_records: dict[str, object] = {}
        self._complaints: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Records ride on reports as plain data, so they arrive from xdist's workers too."""
        if hasattr(report, "trt_record"):
            self._plain_records[report.nodeid] = report.trt_record

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """A wrapper, to come before pytest-benchmark's."""
        if not hasattr(self._config, "workerinput"):
            if self._plain_records:
                benchmark_table.add_rows(self._config, self._records())
            self._write_files(session)
        return (yield)

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        given = self._config.option
        if self._plain_records:
            from pytest_gpt.report import terminal

            records = self._records()
            terminalreporter.section(terminal.title(records))
            for line, outcome in terminal.summary(records, self._config.get_verbosity() > 0):
                terminalreporter.line(line, **({_COLOURS[outcome]: True} if outcome else {}))
        if exitstatus == pytest.ExitCode.INTERRUPTED and (given.trt_update or given.trt_tune):
            terminalreporter.line("pytest-gpt: interrupted; the same command resumes any sweep", yellow=True)
        elif not self._plain_records and (given.trt_update or given.trt_tune or given.trt_replay or given.trt_dry_run):
            terminalreporter.line(
                "pytest-gpt: no test with the trt_tune marker ran, so no engine was checked", yellow=True
            )
        for complaint in self._complaints:
            terminalreporter.line(complaint, red=True)

    def _write_files(self, session: pytest.Session) -> None:
        if path := options.path_of(self._config, "trt_json"):
            from pytest_gpt.report import json_file

            try:
                json_file.write(path, self._records())
            except OSError as error:
                self._complaints.append(
                    f"--trt-json: {path} could not be written: {error.strerror}. Choose another path."
                )
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def _records(self) -> list[Record]:
        from pytest_gpt.core.record import Record
        from pytest_gpt.core.schema import from_plain

        return sorted((from_plain(Record, plain) for plain in self._plain_records.values()), key=lambda r: r.test)
