"""A failing case made small: fewer rows, fewer columns, and no argument that does not matter."""

from __future__ import annotations

import time
from dataclasses import replace

import numpy as np

from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness.failures import Failure
from pytest_gpt.topk.harness.runner import Runner
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.rules import WrongAnswer

_TRIES, _SECONDS = 120, 5.0
FATAL_SECONDS = 15.0
"""For a crash or a hang, where each step costs a restart."""


def shrink(failure: Failure, runner: Runner, inputs: Inputs, suite: Suite) -> tuple[Inputs, WrongAnswer] | None:
    """The smallest inputs found that break the same rule, within the kernel's limits. None if they now pass."""
    search = _Search(failure, runner, inputs, suite)
    if not search.adopts(inputs):
        return None
    search.rows()
    search.arguments()
    if search.inputs.layout != "aliased":  # Its width is what maps its rows onto each other.
        search.columns()
        search.windows()
    return search.inputs, search.wrong


class _Search:
    def __init__(self, failure: Failure, runner: Runner, inputs: Inputs, suite: Suite) -> None:
        self.case, self.runner, self.suite = failure.case, runner, suite
        self.inputs, self.wrong = inputs, failure.wrong
        self._tries, self._deadline = _TRIES, time.monotonic() + (FATAL_SECONDS if self.wrong.fatal else _SECONDS)

    @property
    def spent(self) -> bool:
        return self._tries <= 0 or time.monotonic() > self._deadline or not self.runner.can_go_on(self.suite)

    def adopts(self, inputs: Inputs) -> bool:
        """A wrong answer must come twice, or a race would shrink until it hardly ever shows."""
        self._tries -= 1
        for _ in range(1 if self.wrong.fatal else 2):
            found = self.runner.attempt(self.case, self.suite, inputs) if self.runner.can_go_on(self.suite) else None
            if found is None or found.rule != self.wrong.rule:
                return False
        assert found is not None
        self.inputs, self.wrong = inputs, found
        return True

    def rows(self) -> None:
        row = self.wrong.row or 0
        if self.inputs.rows > 1 and self.adopts(self.inputs.take([min(row, self.inputs.rows - 1)])):
            return
        count = self.inputs.rows // 2
        while count and not self.spent:
            parts = (slice(None, -count), slice(count, None))
            if count >= self.inputs.rows or not any(self.adopts(self.inputs.take(part)) for part in parts):
                count //= 2

    def arguments(self) -> None:
        for name, without in (("hint", None), ("ks", None), ("paged", False)):
            if getattr(self.inputs, name) is not without and not self.spent:
                self.adopts(replace(self.inputs, **{name: without}))  # type: ignore[arg-type]
        if self.inputs.layout != "contiguous" and not self.spent:
            self.adopts(replace(self.inputs, layout="contiguous"))
        for k in sorted(self.suite.k):
            if k < self.inputs.k and self.inputs.ks is None and not self.spent:
                self.adopts(
                    replace(self.inputs, k=k, hint=None if self.inputs.hint is None else self.inputs.hint[:, :k])
                )

    def windows(self) -> None:
        """Only one that excludes nothing may go, since what lies outside it is poison."""
        starts, ends = self.inputs.windows()
        if self.inputs.starts is not None and not starts.any() and not self.spent:
            self.adopts(replace(self.inputs, starts=None))
        if self.inputs.lengths is not None and (ends == self.inputs.width).all() and not self.spent:
            self.adopts(replace(self.inputs, lengths=None))

    def columns(self) -> None:
        """Drop what no window holds; the worst scores, which leaves the cutoff as it is; and then runs of columns."""
        starts, ends = self.inputs.windows()
        self._cuts(np.r_[: starts.min(), ends.max() : self.inputs.width])
        for count in self._counts():
            while self.inputs.rows == 1 and self._cuts(self._worst(count)):
                pass
        for count in self._counts():
            for last in range(self.inputs.width, count - 1, -count):
                self._cuts(np.arange(last - count, last))

    def _widths(self) -> range:
        return self.suite.at_scale.widths(self.inputs.k, self.inputs.form.name)

    def _counts(self) -> list[int]:
        """Falling powers of two, since a fault often depends on the width's remainder."""
        step = self._widths().step
        return [step << power for power in reversed(range((self.inputs.width // step).bit_length()))]

    def _worst(self, count: int) -> Array:
        keys = self.suite.rules.keys(self.inputs.bits[0], self.inputs.form)
        (start,), (end,) = self.inputs.windows()
        return np.sort(np.argsort(keys[start:end], kind="stable")[:count]) + start

    def _cuts(self, columns: Array) -> bool:
        if self.spent or not len(columns) or self.inputs.width - len(columns) not in self._widths():
            return False
        smaller = self.inputs.without_columns(columns, self.suite.rules.relative)
        starts, ends = smaller.windows()
        return bool((ends - starts >= self.suite.min_length).all()) and self.adopts(smaller)
