"""From a finished sweep to its winner: the holdout, a race among the finalists, and one against the default."""

from __future__ import annotations

import math
from dataclasses import replace

from pytest_gpt.core.advice import Action, Step, Term
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.routes import parse_route, route_label
from pytest_gpt.core.verdicts import Origin, Verdict
from pytest_gpt.limits.bench import Candidate
from pytest_gpt.limits.determinism import UNSTEADY, steadiness
from pytest_gpt.search.sweep import Sweep
from pytest_gpt.store.journal import Measurement

MORE_TIME = Step(f"Give each route more time, with {Term.TIMEOUT}.", otherwise=True)

_FINALISTS = 4
_WORTH_VARYING = 1.1
_WORTH_VNNI = 1.1
_SAME_LOSS = 1.25
_NOT_PORTABLE = "load() refuses its engine on an x86 CPU without VNNI"


class Finals:
    def __init__(self, sweep: Sweep, pinned_route: str | None, max_regression: float) -> None:
        """The pinned route keeps its place in a doubt, or noise could choose a winner that then loses to the pin."""
        self._sweep = sweep
        self._pinned_route = pinned_route
        self._max_regression = max_regression
        self.warnings: list[str] = []

    def winner(self) -> Candidate:
        """The fastest route that passes its check again and again."""
        sweep = self._sweep
        while True:
            candidate = self._fastest()
            failure = self._failed_repeat(sweep.rows[candidate.route])
            if failure is None:
                if self._varies(candidate.engine):
                    candidate = self._steady_rival(candidate)
                if not sweep.is_portable(sweep.rows[candidate.route]):
                    candidate = self._portable_rival(candidate)
                return candidate
            if failure is Verdict.INACCURATE:
                self.warnings.append(f"{route_label(candidate.route)} was the fastest, but {UNSTEADY}")

    def _failed_repeat(self, row: Measurement) -> Verdict | None:
        sweep = self._sweep
        return sweep.first_failure(row, [lambda: steadiness(sweep.bench, sweep.engine(row))])

    def _varies(self, engine: Engine) -> bool:
        return self._sweep.bench.steadiness(engine).spread is not None

    def _steady_rival(self, varying: Candidate) -> Candidate:
        """An engine whose outputs vary loses to a steady one that is only a little slower."""
        sweep, lead = self._sweep, self._sweep.rows[varying.route]
        for row in sweep.ranked():
            if row.identity == lead.identity or row.timed.low > lead.timed.high * _WORTH_VARYING * GAIN:
                continue
            if not sweep.admit(row) or self._failed_repeat(row):
                continue
            if not self._varies(sweep.engine(row)) and sweep.paired_timer(row, lead).beats(_WORTH_VARYING):
                return self._runner_up(row, f"{route_label(lead.route)} was a little faster, but {UNSTEADY}")
        return varying

    def _portable_rival(self, winner: Candidate) -> Candidate:
        """An engine that is right only with VNNI loses to a portable one that is about as fast."""
        sweep, lead = self._sweep, self._sweep.rows[winner.route]
        for row in sweep.ranked():
            if row.timed.low > lead.timed.high * _WORTH_VNNI * GAIN or not sweep.is_portable(row):
                continue
            if not sweep.admit(row) or self._failed_repeat(row):
                continue
            if self._varies(sweep.engine(row)) and not self._varies(winner.engine):
                continue
            if self._is_about_as_fast(row, lead):
                return self._runner_up(row, f"{route_label(lead.route)} was about as fast, but {_NOT_PORTABLE}")
        note = f"no portable route is as fast and as accurate as the winner, and {_NOT_PORTABLE}"
        if winner.note:
            note = f"{winner.note}; {note}"
        return replace(winner, note=note)

    def _is_about_as_fast(self, row: Measurement, lead: Measurement) -> bool:
        if self._pinned_route is None:
            return not self._sweep.paired_timer(lead, row).beats(1 / _WORTH_VNNI)
        # It must still pass the race against the pin.
        return self._sweep.paired_timer(row, lead).beats(min(_WORTH_VNNI, 1 + self._max_regression))

    def _runner_up(self, row: Measurement, note: str) -> Candidate:
        """A route that wins in the fastest one's place."""
        sweep = self._sweep
        if row.identity == sweep.default.identity or sweep.default.ratio is None:
            return self._candidate(row, sweep.speedup(row), note)
        timer = sweep.paired_timer(row, sweep.default)
        timer.beats(1 / GAIN)
        return self._candidate(row, 1 / timer.total().value, note)

    def _fastest(self) -> Candidate:
        sweep = self._sweep
        default_passes = sweep.default.status is Verdict.OK and sweep.admit(sweep.default)
        distinct: dict[tuple[str, ...], Measurement] = {}
        for row in sweep.ranked():
            distinct.setdefault(row.identity, row)
        distinct.pop(sweep.default.identity, None)
        finalists = self._finalists(list(distinct.values()), default_passes)
        pinned = None if self._pinned_route is None else sweep.rows.get(self._pinned_route)
        incumbent = distinct.get(pinned.identity) if pinned else None
        if incumbent and incumbent not in finalists and sweep.admit(incumbent):
            finalists.append(incumbent)
        if not finalists:
            if not default_passes:
                raise _no_route(sweep)
            why = f"no other route {'so far ' if sweep.cut else ''}is both accurate and faster"
            return self._default(why if len(sweep.rows) > 1 else "")

        best = self._race(finalists, incumbent)
        if sweep.default.ratio is None:
            return self._candidate(best, None, "the default route does not run, so there is no speed-up to report")
        timer = sweep.paired_timer(best, sweep.default)
        faster = timer.beats(1 / GAIN, stop_early=True)
        speedup = 1 / timer.total().value
        if default_passes and not (faster or (best == incumbent and speedup > 1)):
            return self._default(f"{best.route} was not clearly faster in a fresh race ({speedup:.2f}x)")
        return self._candidate(
            best, speedup, "" if default_passes else f"the default route fails: {sweep.default.message}"
        )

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
        level, default = min(map(_share, rows)) * _SAME_LOSS, parse_route(self._sweep.default.route)

        def place(row: Measurement) -> tuple[float, int, int]:
            changes = parse_route(row.route).items() - default.items()
            return max(_share(row), level), len(changes), list(self._sweep.rows).index(row.route)

        return sorted(rows, key=place)

    def _default(self, why: str) -> Candidate:
        return self._candidate(self._sweep.default, 1.0, why and f"the default route wins: {why}")

    def _candidate(self, row: Measurement, speedup: float | None, note: str) -> Candidate:
        return Candidate(row.route, self._sweep.engine(row), Origin.SEARCHED, speedup, note, cut=self._sweep.cut)


def _share(row: Measurement) -> float:
    """Less than a thousandth of the tolerance is rounding, and makes no route the more accurate."""
    return round(row.share or 0, 3)


def _no_route(sweep: Sweep) -> Problem:
    rows = list(sweep.rows.values())
    misses = [row for row in rows if row.status is Verdict.INACCURATE]
    statuses = [row.status for row in rows]
    tried = ("tried", ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)))
    steps = [Step("See every trial:", Action.SHOW_TRIALS), *([MORE_TIME] if Verdict.TIMEOUT in statuses else [])]
    if large := [row for row in rows if row.over_budget]:
        return Problem(
            f"every accurate route is {large[-1].message}",
            "Add routes of a lower precision, or raise the budget.",
            *steps,
            verdict=Verdict.OVER_BUDGET,
            details=[("route", route_label(large[-1].route)), tried],
        )
    if varying := [row for row in rows if row.status is Verdict.NONDETERMINISTIC]:
        return Problem(
            f"no route is both accurate and deterministic: {varying[0].message}",
            "Add other routes, such as static int8 for dynamic, or ask for less with determinism=.",
            *steps,
            verdict=Verdict.NONDETERMINISTIC,
            details=[("route", route_label(varying[0].route)), tried],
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
        details=[("route", route_label(miss.route)), *((label, text) for label, text in miss.details), tried],
    )
