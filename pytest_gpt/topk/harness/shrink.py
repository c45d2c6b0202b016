"""A failing case made small: fewer rows, fewer columns, and no argument that does not matter."""

from __future__ import annotations

import time
from dataclasses import replace

import numpy as np

from pytest_gpt.topk import devices
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness import probes
from pytest_gpt.topk.harness.kernel import Kernel
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.rules import WrongAnswer

_TRIES, _SECONDS = 120, 5.0


def shrink(
    probe: str, kernel: Kernel, inputs: Inputs, suite: Suite, wrong: WrongAnswer
) -> tuple[Inputs, WrongAnswer] | None:
    """The smallest inputs found that break the same rule, within the kernel's limits. None if they now pass."""
    search = _Search(probe, kernel, inputs, suite, wrong)
    if not search.adopts(inputs):
        return None
    search.rows()
    search.arguments()
    search.columns()
    return search.inputs, search.wrong


class _Search:
    def __init__(self, probe: str, kernel: Kernel, inputs: Inputs, suite: Suite, wrong: WrongAnswer) -> None:
        self.probe, self.kernel, self.suite = probe, kernel, suite
        self.inputs, self.wrong = inputs, wrong
        self._tries, self._deadline = _TRIES, time.monotonic() + _SECONDS

    @property
    def spent(self) -> bool:
        return self._tries <= 0 or time.monotonic() > self._deadline or devices.is_lost(self.suite.device)

    def adopts(self, inputs: Inputs) -> bool:
        """A candidate must fail twice, or a race would shrink until it hardly ever shows."""
        self._tries -= 1
        for _ in range(2):
            if devices.is_lost(self.suite.device):
                return False
            try:
                probes.run(self.probe, self.kernel, inputs, self.suite)
                return False
            except WrongAnswer as wrong:
                if wrong.rule != self.wrong.rule:
                    return False
                found = wrong.with_traceback(None)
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
        for name in ("hint", "starts", "lengths"):
            if getattr(self.inputs, name) is not None and not self.spent:
                self.adopts(replace(self.inputs, **{name: None}))  # type: ignore[arg-type]
        if self.inputs.layout != "contiguous" and not self.spent:
            self.adopts(replace(self.inputs, layout="contiguous"))
        for k in sorted(self.suite.k):
            if k < self.inputs.k and not self.spent:
                self.adopts(
                    replace(self.inputs, k=k, hint=None if self.inputs.hint is None else self.inputs.hint[:, :k])
                )

    def columns(self) -> None:
        """Drop the worst scores, which leaves the cutoff as it is, and then runs of columns."""
        for count in self._counts():
            while self.inputs.rows == 1 and self._cuts(self._worst(count)):
                pass
        for count in self._counts():
            for last in range(self.inputs.width, count - 1, -count):
                self._cuts(np.arange(last - count, last))

    def _widths(self) -> range:
        return self.suite.widths(self.inputs.k, self.inputs.form.name)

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
        return self.adopts(self.inputs.without_columns(columns, self.suite.rules.relative))
