"""One marked test: its marker in, its guard run, and the record out on pytest's report."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

import pytest

from pytest_gpt.core.advice import Action, Step
from pytest_gpt.core.schema import to_plain
from pytest_gpt.core.text import printable
from pytest_gpt.core.verdicts import NOTHING_CHECKED, Outcome, Verdict
from pytest_gpt.guard.guard import Guard
from pytest_gpt.guard.record import Record
from pytest_gpt.guard.result import GuardResult
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.guard.settings import Settings
from pytest_gpt.hooks import marker, naming, receipts
from pytest_gpt.hooks.fixtures import WINNER
from pytest_gpt.hooks.pin_watch import PinWatch, forbidden_skip, why_skipped
from pytest_gpt.hooks.progress import progress_of
from pytest_gpt.report.result import ResultData
from pytest_gpt.report.run import full_message


class GuardedTest:
    def __init__(self, item: pytest.Item, settings: Settings, runtimes: Runtimes, watch: PinWatch) -> None:
        self._watch = watch
        self._item = item
        self._settings = settings
        self._runtimes = runtimes
        self._spelling = naming.spelling(item)
        self._record = Record(naming.pin_id(item), settings.mode.name)
        self._result: GuardResult | None = None
        self._subtest_failed = False
        self.in_body = False

    def run(self) -> None:
        """Run the guard. If the body must not run, fail or skip the test."""
        result = self._result = self._run()
        winner = result.winner
        if winner:
            self._record = self._spelling.record(result.record, None)
            found = ResultData(self._record, winner.exportable, lambda: self._spelling.explained(result.explain()))
            self._item.stash[WINNER] = winner, found
            return
        self._record = self._spelling.record(result.record, result.problem)
        if self._record.verdict in NOTHING_CHECKED:
            pytest.skip(self._record.message)
        pytest.fail(full_message(self._record), pytrace=False)

    def report(self, report: pytest.TestReport) -> None:
        """Settle the outcome of the call, or of a set-up that did not lead to one. A pin is written here."""
        result = self._result
        if self.in_body:
            self._subtest_failed |= report.failed
            return
        if self._is_forbidden_excuse(report):
            self._fail_instead(report)
        elif result and not result.winner:
            if self._record.verdict in NOTHING_CHECKED and report.skipped:
                self._skip(report)
        elif not report.passed or self._subtest_failed:
            self._note_body(report)
        elif result and result.problem:
            steps = [*result.problem.steps, Step("Forbid that skip:", Action.FORBID_SKIP)]
            self._record = self._spelling.record(result.record, result.problem.but(steps=steps))
            self._skip(report)
        elif result:
            result = result.committed()
            self._record = self._spelling.record(result.record, result.problem)
            if result.problem:
                report.outcome = "failed"
                report.longrepr = full_message(self._record)
        outcome = Outcome.FAILED if self._subtest_failed else Outcome(report.outcome)
        self._record = self._record.ended(outcome)
        report.trt_record = to_plain(self._record)  # type: ignore[attr-defined]
        if result:
            self._leave_receipt(result)

    def _leave_receipt(self, result: GuardResult) -> None:
        receipt = ""
        if result.winner and self._record.outcome is Outcome.PASSED:
            receipt = result.winner.case.receipt(result.winner.engine)
        receipts.write(self._item, receipt)

    def report_teardown(self, report: pytest.TestReport) -> None:
        if report.failed and self._record.outcome is not Outcome.FAILED:
            message = "the guard and the body ended, and then a fixture's teardown failed"
            record = replace(self._record, verdict=Verdict.ERROR, outcome=Outcome.FAILED, message=message)
            report.trt_record = to_plain(record)  # type: ignore[attr-defined]

    def _run(self) -> GuardResult:
        item = self._item
        problem = marker.fault(item, self._watch.pins_of(item))
        if problem:
            return GuardResult(replace(self._record, verdict=problem.verdict), problem, None)
        keywords = marker.with_fixtures(item)
        stack = ExitStack()
        item.addfinalizer(stack.close)
        progress = progress_of(item)
        return Guard(self._record.test, self._settings, self._runtimes, progress, stack).run(keywords, item.path.parent)

    def _is_forbidden_excuse(self, report: pytest.TestReport) -> bool:
        if not (self._item.config.option.trt_strict and (report.skipped or hasattr(report, "wasxfail"))):
            return False
        platform = self._record.platform
        return self._watch.has_pin_for_this_machine(self._item, platform.target if platform else None)

    def _fail_instead(self, report: pytest.TestReport) -> None:
        """A guard that failed under xfail keeps its own verdict."""
        if self._record.outcome is not Outcome.FAILED:
            message = printable(forbidden_skip(self._record.test, why_skipped(report)))
            self._record = replace(self._record, verdict=Verdict.SKIPPED, message=message)
        report.outcome = "failed"
        report.longrepr = full_message(self._record)
        vars(report).pop("wasxfail", None)

    def _note_body(self, report: pytest.TestReport) -> None:
        """The test ended otherwise than by its guard's verdict."""
        skipped = report.skipped and not self._subtest_failed
        why = why_skipped(report)
        if self._result is None and skipped:
            verdict = Verdict.SKIPPED
            message = f"{why}; nothing was checked"
        elif self._result is None:
            verdict = Verdict.ERROR
            message = "the test failed before its guard ended; nothing was checked"
        elif skipped:
            verdict = Verdict.SKIPPED
            message = f"the guard passed, but the test's body was skipped: {why}"
        else:
            verdict = Verdict.BODY_FAILED
            message = "the guard passed, but the test's body failed"
        self._record = replace(self._record, verdict=verdict, message=printable(message))

    def _skip(self, report: pytest.TestReport) -> None:
        """A skip that points at the test, not at this file."""
        line = (self._item.reportinfo()[1] or 0) + 1
        report.outcome = "skipped"
        report.longrepr = str(self._item.path), line, "Skipped: " + self._record.message.partition("\n")[0]
        vars(report).pop("wasxfail", None)
