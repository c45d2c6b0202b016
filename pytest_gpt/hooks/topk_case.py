"""The object behind the `topk_case` fixture."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from pytest_gpt.core.text import printable
from pytest_gpt.topk import devices
from pytest_gpt.topk.cases.build import build
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.plan import Case
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness import failures, pins, probes
from pytest_gpt.topk.harness.kernel import Kernel
from pytest_gpt.topk.harness.launch import scores_buffer
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.rules import WrongAnswer


class TopkCase:
    """One case: `check(kernel)` runs it. `scores`, `k`, `lengths`, `starts` and `hint` are for a call of your own."""

    def __init__(self, case: Case, suite: Suite, command: str) -> None:
        self.name, self.family, self.k = case.name, case.family, case.k
        self._case, self._suite, self._command = case, suite, command
        self._inputs: Inputs | None = None
        self._given: dict[str, Array] = {}
        self._answers: list[tuple[Inputs, Array]] = []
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
        case, suite, subject = self._case, self._suite, Kernel(kernel)
        if lacking := subject.lacks(case.needs):
            pytest.skip(f'the kernel takes no {lacking}; skip="{lacking}" in the marker leaves these cases out')
        self._tried = True
        with devices.using(suite.device):
            inputs = failures.inputs_for(case, subject, suite)
            try:
                self._answers.append((inputs, probes.run(case.probe, subject, inputs, suite)))
            except WrongAnswer as wrong:
                lines = [("case", case.name), *failures.details(failures.Failure(case, wrong), subject, suite)]
                advice = failures.nan_advice([case], subject, suite)
                text = [printable(str(wrong)), "", *failures.labelled(lines), "", *([advice] if advice else [])]
                raise AssertionError("\n".join([*text, f"Run this case:  {self._command}"])) from None

    def require_use(self, pin: bool) -> None:
        """A test that did not put the case to a kernel does not pass."""
        if self._tried:
            return
        if pin or "scores" not in self._given:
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
        return {
            self.name + (f" #{count}" if count > 1 else ""): pins.entry(inputs, answer, self._suite)
            for count, (inputs, answer) in enumerate(self._answers, 1)
        }

    def release(self) -> None:
        self._inputs, self._given, self._answers = None, {}, []

    def _array(self, name: str) -> Array:
        suite = self._suite
        if self._inputs is None:
            self._inputs = build(self._case, suite, self._case.hint or "stale")
        if name not in self._given:
            array = getattr(self._inputs, name)
            if name == "scores":
                array = scores_buffer(self._inputs, suite).array
            elif array is not None:
                array = arrays.to_device(np.array(array, suite.index_dtype), suite.device)
            self._given[name] = array
        return self._given[name]
