"""From a finished sweep to its winner: the holdout, a race among the finalists, and one against the default."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from pytest_gpt.core.advice import Action, Placeholder, Step
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.routes import Route
from pytest_gpt.core.verdicts import Origin, Status, Verdict
from pytest_gpt.limits.bench import Candidate, SourceFailed
from pytest_gpt.limits.determinism import UNSTEADY, steadiness
from pytest_gpt.limits.figures import GateResult
from pytest_gpt.limits.versus import VERSUS
from pytest_gpt.measure.versus import LongSample
from pytest_gpt.search.sweep import Sweep
from pytest_gpt.store.journal import Measurement

MORE_TIME = Step(f"Give each route more time, with {Placeholder.TIMEOUT}.", otherwise=True)

_FINALISTS = 4
_WORTH_VARYING = 1.1
_WORTH_VNNI = 1.1
_SAME_LOSS = 1.25
_NOT_PORTABLE = "load() refuses its engine on an x86 CPU without VNNI"


@dataclass(frozen=True)
class Finalist:
    """A route that the finals chose."""

    row: Measurement
    speedup: float | None
    note: str
    """Why it was chosen, where that is not plain."""


class Finals:
    def __init__(self, sweep: Sweep, pinned_route: Route | None, max_regression: float) -> None:
        """The pinned route keeps its place in a doubt, or noise could choose a winner that then loses to the pin."""
        self._sweep = sweep
        self._pinned_route = pinned_route
        self._max_regression = max_regression
        self._long_sample = LongSample(sweep.bench.workload, sweep.bench.worker)
        self.warnings: list[str] = []

    def winner(self) -> Finalist:
        """The fastest route that passes its check again and again."""
        sweep = self._sweep
        while True:
            chosen = self._fastest()
            failure = self._failed_repeat(chosen.row)
            if failure is None:
                if self._varies(chosen.row):
                    chosen = self._steady_rival(chosen)
                if not sweep.is_portable(chosen.row):
                    chosen = self._portable_rival(chosen)
                return chosen
            if failure is Verdict.INACCURATE:
                self.warnings.append(f"{chosen.row.route.label} was the fastest, but {UNSTEADY}")

    def _failed_repeat(self, row: Measurement) -> Verdict | None:
        sweep = self._sweep
        checks = [lambda: steadiness(sweep.bench, sweep.engine(row)), lambda: self._on_a_long_sample(row)]
        return sweep.first_failure(row, checks)

    def _on_a_long_sample(self, row: Measurement) -> Iterator[GateResult]:
        """A route that wins by its later tokens may be slow on a prompt. It must never make a long one a loss."""
        sweep = self._sweep
        is_default = row.identity == sweep.default.identity
        if is_default or sweep.default.status is not Verdict.OK or not sweep.bench.has_challenges:
            return
        own, default = (Candidate(str(one.route), sweep.engine(one), Origin.SEARCHED) for one in (row, sweep.default))
        with suppress(SourceFailed):  # The race against today's will say so.
            loss = self._long_sample.loss(own, default)
            if loss:
                self.warnings.append(f"{row.route.label} was the fastest on the samples, but {loss}")
                yield GateResult(VERSUS, Status.FAILED, loss, verdict=Verdict.OVER_BUDGET)

    def _varies(self, row: Measurement) -> bool:
        return self._sweep.bench.steadiness(self._sweep.engine(row)).spread is not None

    def _steady_rival(self, varying: Finalist) -> Finalist:
        """An engine whose outputs vary loses to a steady one that is only a little slower."""
        sweep, lead = self._sweep, varying.row
        for row in sweep.ranked():
            if row.identity == lead.identity or row.timed.low > lead.timed.high * _WORTH_VARYING * GAIN:
                continue
            if not sweep.admit(row) or self._failed_repeat(row):
                continue
            if not self._varies(row) and sweep.paired_timer(row, lead).beats(_WORTH_VARYING):
                return self._runner_up(row, f"{lead.route.label} was a little faster, but {UNSTEADY}")
        return varying

    def _portable_rival(self, winner: Finalist) -> Finalist:
        """An engine that is right only with VNNI loses to a portable one that is about as fast."""
        sweep, lead = self._sweep, winner.row
        for row in sweep.ranked():
            if row.timed.low > lead.timed.high * _WORTH_VNNI * GAIN or not sweep.is_portable(row):
                continue
            if not sweep.admit(row) or self._failed_repeat(row):
                continue
            if self._varies(row) and not self._varies(lead):
                continue
            if self._is_about_as_fast(row, lead):
                return self._runner_up(row, f"{lead.route.label} was about as fast, but {_NOT_PORTABLE}")
        note = f"no portable route is as fast and as accurate as the winner, and {_NOT_PORTABLE}"
        if winner.note:
            note = f"{winner.note}; {note}"
        return replace(winner, note=note)

    def _is_about_as_fast(self, row: Measurement, lead: Measurement) -> bool:
        if self._pinned_route is None:
            return not self._sweep.paired_timer(lead, row).beats(1 / _WORTH_VNNI)
        # It must still pass the race against the pin.
        return self._sweep.paired_timer(row, lead).beats(min(_WORTH_VNNI, 1 + self._max_regression))

    def _runner_up(self, row: Measurement, note: str) -> Finalist:
        """A route that wins in the fastest one's place."""
        sweep = self._sweep
        if row.identity == sweep.default.identity or sweep.default.ratio is None:
            return Finalist(row, sweep.speedup(row), note)
        timer = sweep.paired_timer(row, sweep.default)
        timer.beats(1 / GAIN)
        return Finalist(row, 1 / timer.total().value, note)

    def _fastest(self) -> Finalist:
        sweep = self._sweep
        default_passes = sweep.default.status is Verdict.OK and sweep.admit(sweep.default)
        distinct: dict[tuple[str, ...], Measurement] = {}
        for row in sweep.ranked():
            distinct.setdefault(row.identity, row)
        distinct.pop(sweep.default.identity, None)
        finalists = self._finalists(list(distinct.values()), default_passes)
        incumbent = None
        if self._pinned_route in sweep.rows:
            incumbent = distinct.get(sweep.rows[self._pinned_route].identity)
        if incumbent and incumbent not in finalists and sweep.admit(incumbent):
            finalists.append(incumbent)
        if not finalists:
            if not default_passes:
                raise _no_route(sweep)
            why = f"no other route {'so far ' if sweep.cut else ''}is both accurate and faster"
            return self._default(why if len(sweep.rows) > 1 else "")

        best = self._race(finalists, incumbent)
        if sweep.default.ratio is None:
            return Finalist(best, None, "the default route does not run, so there is no speed-up to report")
        timer = sweep.paired_timer(best, sweep.default)
        faster = timer.beats(1 / GAIN, stop_early=True)
        speedup = 1 / timer.total().value
        if default_passes and not (faster or (best == incumbent and speedup > 1)):
            return self._default(f"{best.route} was not clearly faster in a fresh race ({speedup:.2f}x)")
        if default_passes:
            return Finalist(best, speedup, "")
        return Finalist(best, speedup, f"the default route fails: {sweep.default.message}")

    def _finalists(self, rivals: list[Measurement], default_passes: bool) -> list[Measurement]:
        """The fastest few, and the route that would win a draw, which noise may have ranked behind them."""
        finalists: list[Measurement] = []

        def has_a_chance(row: Measurement) -> bool:
            behind = finalists and row.timed.low > finalists[0].timed.high * GAIN
            return not (behind or (default_passes and row.timed.low >= 1))

        for row in rivals:
            if len(finalists) < _FINALISTS and has_a_chance(row) and self._sweep.admit(row):
                finalists.append(row)
        if len(finalists) == _FINALISTS:
            rest = filter(has_a_chance, rivals[rivals.index(finalists[-1]) + 1 :])
            first = self._in_a_draw([*finalists, *rest])[0]
            if first not in finalists and self._sweep.admit(first):
                finalists.append(first)
        return finalists

    def _race(self, finalists: list[Measurement], incumbent: Measurement | None) -> Measurement:
        """The more accurate route holds its place until another is faster beyond doubt."""
        best, *challengers = sorted(self._in_a_draw(finalists), key=lambda row: row != incumbent)
        for row in challengers:
            more_accurate = _share(row) * _SAME_LOSS < _share(best)
            timer = self._sweep.paired_timer(row, best)
            wins = timer.beats(GAIN if more_accurate else 1 / GAIN, stop_early=best != incumbent)
            # A gain overall is of no use if it fails the pin's gate at one shape.
            if wins and (best != incumbent or max(timer.by_shape().values()) <= 1 + self._max_regression):
                best = row
        return best

    def _in_a_draw(self, rows: list[Measurement]) -> list[Measurement]:
        """The most accurate first, and of those that are about as accurate, the simplest."""
        level, default = min(map(_share, rows)) * _SAME_LOSS, self._sweep.default.route

        def place(row: Measurement) -> tuple[float, int, int]:
            changes = row.route.items() - default.items()
            return max(_share(row), level), len(changes), list(self._sweep.rows).index(row.route)

        return sorted(rows, key=place)

    def _default(self, why: str) -> Finalist:
        return Finalist(self._sweep.default, 1.0, f"the default route wins: {why}" if why else "")


def _share(row: Measurement) -> float:
    """Less than a thousandth of the tolerance is rounding, and makes no route the more accurate."""
    return round(row.share or 0, 3)


def _no_route(sweep: Sweep) -> Problem:
    rows = list(sweep.rows.values())
    misses = [row for row in rows if row.status is Verdict.INACCURATE]
    statuses = [row.status for row in rows]
    tried = ("tried", ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)))
    steps = [Step("See every trial:", Action.SHOW_TRIALS)]
    if Verdict.TIMEOUT in statuses:
        steps.append(MORE_TIME)
    large = [row for row in rows if row.over_budget]
    if large:
        return Problem(
            f"every accurate route is {large[-1].message}",
            "Add routes of a lower precision, or raise the budget.",
            *steps,
            verdict=Verdict.OVER_BUDGET,
            details=[("route", large[-1].route.label), tried],
        )
    varying = [row for row in rows if row.status is Verdict.NONDETERMINISTIC]
    if varying:
        return Problem(
            f"no route is both accurate and deterministic: {varying[0].message}",
            "Add other routes, such as static int8 for dynamic, or ask for less with determinism=.",
            *steps,
            verdict=Verdict.NONDETERMINISTIC,
            details=[("route", varying[0].route.label), tried],
        )
    if not misses:
        headline = f"no route runs; the default route: {sweep.default.message}"
        return Problem(headline, *steps, verdict=sweep.default.status, details=[tried])
    miss = min(misses, key=lambda row: math.inf if row.share is None else row.share)
    return Problem(
        f"no route passes, of {counted(len(rows), 'route')}; the nearest miss: {miss.message}",
        "Add routes that keep more in high precision, or check the references and the tolerance.",
        *steps,
        verdict=Verdict.INACCURATE,
        details=[("route", miss.route.label), *((label, text) for label, text in miss.details), tried],
    )
