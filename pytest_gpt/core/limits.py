"""`Tolerance` and `Latency`: the limits that a user declares."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from pytest_gpt.core.problem import nearest

POOLED_METRICS = ("labels", "overlap")
"""These are averaged over all rows of a set. Under any other the worst sample decides."""
METRICS = ("l0", "l1", "l2", "lInf", "cos")
SQUARED_METRICS = ("l2", "cos", "kl")
"""These grow with the square of a small error."""
_NAMES = (*METRICS, "kl", *POOLED_METRICS, "indices")

LossFunction = Callable[[Any, Any], float]
View = Callable[[Mapping[str, Any], Mapping[str, Any]], Any]


@dataclass(frozen=True, init=False)
class Tolerance:
    """How far an engine's outputs may be from the references. It fails at `loss >= threshold`; loss 0 passes.

    Args:
        metric: `l0`, `l1`, `l2`, `lInf`, `cos`, `kl`, `labels`, `overlap` or `indices` in any letter case, or a
            function `(output, reference) -> loss`.
        threshold: The limit for the worst output of the worst sample; for `labels` and `overlap`, for a whole set.
        atol: For `l0`: an element differs when it is more than `atol + rtol * abs(reference)` away. Default 1e-5.
        rtol: See `atol`. Default 1e-5.
        on: A function `(outputs, inputs) -> array`, whose result is judged in place of the raw outputs.
        k: For `overlap`: how many of the best scores are compared.
        scores: For `indices`: the name of the output or input that they index, or a function
            `(references, inputs) -> array`.
    """

    metric: str | LossFunction
    threshold: float
    atol: float | None
    rtol: float | None
    on: View | None
    k: int | None
    scores: str | View | None

    def __init__(
        self,
        metric: str | LossFunction,
        threshold: float,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        on: View | None = None,
        k: int | None = None,
        scores: str | View | None = None,
    ) -> None:
        __tracebackhide__ = True
        if isinstance(metric, str):
            spelled = {name.lower(): name for name in _NAMES}
            if metric.lower() not in spelled:
                raise ValueError(f"Tolerance: there is no metric {metric!r}. {nearest(metric, _NAMES)}")
            metric = spelled[metric.lower()]
        elif not callable(metric):
            raise TypeError(f'Tolerance: the metric is a name or a function, not {metric!r}. Try "cos".')
        if metric == "l0":
            atol = _number("Tolerance: atol", 1e-5 if atol is None else atol)
            rtol = _number("Tolerance: rtol", 1e-5 if rtol is None else rtol)
        elif atol is not None or rtol is not None:
            raise ValueError('Tolerance: atol and rtol belong to the metric "l0". Remove them, or use "l0".')
        if on is not None and not callable(on):
            raise TypeError(
                f"Tolerance: on= takes a function (outputs, inputs) -> array, not {on!r}. "
                "To judge outputs one by one, give a dict of tolerances by output name."
            )
        if (metric == "overlap") != (k is not None):
            raise ValueError(
                'Tolerance: k= and the metric "overlap" go together, as in Tolerance("overlap", 0.1, k=5).'
            )
        if k is not None and (isinstance(k, bool) or not isinstance(k, Integral) or k < 1):
            raise ValueError(f"Tolerance: k must be a whole number above 0, not {k!r}.")
        if (metric == "indices") != (isinstance(scores, str) or callable(scores)) or (scores and metric != "indices"):
            raise ValueError(
                'Tolerance: scores= and the metric "indices" go together, as in Tolerance("indices", 0, scores="x").'
            )
        threshold = _number("Tolerance: threshold", threshold)
        vars(self).update(
            metric=metric, threshold=threshold, atol=atol, rtol=rtol, on=on, k=k and int(k), scores=scores
        )


@dataclass(frozen=True, init=False)
class Latency:
    """How slow an engine may be.

    Args:
        max_regression: How much slower than the pinned engine it may be in a race; 0.05 is 5%.
        budget_ms: A limit on the time of one call, at every timed shape.
        percentile: The share of calls, in percent, that must be within `budget_ms`. Above 50, the race gates it too.
    """

    max_regression: float
    budget_ms: float | None
    percentile: float

    def __init__(self, max_regression: float = 0.05, budget_ms: float | None = None, percentile: float = 50) -> None:
        __tracebackhide__ = True
        max_regression = _number("Latency: max_regression", max_regression)
        if budget_ms is not None and (budget_ms := _number("Latency: budget_ms", budget_ms)) == 0:
            raise ValueError("Latency: budget_ms must be above 0. Leave it out for no budget.")
        percentile = _number("Latency: percentile", percentile)
        if not 1 <= percentile <= 99.9:
            raise ValueError(f"Latency: percentile must be from 1 to 99.9, not {percentile:g}. The median is 50.")
        vars(self).update(max_regression=max_regression, budget_ms=budget_ms, percentile=percentile)


def _number(what: str, value: object) -> float:
    __tracebackhide__ = True
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, not {value!r}.")
    if not math.isfinite(value) or float(value) < 0:
        raise ValueError(f"{what} must be finite and not negative, not {value!r}.")
    return float(value)
