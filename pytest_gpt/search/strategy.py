"""A strategy proposes routes and reads their measurements. It builds, times and stores nothing itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from pytest_gpt.core.routes import KnobValues, Route
from pytest_gpt.core.trials import LayerLosses
from pytest_gpt.store.journal import Measurement


class OutOfTime(Exception):
    """The time for the search has run out. A strategy lets this pass through it."""


class Evaluator(Protocol):
    """All that a strategy sees of a sweep."""

    @property
    def default(self) -> Measurement:
        """The default route's row."""

    def begin(self, stage: str, builds: int) -> None:
        """Name what follows for the user's progress, with about how many builds it takes."""

    def measure(
        self, routes: Sequence[KnobValues], timed: bool = True, early: Route | None = None
    ) -> list[Measurement]:
        """Build these routes, check them on `data` and time them. One that was measured before costs nothing.

        The route `early` goes first, so that a search that is cut still has it.
        """

    def smooth_loss(self, knobs: KnobValues) -> float | None:
        """A loss to compare routes by, where the real one moves in jumps; else None.

        Asking for it does not make the route a candidate.
        """

    def fits(self, row: Measurement) -> bool:
        """Whether it is accurate on `data`, with the strategy's margin."""

    def admit(self, row: Measurement) -> bool:
        """Whether it also passes the holdout, `determinism=` and the budgets.

        Under a stated confidence the holdout is left to the finals.
        """

    def has_room(self, row: Measurement) -> bool:
        """Whether a route that is admitted needs no safer one beside it, in case the finals' holdout fails it."""

    def is_portable(self, row: Measurement) -> bool:
        """Whether `load()` would take its engine on an x86 CPU without VNNI."""

    def is_deterministic(self, row: Measurement) -> bool:
        """Whether its outputs repeat as exactly as `determinism=` asks."""

    def ranked(self) -> list[Measurement]:
        """The timed rows that fit, fastest first. A tie keeps the earlier."""

    def is_faster(self, row: Measurement, other: Measurement) -> bool:
        """Race the two, and say whether `row` is faster beyond noise."""


class Strategy(Protocol):
    default_route: Route
    baseline: Route
    """The values that go without saying in a line of progress."""
    margin: float
    """The share of its tolerance that the winner may use on `data`. Below 1, it also bounds `Measurement.projected`."""
    adaptive: bool
    """Whether it steers by every route's whole loss and time, and so cannot say how many routes it will try."""
    needs_gains: bool
    """Whether it must know which routes beat the default one, and not only which is the fastest."""

    def plan(self) -> tuple[list[Route], list[str]]:
        """The routes that it starts with, and notes on what follows them."""

    def run(self, evaluator: Evaluator, pinned_route: Route | None) -> None:
        """Have the evaluator measure routes. The finals then choose among them."""

    def reasons(self, route: Route) -> list[str]:
        """Why the winner is as it is."""

    def layer_losses(self, route: Route) -> LayerLosses | None:
        """What it measured of single layers on the way to this winner."""
        return None
