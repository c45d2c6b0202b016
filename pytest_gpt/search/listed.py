"""The tuner's own searches of listed values: `fast`, `mixed`, `mixed-fast` and `full`."""

from __future__ import annotations

from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.routes import KnobValues, Route
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.search.space import Space
from pytest_gpt.search.strategy import Evaluator, Strategy
from pytest_gpt.store.journal import Measurement

_MOST_KNOBS = {"mixed": 10, "mixed-fast": 7}
"""How many knobs phase 2 combines at most, as in trtexec."""


class ListedSearch(Strategy):
    margin = 1.0
    adaptive = False

    def __init__(self, space: Space, order: str, most_routes: int) -> None:
        self._space = space
        self._order = order
        self._most_routes = most_routes
        self._left_out: list[str] = []
        self.default_route = space.default(order)
        self.baseline = space.baseline
        self.needs_gains = order in _MOST_KNOBS
        if order == "full" and space.size() > most_routes:
            raise Problem(
                f"routes: a full search has {space.size():,} routes, over the limit of {most_routes:,}",
                'List fewer values, or use search="fast".',
                f"Or raise the limit with {Placeholder.MAX_ROUTES}.",
            )

    def plan(self) -> tuple[list[Route], list[str]]:
        routes = self._space.first_phase(self._order)
        if self.needs_gains and len(routes) > 2:
            return routes, [f"this is phase 1 of the {self._order} search; phase 2 depends on what it measures"]
        return routes, []

    def run(self, evaluator: Evaluator, pinned_route: Route | None) -> None:
        evaluator.measure(self._space.first_phase(self._order), early=pinned_route)
        if self.needs_gains and evaluator.default.status is Verdict.OK:
            evaluator.measure(self._second_phase(self._best_values(evaluator)), early=pinned_route)

    def reasons(self, route: Route) -> list[str]:
        if not self._left_out:
            return []
        return [f"phase 2 would have been too large, so it left out the smallest gains: {listing(self._left_out)}"]

    def _best_values(self, evaluator: Evaluator) -> KnobValues:
        """Each knob that gained in phase 1, at its best value. The greatest gain is first."""
        best: dict[str, str] = {}
        for row in evaluator.ranked():
            if not _gains(row):
                continue
            for knob, value in row.route.items():
                if value != self.baseline[knob]:
                    best.setdefault(knob, value)
        return best

    def _second_phase(self, gains: KnobValues) -> list[Route]:
        """Combine as many of the knobs that gained as the limit on routes allows."""
        for count in range(min(len(gains), _MOST_KNOBS[self._order]), 1, -1):
            kept = dict(list(gains.items())[:count])
            if self._order == "mixed":
                size = self._space.size(kept)
                routes = self._space.full(kept)
            else:
                size = 2**count - count - 1  # The subsets of two or more.
                routes = self._space.subsets(kept)
            if size <= self._most_routes:
                self._left_out = list(gains)[count:]
                return list(routes)
        self._left_out = list(gains)[1:]
        return []


def _gains(row: Measurement) -> bool:
    """Whether a route is faster than the default one, beyond noise."""
    return row.timed.high < 1 and row.timed.value < 1 / GAIN
