"""Testing several engines on one holdout without spoiling its confidence: Learn-then-Test's fixed sequence.

The order comes from `data` and from timing alone, and the first failure ends all testing. So a bad engine is admitted
only if the first bad one in that order passes, which happens as seldom as in a single test.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from pytest_gpt.store.journal import Measurement


class HoldoutOrder:
    def __init__(self, passes_holdout: Callable[[Measurement], bool]) -> None:
        self._passes_holdout = passes_holdout
        self._passed: set[tuple[str, ...]] = set()
        self._has_ended = False

    def admits(self, row: Measurement, fastest_first: Sequence[Measurement]) -> bool:
        """Test the safer routes first, which are what is left if this one fails."""
        if row.identity in self._passed:
            return True
        for one in [*_safer_than(row, fastest_first), row]:
            if one.identity in self._passed:
                continue
            if self._has_ended or not self._passes_holdout(one):
                self._has_ended = True
                return False
            self._passed.add(one.identity)
        return True


def _safer_than(row: Measurement, fastest_first: Sequence[Measurement]) -> list[Measurement]:
    """The safest first. One that is slower than a safer one could only end the testing, so it is left out."""
    safer: list[Measurement] = []
    last = row
    for other in fastest_first:
        # Where `data` cannot tell two apart, the slower has probably given up less. But none goes before the default.
        is_next_in_a_tie = _risk(other) == _risk(last) and last.timed.value < other.timed.value <= 1
        if _risk(other) < _risk(last) or is_next_in_a_tie:
            safer.insert(0, other)
            last = other
    return safer


def _risk(row: Measurement) -> tuple[float, float]:
    return row.missed, math.inf if row.projected is None else row.projected
