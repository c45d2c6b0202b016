"""`Tolerance`: how far an engine's outputs may be from the references, as it is declared and as a pin stores it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from pytest_gpt.core.identity import function_name
from pytest_gpt.core.problem import checked_number, listing, nearest
from pytest_gpt.core.schema import UNLESS_EMPTY

POOLED_METRICS = ("labels", "overlap")
"""These are averaged over all rows of a set. Under any other the worst sample decides."""
METRICS = ("l0", "l1", "l2", "lInf", "cos")
SQUARED_METRICS = ("l2", "cos", "kl")
"""These grow with the square of a small error."""
_NAMES = (*METRICS, "kl", *POOLED_METRICS, "indices")
_ANY_FUNCTION = "()"
PROBE_ROUNDING = 0.01
"""The share by which a probe may differ on another machine."""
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
        share: In place of the worst sample: the holdout must show, with 95% confidence, that at least this share of
            such inputs is within the threshold.
    """

    metric: str | LossFunction
    threshold: float
    atol: float | None
    rtol: float | None
    on: View | None
    k: int | None
    scores: str | View | None
    share: float | None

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
        share: float | None = None,
    ) -> None:
        __tracebackhide__ = True
        metric = _checked_metric(metric)
        if metric == "l0":
            atol = checked_number("Tolerance: atol", 1e-5 if atol is None else atol)
            rtol = checked_number("Tolerance: rtol", 1e-5 if rtol is None else rtol)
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
        if k is not None:
            if isinstance(k, bool) or not isinstance(k, Integral) or k < 1:
                raise ValueError(f"Tolerance: k must be a whole number above 0, not {k!r}.")
            k = int(k)
        names_scores = isinstance(scores, str) or callable(scores)
        if (metric == "indices") != names_scores or (scores and not names_scores):
            raise ValueError(
                'Tolerance: scores= and the metric "indices" go together, as in Tolerance("indices", 0, scores="x").'
            )
        threshold = checked_number("Tolerance: threshold", threshold)
        if share is not None:
            share = checked_number("Tolerance: share", share, signed=True)
            if not 0 < share < 1:
                raise ValueError(
                    f"Tolerance: share must lie between 0 and 1, as 0.99 does, not {share:g}. "
                    "To hold every sample to the threshold, leave it out."
                )
        vars(self).update(
            metric=metric, threshold=threshold, atol=atol, rtol=rtol, on=on, k=k, scores=scores, share=share
        )


def _checked_metric(metric: str | LossFunction) -> str | LossFunction:
    """A function as it is, and a name in its documented spelling."""
    __tracebackhide__ = True
    if isinstance(metric, str):
        spelled = {name.lower(): name for name in _NAMES}
        if metric.lower() not in spelled:
            raise ValueError(f"Tolerance: there is no metric {metric!r}. {nearest(metric, _NAMES)}")
        return spelled[metric.lower()]
    if not callable(metric):
        raise TypeError(f'Tolerance: the metric is a name or a function, not {metric!r}. Try "cos".')
    return metric


def stored_name(declared: str | Callable[..., Any]) -> str:
    """A name as it is, and a function as `name()`."""
    if callable(declared):
        return f"{function_name(declared)}()"
    return declared


def without_function_name(stored: str | None) -> str | None:
    """A `stored_name` for comparing. A function is known by its probes, and its name is only there for the reader."""
    if stored and stored.endswith("()"):
        return _ANY_FUNCTION
    return stored


@dataclass(frozen=True)
class RuleSpec:
    """A rule as a pin stores it. A function appears as `name()`, and in format 1 as `name@digest`."""

    metric: str
    threshold: float
    outputs: list[str]
    atol: float | None = None
    rtol: float | None = None
    on: str | None = None
    k: int | None = None
    scores: str | None = None
    probes: str | None = None
    """For a rule with a function: its losses on fixed perturbations of the references."""
    share: float | None = field(default=None, metadata=UNLESS_EMPTY)

    def __str__(self) -> str:
        text = f"{self.metric} < {self.threshold:g}"
        if self.atol is not None:
            text += f" (atol {self.atol:g}, rtol {self.rtol or 0:g})"
        if self.k:
            text += f" (k {self.k})"
        elif self.scores:
            text += f" (into {self.scores})"
        if self.share:
            text += f" (share {self.share:g})"
        return f"{text} on {self.on or listing(self.outputs)}"

    def is_as_strict_as(self, other: RuleSpec) -> bool:
        """Whether passing this rule implies passing `other`, on the outputs that they share."""
        return (
            self._kind() == other._kind()
            and self.threshold <= other.threshold
            and (self.atol or 0) <= (other.atol or 0)
            and (self.rtol or 0) <= (other.rtol or 0)
            and self._asks_for_the_share_of(other)
            and not self._has_lower_probes_than(other)
        )

    def is_equal_to(self, other: RuleSpec) -> bool:
        return self.outputs == other.outputs and self.is_as_strict_as(other) and other.is_as_strict_as(self)

    @property
    def has_function(self) -> bool:
        return _ANY_FUNCTION in self._kind()

    def unprobed(self) -> RuleSpec:
        """A copy without probes or digests, for a comparison in which nothing is known of what its functions do."""
        metric = _without_digest(self.metric) or ""
        return replace(
            self, metric=metric, on=_without_digest(self.on), scores=_without_digest(self.scores), probes=None
        )

    def _kind(self) -> tuple[object, ...]:
        """What two rules must share for their thresholds to be comparable."""
        return self.k, *map(without_function_name, (self.metric, self.on, self.scores))

    def _asks_for_the_share_of(self, other: RuleSpec) -> bool:
        """The rule of the worst sample is stricter than any share. That of a whole set's mean is another kind."""
        if self.metric in POOLED_METRICS and (self.share is None) != (other.share is None):
            return False
        return (self.share or 1) >= (other.share or 1)

    def _has_lower_probes_than(self, other: RuleSpec) -> bool:
        """Whether its functions give some error less loss, beyond rounding. NaN is lower than nothing."""
        if not (self.probes and other.probes):
            return False
        slack = PROBE_ROUNDING * other.threshold
        pairs = zip(map(float, self.probes.split()), map(float, other.probes.split()), strict=False)
        return any(mine < theirs * (1 - PROBE_ROUNDING) - slack for mine, theirs in pairs)


def _without_digest(stored: str | None) -> str | None:
    """Format 1's `name@digest` as `name()`."""
    if stored is None:
        return None
    return re.sub(r"@[0-9a-f]{12}$", "()", stored)
