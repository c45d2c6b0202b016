"""Choosing among routes that have the whole graph in one low precision, and making the chosen one more accurate."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pytest_gpt.core.routes import Route, parse_route
from pytest_gpt.search.strategy import Evaluator
from pytest_gpt.store.journal import Measurement

_ONE_TIMING = 1.25
"""Routes that are nearer than this after one timing each must race."""
_CLEARLY_LESS = 0.8


def by_races(evaluator: Evaluator, rows: Sequence[Measurement]) -> Measurement:
    """`rows` are timed, and the simplest is first. It stays until another is faster, or as fast and more accurate."""
    fastest = min(row.timed.value for row in rows)
    best, *others = (row for row in rows if row.timed.value <= fastest * _ONE_TIMING)
    for row in others:
        if row.identity == best.identity:
            continue
        if not evaluator.fits(best) and is_more_accurate(row, best):
            best = best if evaluator.is_faster(best, row) else row
        elif row.timed.low < best.timed.high and evaluator.is_faster(row, best):
            best = row
    return best


def is_more_accurate(row: Measurement, other: Measurement) -> bool:
    return _loss(row) < _loss(other) * _CLEARLY_LESS


def remedied(evaluator: Evaluator, row: Measurement, remedies: Sequence[Sequence[Route]]) -> Measurement:
    """Each remedy is a few changes, of which the best is kept if it clearly helps. None is tried without need."""

    def loss(route: Route) -> float:
        smooth = evaluator.smooth_loss(route)
        return _loss(evaluator.measure([route], timed=False)[0]) if smooth is None else smooth

    route = parse_route(row.route)
    for changes in [*remedies, *remedies[:1]]:  # A greater loss, since cured, may have hidden what the first one gains.
        if _is_accurate(evaluator, route):
            break
        losses = [(loss(changed), changed) for changed in (route | change for change in changes)]
        least, changed = min(losses, key=lambda pair: pair[0])
        if least < loss(route) * _CLEARLY_LESS:
            route = changed
    (result,) = evaluator.measure([route])
    return result if result.ratio else row


def _is_accurate(evaluator: Evaluator, route: Route) -> bool:
    """The holdout has its say, but not a budget."""
    (row,) = evaluator.measure([route], timed=False)
    if evaluator.fits(row):
        evaluator.admit(row)
    return evaluator.fits(evaluator.measure([route], timed=False)[0])


def _loss(row: Measurement) -> float:
    return math.inf if row.typical is None else row.typical
