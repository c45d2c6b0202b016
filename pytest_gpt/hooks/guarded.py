"""One marked test: its marker in, its guard run, and the record out on pytest's report."""

from __future__ import annotations

import os
import shlex
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from pytest_gpt.core.problem import Problem, Step, counted
from pytest_gpt.core.record import Record
from pytest_gpt.core.schema import to_plain
from pytest_gpt.core.text import printable
from pytest_gpt.guard import case as cases
from pytest_gpt.guard.engine import LocalEngine
from pytest_gpt.guard.guard import Guard, pin_to_check, plan
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.guard.settings import Declaration, Settings
from pytest_gpt.hooks import marker
from pytest_gpt.hooks.fixtures import PASSED
from pytest_gpt.hooks.progress import TerminalProgress
from pytest_gpt.inputs.model import Places
from pytest_gpt.report import failure

_CARRIED_FLAGS = ("trt_pins", "trt_store", "trt_pinned_python")


class GuardedTest:
    def __init__(self, item: pytest.Item, settings: Settings, runtimes: Runtimes) -> None:
        self._item = item
        self._settings = settings
        self._runtimes = runtimes
        self._record = Record(pin_id(item), settings.mode)
        self._guard: Guard | None = None
        self._subtest_failed = False
        self.in_body = False

    def run(self) -> None:
        """Run the guard. If the body must not run, fail or skip the test."""
        try:
            # Exporters and converters warn freely, and `filterwarnings = error` must not change a verdict.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._run()
            return
        except Problem as problem:
            self._note(problem)
        except OSError as error:
            self._note(_disk_problem(error))
        if self._record.verdict in ("skipped", "dry-run"):
            pytest.skip(self._record.message)
        pytest.fail(self._failure_text(), pytrace=False)

    def report(self, report: pytest.TestReport) -> None:
        """Settle the outcome of the call, or of a set-up that did not lead to one. A pin is written here."""
        record = self._record
        if self.in_body:
            self._subtest_failed |= report.failed
            return
        if record.message:
            if record.verdict in ("skipped", "dry-run") and report.skipped:
                self._skip(report)
        elif not report.passed or self._subtest_failed:
            self._note_body(report)
        elif self._guard and self._guard.undecided:
            self._guard.undecided.steps.append(Step("Forbid that skip:", "--trt-strict"))
            self._note(self._guard.undecided)
            self._skip(report)
        elif self._guard:
            self._commit(self._guard, report)
        record.outcome = "failed" if self._subtest_failed else report.outcome
        report.trt_record = to_plain(record)  # type: ignore[attr-defined]

    def report_teardown(self, report: pytest.TestReport) -> None:
        if report.failed and self._record.outcome != "failed":
            record = self._record
            record.verdict, record.outcome = "error", "failed"
            record.message = "the guard and the body ended, and then a fixture's teardown failed"
            report.trt_record = to_plain(record)  # type: ignore[attr-defined]

    def _run(self) -> None:
        item, record, settings = self._item, self._record, self._settings
        if any(mark.args for mark in item.iter_markers(marker.NAME)):
            raise Problem(
                "trt_tune takes keywords only", 'Write trt_tune(model="model.onnx", data=..., tolerance=...).'
            )
        keywords = marker.keywords(item)
        fixtures: dict[str, Any] = getattr(item, "funcargs", {})
        for name in marker.fixtures_needed(keywords):
            keywords[name.removeprefix("trt_")] = fixtures.get(name)
        declared = Declaration.of(keywords)
        worker = self._runtimes.choose(declared.backend)
        device, knobs = worker.describe()
        record.platform = device.platform

        stack = ExitStack()
        item.addfinalizer(stack.close)
        scratch = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="pytest-gpt-", ignore_cleanup_errors=True))
        )
        places = Places(item.path.parent, settings.root, scratch)
        pin = pin_to_check(settings, record.test, device.platform.target)
        case = cases.prepare(declared, places, record.platform, knobs, settings.max_routes, stack, pin)
        if case.plugins:  # A library cannot be unloaded, and the next guard must not pass on it.
            stack.callback(worker.close)
        if settings.dry_run:
            plan(case, record)
            raise Problem(f"{counted(len(record.planned), 'route')} listed", verdict="dry-run")
        guard = Guard(case, record, settings, self._runtimes, TerminalProgress(item), stack)
        engine = LocalEngine(device, guard.run(), case)
        stack.callback(engine.close)
        item.stash[PASSED] = engine, record
        self._guard = guard

    def _commit(self, guard: Guard, report: pytest.TestReport) -> None:
        try:
            guard.commit()
            return
        except Problem as problem:
            self._note(problem)
        except OSError as error:
            self._note(_disk_problem(error))
        report.outcome, report.longrepr = "failed", self._failure_text()

    def _note(self, problem: Problem) -> None:
        if problem.verdict in ("skipped", "dry-run"):
            problem.headline += "; nothing was checked"
        self._record.verdict = problem.verdict
        self._record.message = failure.describe(problem).removeprefix("skipped: ")
        self._record.next_steps = failure.steps(problem, self._command)

    def _note_body(self, report: pytest.TestReport) -> None:
        """The test ended otherwise than by its guard's verdict."""
        record = self._record
        skipped = report.skipped and not self._subtest_failed
        why = report.longrepr[2].removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else "it is an xfail"
        if self._guard is None:
            record.verdict = "skipped" if skipped else "error"
            record.message = f"{why if skipped else 'the test failed before its guard ended'}; nothing was checked"
        else:
            record.verdict = "skipped" if skipped else "body-failed"
            record.message = "the guard passed, but the test's body " + (f"was skipped: {why}" if skipped else "failed")
        record.message = printable(record.message)

    def _skip(self, report: pytest.TestReport) -> None:
        """A skip that points at the test, not at this file."""
        line = (self._item.reportinfo()[1] or 0) + 1
        report.outcome = "skipped"
        report.longrepr = str(self._item.path), line, "Skipped: " + self._record.message.partition("\n")[0]
        vars(report).pop("wasxfail", None)

    def _failure_text(self) -> str:
        return "\n".join([self._record.message, "", *self._record.next_steps]).rstrip()

    def _command(self, flags: str) -> str:
        config = self._item.config
        path = os.path.relpath(self._item.path, config.invocation_params.dir)
        words = ["pytest", "::".join([Path(path).as_posix(), *_names(self._item)]), *flags.split()]
        if flags == "--trt-strict":
            words += [f"--trt-{mode}" for mode in ("replay", "tune") if config.getoption(f"trt_{mode}")]
        if "--trt-update" in words and config.option.trt_update_in_ci:
            words.append("--trt-update-in-ci")
        # These decide the rootdir, and so the pin.
        words += ["-c", config.option.inifilename] if config.option.inifilename else []
        words += [f"--rootdir={config.option.rootdir}"] if config.option.rootdir else []
        if config.option.trt_backend != "auto":
            words.append(f"--trt-backend={config.option.trt_backend}")
        words += [
            f"--{name.replace('_', '-')}={config.getoption(name)}" for name in _CARRIED_FLAGS if config.getoption(name)
        ]
        return shlex.join(words)


def pin_id(item: pytest.Item) -> str:
    """The node id, less what depends on the run: xdist's group suffix, and the checkout's path in a parameter."""
    root = item.config.rootpath
    path = Path(os.path.relpath(item.path, root)).as_posix()
    return "::".join([path, *_names(item)]).replace(f"{root}{os.sep}", "")


def _names(item: pytest.Item) -> list[str]:
    return [node.name for node in item.listchain() if isinstance(node, pytest.Class | pytest.Item)]


def _disk_problem(error: OSError) -> Problem:
    return Problem(
        f"a file could not be read or written: {error.strerror or error}",
        "Check the free space and the permissions, then run it again. No pin was harmed.",
        verdict="error",
        details=[("file", str(error.filename))] if error.filename else [],
    )
