"""From a finished sweep to its winner: the holdout, a race among the finalists, and one against the default."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from pytest_gpt.backends.protocol import Engine
from pytest_gpt.core.findings import Tally
from pytest_gpt.core.matched import Footprint
from pytest_gpt.core.problem import Problem, Step, counted
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.record import route_label
from pytest_gpt.guard.bench import UNSTEADY
from pytest_gpt.guard.sweep import Sweep, judged
from pytest_gpt.guard.worker.client import Fault
from pytest_gpt.store.journal import Row

_FINALISTS = 4
_TOO_LARGE = "over budget: "


@dataclass(frozen=True)
class Choice:
    """The engine under test, and how it came to be."""

    route: str
    engine: Engine
    speedup: float | None
    note: str = ""
    reasons: list[str] = dataclasses.field(default_factory=list)
    """Why the automatic search kept each layer in fp32."""
    cut: bool = False
    """Whether --trt-budget ended the search early."""


def select(sweep: Sweep, pinned_route: str | None = None) -> Choice:
    """The fastest route that passes its check again and again."""
    while True:
        choice = _fastest(sweep, pinned_route)
        twins = _twins(sweep, sweep.rows[choice.route])
        try:
            tally = sweep.bench.lapse(choice.engine, sweep.references)
        except Fault as fault:
            _strike(sweep, twins, fault)
            continue
        if tally is None:
            return choice
        _strike(sweep, twins, tally, f"; it passed before, so {UNSTEADY}")
        sweep.unsteady.append(choice.route)


def _twins(sweep: Sweep, row: Row) -> list[Row]:
    """Every row with this row's engine, itself included."""
    return [other for other in sweep.rows.values() if other.engine == row.engine]


def _strike(sweep: Sweep, twins: list[Row], cause: Tally | Fault, remark: str = "") -> None:
    for twin in twins:
        if isinstance(cause, Fault):
            failed = dataclasses.replace(twin, status=cause.status, message=str(cause))
        else:
            failed = judged(twin, cause)
        sweep.rows[twin.route] = dataclasses.replace(failed, message=failed.message + remark)
        sweep.admitted.discard(twin.route)


def _fastest(sweep: Sweep, pinned_route: str | None) -> Choice:
    """The pinned route keeps its place in a doubt, or noise could choose a winner that then loses to the pin."""
    default_passes = sweep.default.status == "ok" and admit(sweep, sweep.default)
    rivals = list(
        {tuple(row.engine): row for row in reversed(sweep.ranked()) if row.engine != sweep.default.engine}.values()
    )[::-1]
    finalists = _finalists(sweep, rivals, default_passes)
    pinned = sweep.rows.get(pinned_route) if pinned_route is not None else None
    holder = next((row for row in rivals if pinned and row.engine == pinned.engine), None)
    if holder and holder not in finalists:
        finalists += [holder] if admit(sweep, holder) else []
    if not finalists:
        if not default_passes:
            raise _no_route(sweep)
        why = f"no other route {'so far ' * sweep.cut}is both accurate and faster"
        return _default(sweep, why if len(sweep.rows) > 1 else "")

    # The more accurate route holds its place until another is faster beyond doubt.
    margin = sweep.bench.case.matched.latency.max_regression
    best, *challengers = sorted(finalists, key=lambda row: (row != holder, _place_in_a_draw(sweep, row)))
    engine = sweep.engine(sweep.rows[best.route])
    for row in challengers:
        other = sweep.engine(sweep.rows[row.route])
        more_accurate = (row.share or 0) < (best.share or 0)
        heats = sweep.bench.heats(other, engine)
        wins = heats.beats(GAIN if more_accurate else 1 / GAIN, hasty=best != holder)
        # A gain overall is of no use if it fails the pin's gate at one shape.
        if wins and (best != holder or max(heats.by_shape().values()) <= 1 + margin):
            best, engine = row, other
    if sweep.default.ratio is None:
        return Choice(best.route, engine, None, "the default route does not run, so there is no speed-up to report")
    heats = sweep.bench.heats(engine, sweep.engine(sweep.default))
    faster = heats.beats(1 / GAIN)
    speedup = 1 / heats.total().value
    if default_passes and not (faster or (best == holder and speedup > 1)):
        return _default(sweep, f"{best.route} was not clearly faster in a fresh race ({speedup:.2f}x)")
    return Choice(
        best.route, engine, speedup, "" if default_passes else f"the default route fails: {sweep.default.message}"
    )


def _finalists(sweep: Sweep, rivals: list[Row], default_passes: bool) -> list[Row]:
    """The fastest few, and the route that would win a draw, which noise may have ranked behind them."""
    finalists: list[Row] = []

    def has_a_chance(row: Row) -> bool:
        assert row.ratio is not None
        lead = finalists[0].ratio if finalists else None
        return not ((default_passes and row.ratio.low >= 1) or (lead and row.ratio.low > lead.high * GAIN))

    for row in rivals:
        if len(finalists) < _FINALISTS and has_a_chance(row) and admit(sweep, row):
            finalists.append(row)
    if len(finalists) == _FINALISTS:
        rest = filter(has_a_chance, rivals[rivals.index(finalists[-1]) + 1 :])
        first = min([*finalists, *rest], key=lambda row: _place_in_a_draw(sweep, row))
        if first not in finalists and admit(sweep, first):
            finalists.append(first)
    return finalists


def _place_in_a_draw(sweep: Sweep, row: Row) -> tuple[float, int]:
    return row.share or 0, list(sweep.rows).index(row.route)


def _default(sweep: Sweep, why: str) -> Choice:
    return Choice(sweep.default.route, sweep.engine(sweep.default), 1.0, why and f"the default route wins: {why}")


def admit(sweep: Sweep, row: Row) -> bool:
    """Check the budgets for size and memory, and the holdout. If one fails, so does every row with this engine."""
    holdout, limits = sweep.bench.case.holdout, sweep.bench.case.matched.footprint
    if row.route in sweep.admitted:
        return True
    # Another machine's CPU can give other int8 results.
    sets = [*([sweep.bench.case.data] if row.elsewhere else []), *([holdout] if holdout else [])]
    twins = _twins(sweep, row)
    try:
        if limits != Footprint() and (over := sweep.bench.footprint(sweep.engine(row)).over(limits)):
            sweep.rows.update({t.route: dataclasses.replace(t, message=_TOO_LARGE + "; ".join(over)) for t in twins})
            return False
        if not sets:
            return True
        tally = sweep.bench.accuracy(sweep.engine(row), sweep.references, sets)
    except Fault as fault:
        _strike(sweep, twins, fault)
        return False
    if not tally.passed:
        _strike(sweep, twins, tally)
        sweep.held_back += not row.elsewhere
        return False
    sweep.admitted.add(row.route)
    return True


def _no_route(sweep: Sweep) -> Problem:
    rows = list(sweep.rows.values())
    misses = [row for row in rows if row.status == "inaccurate"]
    statuses = [row.status for row in rows]
    tried = ("tried", ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)))
    table = Step("See every trial:", "--trt-tune -v")
    if large := [row for row in rows if row.message.startswith(_TOO_LARGE)]:
        return Problem(
            f"every accurate route is {large[-1].message}",
            "Add routes of a lower precision, or raise the budget.",
            table,
            verdict="over-budget",
            details=[("route", route_label(large[-1].route)), tried],
        )
    if not misses:
        return Problem(
            f"no route runs; the default route: {sweep.default.message}",
            table,
            verdict=sweep.default.status,
            details=[tried],
        )
    miss = min(misses, key=lambda row: math.inf if row.share is None else row.share)
    return Problem(
        f"no route passes, of {counted(len(rows), 'route')}; the nearest miss: {miss.message}",
        "Add routes that keep more in high precision, or check the references and the tolerance.",
        table,
        verdict="inaccurate",
        details=[("route", route_label(miss.route)), *((label, text) for label, text in miss.details), tried],
    )
