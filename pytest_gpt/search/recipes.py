"""Choosing among routes that have the whole graph in one low precision, and making the chosen one more accurate."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pytest_gpt.core.routes import KnobValues
from pytest_gpt.search.strategy import Evaluator
from pytest_gpt.store.journal import Measurement

_ONE_TIMING = 1.25
"""Routes that are nearer than this after one timing each must race."""
_CLEARLY_LESS = 0.8
"""A loss counts as smaller than another if it is under this much of it."""


def by_races(evaluator: Evaluator, rows: Sequence[Measurement]) -> Measurement:
    """Choose one of these timed recipes, of which the simplest is first.

    That one stays until another is faster, or as fast and more accurate.
    """
    fastest = min(row.timed.value for row in rows)
    best, *others = (row for row in rows if row.timed.value <= fastest * _ONE_TIMING)
    for row in others:
        if row.identity == best.identity:
            continue
        if not evaluator.fits(best) and is_more_accurate(row, best):
            if not evaluator.is_faster(best, row):
                best = row
        elif row.timed.low < best.timed.high and evaluator.is_faster(row, best):
            best = row
    return best


def is_more_accurate(row: Measurement, other: Measurement) -> bool:
    return typical_loss(row) < typical_loss(other) * _CLEARLY_LESS


def typical_loss(row: Measurement) -> float:
    """The loss by which routes are compared. It is infinite for one that gave none."""
    if row.typical is None:
        return math.inf
    return row.typical


def remedied(evaluator: Evaluator, row: Measurement, remedies: Sequence[Sequence[KnobValues]]) -> Measurement:
    """Apply remedies to a route until it is accurate, and return it timed.

    A remedy is a choice of changes, of which the best is kept if it clearly helps.
    """

    def loss(route: KnobValues) -> float:
        smooth = evaluator.smooth_loss(route)
        if smooth is not None:
            return smooth
        (measured,) = evaluator.measure([route], timed=False)
        return typical_loss(measured)

    route = row.route
    for changes in [*remedies, *remedies[:1]]:  # A greater loss, since cured, may have hidden what the first one gains.
        if _is_accurate(evaluator, route):
            break
        best = min([route | change for change in changes], key=loss)
        if loss(best) < loss(route) * _CLEARLY_LESS:
            route = best
    (result,) = evaluator.measure([route])
    if result.ratio is None:  # The remedied route does not run.
        return row
    return result


def _is_accurate(evaluator: Evaluator, route: KnobValues) -> bool:
    """Whether a route is accurate on `data` and on the holdout. It may still miss a budget."""
    (row,) = evaluator.measure([route], timed=False)
    if evaluator.fits(row):
        evaluator.admit(row)  # A failure on the holdout is written to the route's row, so that is read again.
    (row,) = evaluator.measure([route], timed=False)
    return evaluator.fits(row) and evaluator.has_room(row)
