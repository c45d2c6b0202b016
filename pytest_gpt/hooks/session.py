"""The plugin's state for one pytest run. The guard's code loads when the first marked test does."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpt.hooks import marker, options

if TYPE_CHECKING:
    from pytest_gpt.core.record import Record
    from pytest_gpt.guard.runtimes import Runtimes
    from pytest_gpt.hooks.guarded import GuardedTest

_COLOURS = {"failed": "red", "skipped": "yellow", "passed": "green"}


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings = options.settings(config)
        self._runtimes: Runtimes | None = None
        self._running: dict[pytest.Item, GuardedTest] = {}
        self._plain_records: dict[str, object] = {}
        self._complaints: list[str] = []

    def pytest_report_collectionfinish(self, items: Sequence[pytest.Item]) -> list[str]:
        """The header's last line says what `auto` comes to."""
        guards = [] if self._config.option.collectonly else [i for i in items if i.get_closest_marker(marker.NAME)]
        notes = {self._started().auto_note(marker.keywords(item).get("backend")) for item in guards}
        return [f"pytest-gpt: {note}" for note in notes if note]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Request the stand-in fixtures of a marker that collection did not see, as on a parameter or a TestCase."""
        if isinstance(item, pytest.Function) and item.get_closest_marker(marker.NAME):
            item.fixturenames = list(
                dict.fromkeys([*item.fixturenames, *marker.fixtures_needed(marker.keywords(item))])
            )

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not item.get_closest_marker(marker.NAME):
            return (yield)
        test = self._running[item] = self._guarded(item)
        test.run()
        test.in_body = True
        try:
            return (yield)
        finally:
            test.in_body = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "teardown":
            if test := self._running.pop(item, None):
                test.report_teardown(report)
        elif item in self._running:
            self._running[item].report(report)
        elif not report.passed and item.get_closest_marker(marker.NAME):
            self._guarded(item).report(report)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Records ride on reports as plain data, so they arrive from xdist's workers too."""
        if hasattr(report, "trt_record"):
            self._plain_records[report.nodeid] = report.trt_record

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        path = options.path_of(self._config, "trt_json")
        if path and not hasattr(self._config, "workerinput"):
            from pytest_gpt.report import json_file

            try:
                json_file.write(path, self._records())
            except OSError as error:
                self._complaints.append(
                    f"--trt-json: {path} could not be written: {error.strerror}. Choose another path."
                )
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        given = self._config.option
        if self._plain_records:
            from pytest_gpt.report import terminal

            records = self._records()
            terminalreporter.section(terminal.title(records))
            for line, outcome in terminal.summary(records, self._config.get_verbosity() > 0):
                terminalreporter.line(line, **({_COLOURS[outcome]: True} if outcome else {}))
        elif self._running:
            terminalreporter.line("pytest-gpt: no pin was written; the same command resumes a sweep", yellow=True)
        elif given.trt_update or given.trt_tune or given.trt_replay or given.trt_dry_run:
            terminalreporter.line(
                "pytest-gpt: no test with the trt_tune marker ran, so no engine was checked", yellow=True
            )
        for complaint in self._complaints:
            terminalreporter.line(complaint, red=True)

    def pytest_unconfigure(self) -> None:
        if self._runtimes:
            self._runtimes.close()

    def _guarded(self, item: pytest.Item) -> GuardedTest:
        from pytest_gpt.hooks.guarded import GuardedTest

        runtimes = self._started()
        return GuardedTest(item, self._settings, runtimes)

    def _started(self) -> Runtimes:
        from pytest_gpt.guard.runtimes import Runtimes

        if self._runtimes is None:
            self._settings = dataclasses.replace(self._settings, journals=options.journals(self._config))
            self._runtimes = Runtimes(self._settings)
        return self._runtimes

    def _records(self) -> list[Record]:
        from pytest_gpt.core.record import Record
        from pytest_gpt.core.schema import from_plain

        return sorted((from_plain(Record, plain) for plain in self._plain_records.values()), key=lambda r: r.test)
