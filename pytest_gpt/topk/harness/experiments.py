"""What a kernel returns and which memory it takes, found on easy scores.

One failing case proves no limit: a fault at one odd width is no need for even widths. So an option is found only if
two like shapes both fail without it, and both pass with it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from pytest_gpt.topk.cases import plan
from pytest_gpt.topk.cases.plan import Case, Crossing
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness.runner import Runner
from pytest_gpt.topk.oracle.arrays import FORMATS

_Pair = tuple[Case, Case]


def find_options(runner: Runner, suite: Suite, fixed: Collection[str] = ()) -> dict[str, Any]:
    """Those that differ from the suite's."""
    found: dict[str, Any] = {}
    for dtype in suite.dtypes:
        experiments = _Experiments(runner, suite.but(**found), dtype, fixed)
        found |= experiments.run()
    return found


class _Experiments:
    def __init__(self, runner: Runner, suite: Suite, dtype: str, fixed: Collection[str]) -> None:
        self._runner, self._dtype, self._fixed, self._k = runner, dtype, fixed, suite.k[0]
        self._suite = suite.but(sorted=False, zeros="equal", ties="any")
        self._found: dict[str, Any] = {}
        self._pairs = list(self._round_shapes())

    def run(self) -> dict[str, Any]:
        if not self._answer():
            self._form()
            return self._found
        if "starts" in self._runner.kernel.takes and "starts" not in self._suite.skip:
            self._origin()
        if "layout" not in self._suite.skip:
            self._first_to_fit("alignment", [1 << power for power in range(9)], ("offset",))
            self._first_to_fit("contiguous", [False, "rows", True], ("padded", "strided"))
        self._width_multiple()
        return self._found

    def _round_shapes(self) -> Iterator[_Pair]:
        """Two narrow ones and two wide ones, whose widths are multiples of a power of two."""
        crossing = Crossing(self._suite, self._k, self._dtype)
        widths = crossing.widths
        step = math.lcm(widths.step, min(256, 1 << max((widths[-1] - widths[0]) // 4, 1).bit_length() - 1))
        rounded = range(
            (widths[0] // step + 2) * step, min(widths[-1], max(crossing.wide, widths[0]) + 3 * step) + 1, step
        )
        values = "normal" if "placement" in self._suite.skip else "placement"
        for pair in dict.fromkeys([rounded[:2], rounded[-2:]] if rounded else []):
            first, second = (crossing.case("layout", 3, pair[end], values=values, hint=None) for end in (0, -1))
            yield first, second

    def _answer(self) -> bool:
        """Whether any kind of answer fits. The later experiments keep to the shapes where it does."""
        rules, kernel = self._suite.rules, self._runner.kernel
        outputs: list[dict[str, Any]] = [{}]
        if "page_table" not in kernel.takes and "out" not in kernel.requires:
            outputs.append({"output": "mask" if rules.output == "indices" else "indices"})
        for output, side in product(outputs, ({}, {"largest": not rules.largest})):
            suite = self._changed(output | side)
            if suite and (pairs := [pair for pair in self._pairs if self._both_pass(pair, suite)]):
                self._pairs = pairs
                self._adopt(output | side)
                return True
        return False

    def _form(self) -> None:
        """No answer is right, but one that has a mask's shape and type is a faulty mask, and not faulty indices."""
        as_mask = self._changed({"output": "mask"})
        if not as_mask or not self._pairs or self._suite.rules.output == "mask":
            return
        for case in self._pairs[0]:
            wrong = self._runner.attempt(case, as_mask) if self._runner.can_go_on(as_mask) else None
            if wrong is None or wrong.row is None:  # Only an answer of the right form is judged by rows.
                return
        self._adopt({"output": "mask"})

    def _origin(self) -> None:
        window = "windows" if "lengths" in self._runner.kernel.takes else "starts"
        first, second = (replace(case, window=window) for case in self._pairs[0])
        change = {"relative": not self._suite.rules.relative}
        suite = self._changed(change)
        if suite and self._both_fail((first, second), self._suite) and self._both_pass((first, second), suite):
            self._adopt(change)

    def _first_to_fit(self, option: str, values: list[Any], layouts: tuple[str, ...]) -> None:
        """From the suite's value on, the first under which the layouts that it allows are taken."""
        current = getattr(self._suite, option)
        itemsize = FORMATS[self._dtype].bits // 8
        for value in values[values.index(current) :]:
            if option == "alignment" and current < value <= itemsize:
                continue
            change = {} if value == current else {option: value}
            if not (suite := self._changed(change)):
                return
            pairs = [(replace(a, layout=name), replace(b, layout=name)) for a, b in self._pairs for name in layouts]
            if not any(self._both_fail(pair, suite) for pair in pairs if not plan.omitted(pair[0], suite)):
                self._adopt(change)
                return

    def _width_multiple(self) -> None:
        """A kernel that answers wrongly for some remainder has lost its tail. That is a fault, and no limit."""
        least = multiple = self._suite.widths(self._k, self._dtype).step
        while multiple < 256:
            even = [pair for pair in self._pairs if not any(case.width % (2 * multiple) for case in pair)]
            odd = [(replace(a, width=a.width - multiple), replace(b, width=b.width - multiple)) for a, b in even]
            if not any(self._both_fail(pair, self._suite, without_answer=True) for pair in odd):
                break
            multiple *= 2
        if multiple > least and self._changed({"width_multiple": multiple}):
            self._adopt({"width_multiple": multiple})

    def _changed(self, change: dict[str, Any]) -> Suite | None:
        """None if the user fixed one of these options, or the others rule it out."""
        try:
            suite = self._suite.but(**change, ties="any")
        except ValueError:
            return None
        allowed = set(change).isdisjoint(self._fixed)
        return (suite.but(ties="keep_all") if suite.rules.output == "mask" else suite) if allowed else None

    def _adopt(self, change: dict[str, Any]) -> None:
        self._suite = self._changed(change) or self._suite
        self._found |= change

    def _both_pass(self, pair: _Pair, suite: Suite) -> bool:
        return all(self._runner.can_go_on(suite) and not self._runner.attempt(case, suite) for case in pair)

    def _both_fail(self, pair: _Pair, suite: Suite, without_answer: bool = False) -> bool:
        for case in pair:
            wrong = self._runner.attempt(case, suite) if self._runner.can_go_on(suite) else None
            if not wrong or (without_answer and wrong.row is not None):
                return False
        return True
