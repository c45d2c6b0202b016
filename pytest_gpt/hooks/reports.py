"""The records of a run, gathered from pytest's reports and written out at its end."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpt.core.problem import counted
from pytest_gpt.core.text import one_line
from pytest_gpt.core.verdicts import Outcome
from pytest_gpt.hooks import benchmark_table
from pytest_gpt.hooks.outputs import Outputs

if TYPE_CHECKING:
    from pytest_gpt.guard.record import Orphan, Record
    from pytest_gpt.hooks.pin_watch import PinWatch
    from pytest_gpt.hooks.topk_grids import Grids
    from pytest_gpt.report.causes import Cause
    from pytest_gpt.report.run import Run

_COLOURS = {Outcome.FAILED: "red", Outcome.SKIPPED: "yellow", Outcome.PASSED: "green"}
_ORPHAN_ADVICE = "Move such a pin with pytest-gpt rename OLD NEW, or delete it. Until then this run fails."
_CUT_SHORT = (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR)


class Reports:
    def __init__(self, config: pytest.Config, watch: PinWatch) -> None:
        self._config = config
        self._watch = watch
        self._orphans: list[Orphan] = []
        self._outputs = Outputs(config)
        self._is_worker = hasattr(config, "workerinput")
        self._guards: dict[str, pytest.TestReport] = {}
        """By node id, the last report that had a record."""
        self._grids: Grids | None = None
        self._failed: list[str] = []
        """The node id of each failed report."""
        self._complaints: list[str] = []
        self._causes: list[Cause] = []
        self._printed: set[str] = set()
        """The tests whose message is under pytest's FAILURES."""
        if config.option.trt_html:
            from pytest_gpt.hooks import topk_grids

            self._grids = topk_grids.Grids()
            config.pluginmanager.register(self._grids, "gpt-grids")
        if getattr(config.option, "xmlpath", None) and not self._is_worker:
            from pytest_gpt.hooks.junit_properties import JunitProperties

            config.pluginmanager.register(JunitProperties(config), "gpt-junit")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Records ride on reports as plain data, so they arrive from xdist's workers too."""
        if hasattr(report, "trt_record"):
            self._guards[report.nodeid] = report
        if report.failed:
            self._failed.append(report.nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """A wrapper, to come before pytest-benchmark's."""
        if not self._is_worker and not self._config.option.collectonly and session.exitstatus not in _CUT_SHORT:
            self._orphans = self._watch.orphans({r.platform.target for r in self._records() if r.platform})
            if self._orphans:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
        about_guards = bool(self._guards or self._orphans) or self._has_mode
        if not self._is_worker and (about_guards or self._outputs.files):
            run = self._run(session)
            if run.records:
                benchmark_table.add_rows(self._config, run.records)
            self._complaints += self._outputs.write_files(run)
            self._shorten_failures(run.records, session.testsfailed)
            if self._complaints:
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
            if about_guards:  # Nobody asked for this file, so its loss fails no run.
                self._complaints += self._outputs.write_summary(run)
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        """After other plugins' sections, so that what failed and what to do stay on the screen."""
        given = self._config.option
        if self._guards:
            from pytest_gpt.report import terminal

            records = self._records()
            terminalreporter.section(terminal.title(records))
            for line, outcome in terminal.summary(records, self._config.get_verbosity(), self._causes, self._printed):
                markup = {}
                if outcome:
                    markup[_COLOURS[outcome]] = True
                terminalreporter.line(line, **markup)
            if self._outputs.on_github:
                for command in self._annotations(records):
                    terminalreporter.line(command)
        if exitstatus == pytest.ExitCode.INTERRUPTED and (given.trt_update or given.trt_tune):
            terminalreporter.line("pytest-gpt: interrupted; the same command resumes any sweep", yellow=True)
        elif not self._guards and self._has_mode:
            terminalreporter.line(
                "pytest-gpt: no test with the trt_tune marker ran, so no engine was checked", yellow=True
            )
        about_orphans = [str(orphan) for orphan in self._orphans]
        if about_orphans:
            about_orphans.append(_ORPHAN_ADVICE)
        for line in about_orphans:
            terminalreporter.line(one_line(f"pytest-gpt: {line}"), red=True)
        for complaint in self._complaints:
            terminalreporter.line(complaint, red=True)

    def _shorten_failures(self, records: Sequence[Record], failed_tests: int) -> None:
        from pytest_gpt.hooks import failures
        from pytest_gpt.report.causes import shared_causes

        if self._config.get_verbosity() <= 0:
            self._causes = shared_causes(records, failed_tests)
        own = failures.shorten({_test(report): report for report in self._guards.values()}, records, self._causes)
        given = self._config.option
        if getattr(given, "tbstyle", "no") not in ("no", "line") and not getattr(given, "no_summary", False):
            self._printed = own

    @property
    def _has_mode(self) -> bool:
        given = self._config.option
        return bool(given.trt_update or given.trt_tune or given.trt_replay or given.trt_dry_run)

    def _annotations(self, records: list[Record]) -> Iterator[str]:
        from pytest_gpt.report import annotations
        from pytest_gpt.report.run import Place

        places = {
            _test(report): Place(self._outputs.in_checkout(report.location[0]), (report.location[1] or 0) + 1)
            for report in self._guards.values()
        }
        return annotations.commands(records, places)

    def _run(self, session: pytest.Session) -> Run:
        from pytest_gpt.report.run import Run

        grids = self._grids.gathered() if self._grids else []
        seconds = {_test(report): report.duration for report in self._guards.values()}
        return Run(self._records(), grids, seconds, list(self._caveats(session)), self._orphans)

    def _caveats(self, session: pytest.Session) -> Iterator[str]:
        """A guard has no record if its file could not be imported, its xdist worker died, or it was never reached."""
        others = set(self._failed) - self._guards.keys()
        if others:
            yield f"Beside the guards listed here, {counted(len(others), 'test')} failed: see pytest's output."
        # A marker wakes this plugin after collection, so only pytest's count tells of a failure there.
        if session.testsfailed > len(self._failed):
            yield "A test file could not be collected, so guards may be missing."
        if session.shouldfail or session.shouldstop or session.exitstatus in _CUT_SHORT:
            yield "pytest stopped early, so guards may be missing."

    def _records(self) -> list[Record]:
        from pytest_gpt.core.schema import from_plain
        from pytest_gpt.guard.record import Record

        records = (from_plain(Record, report.trt_record) for report in self._guards.values())
        return sorted(records, key=lambda record: record.test)


def _test(report: pytest.TestReport) -> str:
    return str(report.trt_record["test"])
