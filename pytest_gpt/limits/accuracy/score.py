"""A `Score` on a whole set: the rows that its metric gets, and how the engine's score stands against the source's."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np

from pytest_gpt.core.advice import Step
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.plain_values import for_user
from pytest_gpt.core.problem import Problem, checked_number, counted, reason, user_code
from pytest_gpt.limits.accuracy.findings import Finding, ScoreResult
from pytest_gpt.limits.accuracy.tolerance import (
    View,
)

Rows = list[Any]

_MOST_DRAWS, _FEWEST_DRAWS = 1000, 20
_SECONDS_FOR = {200: 1.0, 0: 15.0}
"""With this many draws, the bootstrap ends after that time."""
_SAMPLES_TO_RESAMPLE = 20
"""The rows of one sample go together, so whole samples are drawn where there are enough."""
_ROUNDING = 0.01
_FLOAT_NOISE = 1e-9
_ONE_ROW = "if its length may vary, make it one row, as in [tokens]"


@dataclass(frozen=True, init=False)
class Score:
    """Your own metric, taken over the whole of `data` and again over the holdout. It goes in `tolerance=`.

    Args:
        metric: A function `(truth_rows, predicted_rows) -> score` of two lists.
        on: The output that gives the predicted rows, or a function `(outputs, sample) -> rows`.
        truth: The key of the samples that holds the true rows. By default the source model's rows are the truth.
        max_drop: How much worse than the source model the engine may score, in the metric's own unit.
        limit: The worst score that passes.
        lower_is_better: For an error rate, a perplexity or the like.
    """

    metric: Callable[[list[Any], list[Any]], Any]
    on: str | View
    truth: str | None
    max_drop: float | None
    limit: float | None
    lower_is_better: bool

    def __init__(
        self,
        metric: Callable[[list[Any], list[Any]], Any],
        *,
        on: str | View,
        truth: str | None = None,
        max_drop: float | None = None,
        limit: float | None = None,
        lower_is_better: bool = False,
    ) -> None:
        __tracebackhide__ = True
        if not callable(metric):
            raise TypeError(f"Score: the metric is a function (truth_rows, predicted_rows) -> score, not {metric!r}.")
        if not (isinstance(on, str) or callable(on)):
            raise TypeError(f"Score: on= takes an output's name or a function (outputs, sample) -> rows, not {on!r}.")
        if not isinstance(truth, str | None):
            raise TypeError(f'Score: truth= takes a key of the samples, as in truth="label", not {repr(truth)[:60]}.')
        if not isinstance(lower_is_better, bool):
            raise TypeError(f"Score: lower_is_better is True or False, not {lower_is_better!r}.")
        if max_drop is None and limit is None:
            raise ValueError("Score: give max_drop=, limit= or both. Without them any engine would pass.")
        max_drop = None if max_drop is None else checked_number("Score: max_drop", max_drop)
        limit = None if limit is None else checked_number("Score: limit", limit, signed=True)
        vars(self).update(
            metric=metric, on=on, truth=truth, max_drop=max_drop, limit=limit, lower_is_better=lower_is_better
        )


@dataclass(frozen=True)
class ScoreSpec:
    """The names of its functions are only there for the reader."""

    metric: str
    on: str
    truth: str | None
    max_drop: float | None
    limit: float | None
    lower_is_better: bool
    probes: str = ""
    """How far it drops on fixed faults in the references."""

    def __post_init__(self) -> None:
        list(map(float, self.probes.split()))

    def __str__(self) -> str:
        limits = [] if self.max_drop is None else [f"max_drop {self.max_drop:g}"]
        limits += [] if self.limit is None else [f"at {'most' if self.lower_is_better else 'least'} {self.limit:g}"]
        return f"{self.metric} on {self.on} against {self.truth or 'the source model'} ({', '.join(limits)})"

    def is_as_strict_as(self, other: ScoreSpec) -> bool:
        if self._kind() != other._kind() or self._drops_less_than(other):
            return False
        if other.max_drop is not None and (self.max_drop is None or self.max_drop > other.max_drop):
            return False
        if other.limit is None or self.limit is None:
            return other.limit is None
        return self.limit <= other.limit if self.lower_is_better else self.limit >= other.limit

    def is_equal_to(self, other: ScoreSpec) -> bool:
        return self.is_as_strict_as(other) and other.is_as_strict_as(self)

    def _kind(self) -> tuple[object, ...]:
        return "()" if self.on.endswith("()") else self.on, self.truth, self.lower_is_better

    def _drops_less_than(self, other: ScoreSpec) -> bool:
        """The first probe is the source model's own score, which a `limit` must not be met by raising."""
        if not (self.probes and other.probes):
            return False
        (source, *mine), (pinned_source, *theirs) = (map(float, spec.probes.split()) for spec in (self, other))
        gain = pinned_source - source if self.lower_is_better else source - pinned_source
        slack = _ROUNDING * (other.max_drop or 0) + 1e-9
        if other.limit is not None and gain > 1e-4 * abs(pinned_source) + slack:
            return True
        return any(abs(a) < abs(b) * (1 - _ROUNDING) - slack for a, b in zip(mine, theirs, strict=False))


def name_of(score: Score) -> str:
    return function_name(score.metric)


def rows_of(value: Any) -> Rows:
    """An array or a list has a row for each index of its first axis. Anything else is one row."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray | np.generic):
        return list(np.asarray(value)) if value.ndim > 1 else np.atleast_1d(value).tolist()
    return list(value) if isinstance(value, list | tuple) else [value]


def predicted(score: Score, outputs: Arrays, sample: Mapping[str, Any]) -> Rows:
    if not callable(score.on):
        return _numbers_as_arrays(rows_of(for_user(outputs[score.on])))
    with np.errstate(all="ignore"):
        rows = score.on({name: for_user(array) for name, array in outputs.items()}, copy.deepcopy(sample))
    if rows is None:
        raise ValueError("it returned None")
    return rows_of(rows)


def _numbers_as_arrays(rows: Rows) -> Rows:
    """As they are where all rows happen to have one length."""
    numeric = [isinstance(row, list) and all(isinstance(item, Number) for item in row) for row in rows]
    return [np.array(row) if is_numeric else row for row, is_numeric in zip(rows, numeric, strict=True)]


@dataclass
class ScoredSet:
    """One score's rows, on `data` or on the holdout."""

    score: Score
    set: str
    truth: Rows = field(default_factory=list)
    source: Rows = field(default_factory=list)
    engine: Rows = field(default_factory=list)
    samples: list[tuple[str, range]] = field(default_factory=list)
    """Each one's label and rows."""
    fault: str = ""
    """Why the engine's outputs have no score."""

    def add(self, label: str, outputs: Arrays, references: Arrays, sample: Mapping[str, Any]) -> None:
        score = self.score
        on = f"{function_name(score.on)}()" if callable(score.on) else f'"{score.on}"'
        with user_code(f"tolerance: at {label}, on={on}"):
            source = predicted(score, references, sample)
        truth = source if score.truth is None else rows_of(sample[score.truth])
        if len(truth) != len(source):
            raise Problem(
                f'{label}: the truth "{score.truth}" has {counted(len(truth), "row")}, and {on} has {len(source):,}',
                "Give one truth for each row. An array has a row for each index of its first axis; a string is one.",
            )
        try:
            engine = source if outputs is references else predicted(score, outputs, sample)
            fits = len(engine) == len(truth)
            fault = "" if fits else f"{on} has {counted(len(engine), 'row')}, the truth {len(truth):,}; {_ONE_ROW}"
        except Exception as error:  # It has just worked on the reference, so the engine's outputs are at fault.
            fault = f"on={on} raised {reason(error)}"
        if fault:
            self.fault, engine = self.fault or f"cannot be taken: at {label}, {fault}", source
        self.samples.append((label, range(len(self.truth), len(self.truth) + len(truth))))
        self.truth += truth
        self.source += source
        self.engine += engine

    def value(self, rows: Rows, chosen: Sequence[int] | None = None) -> float:
        """The metric of these rows in place of the engine's. Raises whatever it raises."""
        sides = ([_copy_row(side[at]) for at in chosen or range(len(side))] for side in (self.truth, rows))
        with np.errstate(all="ignore"):
            found: Any = self.score.metric(*sides)
        if not hasattr(found, "__float__") or math.prod(getattr(found, "shape", ())) != 1:
            raise ValueError(f"it returned {' '.join(repr(found).split())[:60]}, where one number belongs")
        if not math.isfinite(number := float(found.item() if hasattr(found, "item") else found)):
            raise ValueError(f"it returned {'NaN' if math.isnan(number) else number}")
        return number

    def value_or_none(self, rows: Rows, chosen: Sequence[int] | None = None) -> float | None:
        try:
            return self.value(rows, chosen)
        except Exception:
            return None

    def source_value(self) -> float:
        try:
            with user_code(f"tolerance: on the source model's {self.set}, the metric {name_of(self.score)}()"):
                return self.value(self.source)
        except Problem as problem:
            problem.headline += self._culprit(self.source)
            problem.steps = [Step("It gets two lists, of true and of predicted rows, and returns a finite number.")]
            raise

    def worse_by(self, value: float, other: float) -> float:
        return value - other if self.score.lower_is_better else other - value

    def allowed_drop(self, source: float) -> float:
        """It is negative where the source model itself misses `limit`."""
        score = self.score
        drops = [score.max_drop, None if score.limit is None else self.worse_by(score.limit, source)]
        return min(drop for drop in drops if drop is not None)

    def passes(self, value: float, source: float) -> bool:
        return self.worse_by(value, source) <= self.allowed_drop(source) + _FLOAT_NOISE * max(abs(source), 1e-3)

    def judged(self) -> tuple[Finding, ScoreResult | None]:
        """The finding's loss is the drop, and its limit the drop that is allowed."""
        name, source, rows = name_of(self.score), self.source_value(), len(self.truth)
        allowed = self.allowed_drop(source)
        subject, limit, fault = f"the score {name}", max(allowed, 0.0), self.fault
        try:
            value = source if fault else self.value(self.engine)
        except Exception as error:
            fault = f"cannot be taken: the metric raised {reason(error)}{self._culprit(self.engine)}"
        if fault:
            return Finding(subject, name, math.inf, limit, fault, rows=rows), None
        drop = self.worse_by(value, source)
        bar = source + allowed if self.score.lower_is_better else source - allowed
        loss = max(0.0, drop - min(allowed, 0.0))
        if self.passes(value, source):  # A drop of just `max_drop` passes, where a loss at its limit would not.
            loss = min(loss, math.nextafter(limit, 0))
        text = f"is {value:.4g}, the source model's {source:.4g}, limit {bar:.4g}"
        return Finding(subject, name, loss, limit, text, rows=rows), ScoreResult(
            name, self.set, rows, value, source, drop, bar
        )

    def interval(self) -> tuple[float, float] | None:
        """Of the drop, by a paired bootstrap. None if the metric fails on most draws, or is too slow for them."""
        drops: list[float] = []
        if all(
            ours is theirs or is_same_row(ours, theirs) for ours, theirs in zip(self.engine, self.source, strict=True)
        ):
            return 0.0, 0.0
        start = time.monotonic()
        for count, chosen in enumerate(self._draws(), 1):
            ours, theirs = (self.value_or_none(side, chosen) for side in (self.engine, self.source))
            drops += [] if ours is None or theirs is None else [self.worse_by(ours, theirs)]
            if any(count >= draws and time.monotonic() > start + seconds for draws, seconds in _SECONDS_FOR.items()):
                break
        if len(drops) < max(count / 2, _FEWEST_DRAWS):
            return None
        low, high = np.quantile(drops, [0.025, 0.975])
        return float(low), float(high)

    def _draws(self) -> Iterator[list[int]]:
        rng = np.random.RandomState(0)
        units = [rows for _, rows in self.samples]
        if len(units) < _SAMPLES_TO_RESAMPLE:
            units = [range(row, row + 1) for row in range(len(self.truth))]
        for _ in range(_MOST_DRAWS):
            yield [row for unit in rng.randint(len(units), size=len(units)) for row in units[unit]]

    def _culprit(self, rows: Rows) -> str:
        """The sample with which the metric starts to fail. A metric may need more rows than one sample has."""
        low, high = 0, len(self.samples)
        while high - low > 1:
            middle = (low + high) // 2
            fails = self.value_or_none(rows, range(self.samples[middle][1].start)) is None
            low, high = (low, middle) if fails else (middle, high)
        return f", at {self.samples[low][0]}"


def is_same_row(one: Any, other: Any) -> bool:
    try:
        return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)
    except ValueError:  # They hold arrays.
        return False


def _copy_row(row: Any) -> Any:
    return row if isinstance(row, str | int | float) else copy.deepcopy(row)
