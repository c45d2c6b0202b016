"""What a score can show, found by spoiling the source model's rows in fixed ways."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.limits.accuracy.findings import ScoreResult
from pytest_gpt.limits.accuracy.score import Rows, ScoredSet, is_same_row, name_of

_CONSTANTS = 4
_UNSEEN_ROWS = 3
"""Where no row differs, this many may still be expected to, at 95%."""
_TRIES = 8
_SHARES = (0.02, 0.1, 0.3, 1.0)


def refuse_vacuous(scored: ScoredSet) -> None:
    """Refuse a score that a constant answer would meet."""
    source, name = scored.source_value(), name_of(scored.score)
    if not scored.source:
        raise Problem(f"the score {name} guards nothing: it has no rows", "Add samples on which the model answers.")
    values = [(row, scored.value_or_none([row] * len(scored.source))) for row in _constants(scored)]
    passing = [(row, value) for row, value in values if value is not None and scored.passes(value, source)]
    # Rows that are losses already, as for a perplexity, are no answers: that a low one passes says nothing.
    moved = scored.value_or_none(_spoiled(scored.source, 1.0, 0))
    are_answers = moved is None or not math.isclose(moved, source) or _all_alike(scored.truth)
    if passing and (are_answers or len(passing) == len(values)):
        row, value = passing[0]
        worse = not scored.score.lower_is_better and scored.worse_by(value, source) < 0
        raise Problem(
            f"the score {name} guards nothing: the constant answer {' '.join(repr(row).split())[:40]} would score "
            f"{value:.4g} and pass; the source model has {source:.4g}",
            *(["If the metric is an error or a loss, add lower_is_better=True."] if worse else []),
            "Tighten max_drop or limit, choose a metric that weighs rare answers, or use more varied samples.",
            details=[("samples", f"{scored.samples[0][0]} and {len(scored.samples) - 1:,} more")],
        )


def too_few_rows(scored: ScoredSet, result: ScoreResult) -> str | None:
    """A warning, if chance alone could hide a drop of the allowed size."""
    allowed = scored.allowed_drop(result.source)
    doubt = 0.0 if result.low is None or result.high is None else (result.high - result.low) / 2
    if result.low == result.high:
        share = min(1.0, _UNSEEN_ROWS / len(scored.source))
        values = [scored.value_or_none(_spoiled(scored.source, share, seed)) for seed in range(_TRIES)]
        moves = [abs(value - result.source) for value in values if value is not None]
        doubt = sum(moves) / len(moves) if moves else 0.0
    if doubt <= allowed or allowed <= 0:
        return None
    return (
        f"thin data: {counted(result.rows, 'row')} of the {result.set} are too few to show a drop of {allowed:.3g} "
        f"in {result.name}, since chance moves it by {doubt:.2g}; add samples"
    )


def probes(scored: ScoredSet, noisy: Sequence[ScoredSet]) -> Iterator[float]:
    """The source's score, then its drops: with rows mixed up, and from `noisy` outputs. Pins store them in order."""
    source = scored.value_or_none(scored.source)
    yield math.nan if source is None else source
    for rows in [*(_spoiled(scored.source, share, 0) for share in _SHARES), *(one.engine for one in noisy)]:
        value = scored.value_or_none(rows)
        yield math.inf if value is None or source is None else scored.worse_by(value, source)


def _spoiled(rows: Rows, share: float, seed: int) -> Rows:
    """With some rows replaced, each by another that differs from it if one is near."""
    order, spoiled = np.random.RandomState(seed).permutation(len(rows)).tolist(), list(rows)
    if share == 1 or not rows:
        for place, other in zip(order, order[1:] + order[:1], strict=True):
            spoiled[place] = rows[other]
        return spoiled
    for at in range(math.ceil(share * len(rows))):
        others = (rows[order[(at + step) % len(rows)]] for step in range(1, _TRIES))
        spoiled[order[at]] = next((row for row in others if not is_same_row(row, rows[order[at]])), rows[order[at]])
    return spoiled


def _constants(scored: ScoredSet) -> Rows:
    rows = scored.source
    if isinstance(rows[0], np.ndarray) and rows[0].dtype.kind in "fiub":
        alike = [row for row in rows if np.shape(row) == rows[0].shape]
        mean, ends = sum(row / len(alike) for row in alike), [end(alike, key=np.sum) for end in (min, max)]
        return [np.zeros_like(rows[0]), np.asarray(mean).astype(rows[0].dtype), *ends, *rows[:_CONSTANTS]]
    if not all(isinstance(row, str | int | float) for row in rows):
        return rows[:_CONSTANTS]
    plain: list[Any] = [row for row in (*rows, *scored.truth) if type(row) is type(rows[0])]
    common = [row for row, _ in Counter(plain).most_common(_CONSTANTS)]
    middle = [sum(plain) / len(plain)] if isinstance(rows[0], float) else []
    return [*common, min(plain), max(plain), *middle, type(rows[0])()]


def _all_alike(rows: Rows) -> bool:
    return all(is_same_row(row, rows[0]) for row in rows)
