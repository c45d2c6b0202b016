"""The object behind the `topk_case` fixture."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import pytest

from pytest_gpt.core.text import printable
from pytest_gpt.topk.cases import plan
from pytest_gpt.topk.cases.build import build
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.plan import Case
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness import experiments, failures, report
from pytest_gpt.topk.harness.diagnosis import diagnose
from pytest_gpt.topk.harness.failures import Failure
from pytest_gpt.topk.harness.isolation import runner_for
from pytest_gpt.topk.harness.kernel import Kernel
from pytest_gpt.topk.harness.launch import scores_buffer
from pytest_gpt.topk.harness.runner import Job, Runner
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array

_FATAL_SHRUNK = 2


class Shared:
    """What the cases of one test function have in common: a runner, and costly findings."""

    def __init__(self, test: str) -> None:
        self.test = test
        self.found: dict[str, dict[str, Any]] = {}
        """By kernel, what the experiments found."""
        self.fatal = 0
        self._runner: Runner | None = None

    def runner(self, kernel: Kernel, suite: Suite) -> Runner:
        if self._runner is None:
            self._runner = runner_for(kernel, suite)
        else:
            self._runner.use(kernel)
        return self._runner

    def close(self) -> None:
        if self._runner:
            self._runner.close()


class TopkCase:
    """One case: `check(kernel)` runs it. `scores`, `k`, `lengths`, `starts` and `hint` are for a call of your own."""

    def __init__(self, case: Case, suite: Suite, pin: bool, command: str, shared: Shared) -> None:
        self.name = case.name
        self.family = case.family
        self.k = case.k
        self.cause: str | None = None
        """Of its failure: an option, a family, or crash, hang or refused."""
        self.declined = False
        """Whether `check` skipped the test, because the kernel does not take the case."""
        self._case = case
        self._suite = suite
        self._pin = pin
        self._command = command
        self._shared = shared
        self._inputs: Inputs | None = None
        self._given: dict[str, Array] = {}
        self._entries: list[str] = []
        self._tried = False

    def __repr__(self) -> str:
        return f"<topk_case {self.name}>"

    @property
    def scores(self) -> Array:
        return self._array("scores")

    @property
    def lengths(self) -> Array | None:
        return self._array("lengths")

    @property
    def starts(self) -> Array | None:
        return self._array("starts")

    @property
    def hint(self) -> Array:
        return self._array("hint")

    def check(self, kernel: Callable[..., Any]) -> None:
        """Run the kernel on this case, as `check_topk` would."""
        __tracebackhide__ = True
        case = self._case
        suite = self._suite
        subject = Kernel(kernel)
        lacking = subject.lacks(case.needs)
        if lacking:
            self._decline(f'the kernel takes no {lacking}; skip="{lacking}" in the marker leaves these cases out')
        if failures.too_large(case, subject, suite):
            self._decline(f"its arrays are too large: {failures.TOO_LARGE}")
        subject.check_output(suite.rules.output)
        self._tried = True
        runner = self._shared.runner(subject, suite)
        outcome = runner.perform(Job(case, suite, pin=self._pin))
        if outcome.wrong:
            raise AssertionError(self._report(Failure(case, outcome.wrong), runner))
        if outcome.declined:
            self._decline(
                printable(f'the kernel need not take this k; skip="{self.family}" leaves it out: {outcome.declined}')
            )
        if outcome.entry:
            self._entries.append(outcome.entry)

    def _decline(self, why: str) -> NoReturn:
        __tracebackhide__ = True
        self.declined = True
        pytest.skip(why)

    def _report(self, failure: Failure, runner: Runner) -> str:
        suite = self._suite
        shared = self._shared
        name = runner.kernel.name
        shared.fatal += failure.wrong.fatal
        thorough = not failure.wrong.fatal or shared.fatal <= _FATAL_SHRUNK
        lines = [("case", self.name), *report.details(failure, runner, suite, thorough)]
        if name not in shared.found:
            shared.found[name] = experiments.find_options(runner, suite)
        diagnosis = diagnose(runner, suite, [failure], [failure.case], shared.found[name], () if thorough else ["nan"])
        causes = [*report.faults(diagnosis.faults), *report.contracts(diagnosis)]
        self.cause = causes[0].name
        notes = [cause.note for cause in causes if cause.note]
        if not runner.can_go_on(suite):
            notes.append(report.LOST)
        text = [printable(str(failure.wrong)), "", *report.labelled(lines), "", *notes]
        return "\n".join([*text, f"Run this case:  {self._command}"])

    def require_use(self) -> None:
        """A test that did not put the case to a kernel does not pass."""
        if self._tried:
            return
        if self._pin or "scores" not in self._given:
            pytest.fail("this test did not check its case: call topk_case.check(kernel).", pytrace=False)
        if self._case.probe not in ("once", "alone"):
            pytest.skip(f"the {self.family} probe runs only in topk_case.check(kernel)")
        for name in self._case.needs:
            if name not in self._given:
                pytest.skip(
                    f'the test did not use topk_case.{name}; skip="{name}" in the marker leaves these cases out'
                )

    def entries(self) -> dict[str, str]:
        """What to pin. A test may check several kernels."""
        by_name = {}
        for count, entry in enumerate(self._entries, 1):
            name = self.name if count == 1 else f"{self.name} #{count}"
            by_name[name] = entry
        return by_name

    def release(self) -> None:
        self._inputs = None
        self._given = {}

    def _array(self, name: str) -> Array:
        suite = self._suite
        if self.family in plan.TENTATIVE and not self._tried:
            pytest.skip(f"the {self.family} cases run only in topk_case.check(kernel), which lets a kernel refuse them")
        if self._inputs is None:
            self._inputs = build(self._case, suite, self._case.hint or "stale")
        if name not in self._given:
            if name == "scores":
                self._given[name] = scores_buffer(self._inputs, suite).array
            else:
                array = self._inputs.in_order(getattr(self._inputs, name))
                if array is not None:
                    array = arrays.to_device(np.array(array, suite.index_dtype), suite.device)
                self._given[name] = array
        return self._given[name]
