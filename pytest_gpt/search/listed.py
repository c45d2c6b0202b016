"""The tuner's own searches of listed values: `fast`, `mixed`, `mixed-fast` and `full`."""

from __future__ import annotations

from pytest_gpt.core.advice import Term
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.routes import Route, parse_route
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.search.space import Space
from pytest_gpt.search.strategy import Evaluator, Strategy
from pytest_gpt.store.journal import Measurement

_MOST_KNOBS = {"mixed": 10, "mixed-fast": 7}
"""That phase 2 combines, as in trtexec."""


class ListedSearch(Strategy):
    margin = 1.0
    adaptive = False

    def __init__(self, space: Space, order: str, most_routes: int) -> None:
        self._space, self._order, self._most_routes = space, order, most_routes
        self._left_out: list[str] = []
        self.default_route = space.default(order)
        self.baseline = space.baseline
        self.needs_gains = order in _MOST_KNOBS
        if order == "full" and space.size() > most_routes:
            raise Problem(
                f"routes: a full search has {space.size():,} routes, over the limit of {most_routes:,}",
                'List fewer values, or use search="fast".',
                f"Or raise the limit with {Term.MAX_ROUTES}.",
            )

    def plan(self) -> tuple[list[Route], list[str]]:
        routes = self._space.first_phase(self._order)
        note = f"this is phase 1 of the {self._order} search; phase 2 depends on what it measures"
        return routes, [note] if self.needs_gains and len(routes) > 2 else []

    def run(self, evaluator: Evaluator, pinned_route: str | None) -> None:
        evaluator.measure(self._space.first_phase(self._order), early=pinned_route)
        if self.needs_gains and evaluator.default.status is Verdict.OK:
            evaluator.measure(self._second_phase(self._best_values(evaluator)), early=pinned_route)

    def reasons(self, route: str) -> list[str]:
        if not self._left_out:
            return []
        return [f"phase 2 would have been too large, so it left out the smallest gains: {listing(self._left_out)}"]

    def _best_values(self, evaluator: Evaluator) -> Route:
        """Each knob that gained in phase 1, at its best value. The greatest gain is first."""
        best: Route = {}
        for row in filter(_gains, evaluator.ranked()):
            for knob, value in parse_route(row.route).items():
                if value != self.baseline[knob]:
                    best.setdefault(knob, value)
        return best

    def _second_phase(self, gains: Route) -> list[Route]:
        space, crosses = self._space, self._order == "mixed"
        for count in range(min(len(gains), _MOST_KNOBS[self._order]), 1, -1):
            kept = dict(list(gains.items())[:count])
            if (space.size(kept) if crosses else 2**count - count - 1) <= self._most_routes:
                self._left_out = list(gains)[count:]
                return list(space.full(kept) if crosses else space.subsets(kept))
        self._left_out = list(gains)[1:]
        return []


def _gains(row: Measurement) -> bool:
    return row.timed.high < 1 and row.timed.value < 1 / GAIN
