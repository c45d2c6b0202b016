"""The tuner's own searches of listed values: `fast`, `mixed` and `full`."""

from __future__ import annotations

from pytest_gpt.core.advice import Term
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.routes import Route, parse_route
from pytest_gpt.core.search import Space
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.search.strategy import Evaluator
from pytest_gpt.store.journal import Measurement


class ListedSearch:
    margin = 1.0
    adaptive = False

    def __init__(self, space: Space, order: str, most_routes: int) -> None:
        self._space, self._order, self._most_routes = space, order, most_routes
        self.default_route = space.default(order)
        self.baseline = space.baseline
        self.needs_gains = order == "mixed"
        if order == "full":
            self._refuse_too_many(space.size(), "a full search")

    def plan(self) -> tuple[list[Route], list[str]]:
        routes = self._space.first_phase(self._order)
        more = self.needs_gains and len(routes) > 2
        return routes, ["this is phase 1 of the mixed search; phase 2 depends on what it measures"] if more else []

    def run(self, evaluator: Evaluator, pinned_route: str | None) -> None:
        evaluator.measure(self._space.first_phase(self._order), early=pinned_route)
        if self.needs_gains and evaluator.default.status is Verdict.OK:
            gaining = [parse_route(row.route) for row in evaluator.ranked() if _gains(row)]
            if knobs := self._space.gaining_knobs(gaining):
                self._refuse_too_many(self._space.size(knobs), "phase 2 of the mixed search")
                evaluator.measure(list(self._space.full(knobs)), early=pinned_route)

    def reasons(self, route: str) -> list[str]:
        return []

    def _refuse_too_many(self, count: int, what: str) -> None:
        if count > self._most_routes:
            raise Problem(
                f"routes: {what} has {count:,} routes, over the limit of {self._most_routes:,}",
                'List fewer values, or use search="fast".',
                f"Or raise the limit with {Term.MAX_ROUTES}.",
            )


def _gains(row: Measurement) -> bool:
    return row.timed.high < 1 and row.timed.value < 1 / GAIN
