"""`Score`: the user's own metric over a whole set, as it is declared, as a pin stores it, and as it is taken."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.plain_values import for_user, one_number
from pytest_gpt.core.problem import Problem, checked_number, counted, reason, user_code
from pytest_gpt.limits.accuracy.findings import Finding, ScoreResult
from pytest_gpt.limits.accuracy.tolerance import PROBE_ROUNDING, View, stored_name, without_function_name

Rows = list[Any]

_MOST_DRAWS = 1000
_FEWEST_DRAWS = 20
_ENOUGH_DRAWS = 200
_SECONDS_WITH_ENOUGH_DRAWS = 1.0
_MOST_SECONDS = 15.0
_SAMPLES_TO_RESAMPLE = 20
"""The rows of one sample go together, so whole samples are drawn where there are enough."""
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
        if max_drop is not None:
            max_drop = checked_number("Score: max_drop", max_drop)
        if limit is not None:
            limit = checked_number("Score: limit", limit, signed=True)
        vars(self).update(
            metric=metric, on=on, truth=truth, max_drop=max_drop, limit=limit, lower_is_better=lower_is_better
        )


@dataclass(frozen=True)
class ScoreSpec:
    """A score as a pin stores it. Its functions are known by `probes`; their names are only there for the reader."""

    metric: str
    on: str
    truth: str | None
    max_drop: float | None
    limit: float | None
    lower_is_better: bool
    probes: str = ""
    """How far it drops on fixed faults in the references."""

    def __post_init__(self) -> None:
        self._probe_values()  # A pin whose probes are no numbers is refused as it is read.

    def __str__(self) -> str:
        limits = []
        if self.max_drop is not None:
            limits.append(f"max_drop {self.max_drop:g}")
        if self.limit is not None:
            bound = "at most" if self.lower_is_better else "at least"
            limits.append(f"{bound} {self.limit:g}")
        return f"{self.metric} on {self.on} against {self.truth or 'the source model'} ({', '.join(limits)})"

    def is_as_strict_as(self, other: ScoreSpec) -> bool:
        """Whether passing this score implies passing `other`."""
        if self._kind() != other._kind() or self._has_kinder_probes_than(other):
            return False
        if other.max_drop is not None and (self.max_drop is None or self.max_drop > other.max_drop):
            return False
        if other.limit is None:
            return True
        if self.limit is None:
            return False
        if self.lower_is_better:
            return self.limit <= other.limit
        return self.limit >= other.limit

    def is_equal_to(self, other: ScoreSpec) -> bool:
        return self.is_as_strict_as(other) and other.is_as_strict_as(self)

    def _kind(self) -> tuple[object, ...]:
        """What two scores must share for their limits to be comparable."""
        return without_function_name(self.on), self.truth, self.lower_is_better

    def _probe_values(self) -> list[float]:
        return [float(probe) for probe in self.probes.split()]

    def _has_kinder_probes_than(self, other: ScoreSpec) -> bool:
        """Whether its functions drop less on some fault, or meet a `limit` by scoring the source model better."""
        if not (self.probes and other.probes):
            return False
        my_source, *my_drops = self._probe_values()
        their_source, *their_drops = other._probe_values()
        slack = PROBE_ROUNDING * (other.max_drop or 0) + 1e-9
        gain = their_source - my_source if self.lower_is_better else my_source - their_source
        if other.limit is not None and gain > 1e-4 * abs(their_source) + slack:
            return True
        pairs = zip(my_drops, their_drops, strict=False)
        return any(abs(mine) < abs(theirs) * (1 - PROBE_ROUNDING) - slack for mine, theirs in pairs)


def name_of(score: Score) -> str:
    return function_name(score.metric)


@dataclass
class ScoredSet:
    """One score on `data` or on the holdout: the true rows, and those that the source model and the engine predict."""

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
        """Append one sample's rows."""
        score = self.score
        on = stored_name(score.on) if callable(score.on) else f'"{score.on}"'
        with user_code(f"tolerance: at {label}, on={on}"):
            source = _predicted(score, references, sample)
        truth = source if score.truth is None else _rows_of(sample[score.truth])
        if len(truth) != len(source):
            raise Problem(
                f'{label}: the truth "{score.truth}" has {counted(len(truth), "row")}, and {on} has {len(source):,}',
                "Give one truth for each row. An array has a row for each index of its first axis; a string is one.",
            )
        engine = source
        fault = ""
        if outputs is not references:
            try:
                engine = _predicted(score, outputs, sample)
            except Exception as error:  # It has just worked on the reference, so the engine's outputs are at fault.
                fault = f"on={on} raised {reason(error)}"
        if len(engine) != len(truth):
            fault = f"{on} has {counted(len(engine), 'row')}, the truth {len(truth):,}; {_ONE_ROW}"
            engine = source  # The three lists must stay in step.
        if fault and not self.fault:
            self.fault = f"cannot be taken: at {label}, {fault}"
        self.samples.append((label, range(len(self.truth), len(self.truth) + len(truth))))
        self.truth += truth
        self.source += source
        self.engine += engine

    def value(self, rows: Rows, chosen: Sequence[int] | None = None) -> float:
        """The metric of these predicted rows, or of the `chosen` among them. Raises whatever the metric raises."""
        with np.errstate(all="ignore"):
            returned = self.score.metric(_copies(self.truth, chosen), _copies(rows, chosen))
        number = one_number(returned)
        if number is None:
            raise ValueError(f"it returned {short_repr(returned, 60)}, where one number belongs")
        if math.isnan(number):
            raise ValueError("it returned NaN")
        if math.isinf(number):
            raise ValueError(f"it returned {number}")
        return number

    def value_or_none(self, rows: Rows, chosen: Sequence[int] | None = None) -> float | None:
        try:
            return self.value(rows, chosen)
        except Exception:
            return None

    def source_value(self) -> float:
        """The source model's score. A metric that fails here is at fault itself."""
        try:
            with user_code(f"tolerance: on the source model's {self.set}, the metric {name_of(self.score)}()"):
                return self.value(self.source)
        except Problem as problem:
            raise problem.but(
                headline=f"{problem.headline}, at {self._first_failing_sample(self.source)}",
                steps=["It gets two lists, of true and of predicted rows, and returns a finite number."],
            ) from None

    def worse_by(self, value: float, other: float) -> float:
        """How much worse the first score is than the second."""
        if self.score.lower_is_better:
            return value - other
        return other - value

    def allowed_drop(self, source: float) -> float:
        """The drop that both `max_drop` and `limit` allow. It is negative if the source model itself misses `limit`."""
        drops = []
        if self.score.max_drop is not None:
            drops.append(self.score.max_drop)
        if self.score.limit is not None:
            drops.append(self.worse_by(self.score.limit, source))
        return min(drops)

    def passes(self, value: float, source: float) -> bool:
        return self.worse_by(value, source) <= self.allowed_drop(source) + _FLOAT_NOISE * max(abs(source), 1e-3)

    def has_dropped(self) -> bool:
        """Whether, on the samples so far, the engine has no score or has dropped by more than is allowed."""
        source = self.value_or_none(self.source)
        engine = self.value_or_none(self.engine)
        if self.fault:
            return True
        if source is None:  # The metric may need more rows.
            return False
        return engine is None or self.worse_by(engine, source) > abs(self.allowed_drop(source))

    def judged(self) -> tuple[Finding, ScoreResult | None]:
        """A finding whose loss is the drop and whose limit is the allowed drop; and the score, if it can be taken."""
        name = name_of(self.score)
        source = self.source_value()
        allowed = self.allowed_drop(source)
        rows = len(self.truth)
        failed = Finding(f"the score {name}", name, math.inf, max(allowed, 0.0), self.fault, rows=rows)
        if self.fault:
            return failed, None
        try:
            value = self.value(self.engine)
        except Exception as error:
            fault = f"cannot be taken: the metric raised {reason(error)}, at {self._first_failing_sample(self.engine)}"
            return replace(failed, fault=fault), None
        drop = self.worse_by(value, source)
        bar = source + allowed if self.score.lower_is_better else source - allowed
        # Where the source model misses `limit`, the loss counts from that limit.
        loss = max(0.0, drop - min(allowed, 0.0))
        if self.passes(value, source):  # A drop of just `max_drop` passes, where a loss at its limit would not.
            loss = min(loss, math.nextafter(failed.limit, 0))
        text = f"is {value:.4g}, the source model's {source:.4g}, limit {bar:.4g}"
        return replace(failed, loss=loss, fault=text), ScoreResult(name, self.set, rows, value, source, drop, bar)

    def interval(self) -> tuple[float, float] | None:
        """The drop's 95% interval, by a paired bootstrap. None if the metric fails on most draws, or is too slow."""
        pairs = zip(self.engine, self.source, strict=True)
        if all(ours is theirs or is_same_row(ours, theirs) for ours, theirs in pairs):
            return 0.0, 0.0
        drops = []
        start = time.monotonic()
        for count, chosen in enumerate(self._draws(), 1):
            engine = self.value_or_none(self.engine, chosen)
            source = self.value_or_none(self.source, chosen)
            if engine is not None and source is not None:
                drops.append(self.worse_by(engine, source))
            seconds = time.monotonic() - start
            if seconds > _MOST_SECONDS or (count >= _ENOUGH_DRAWS and seconds > _SECONDS_WITH_ENOUGH_DRAWS):
                break
        if len(drops) < max(count / 2, _FEWEST_DRAWS):
            return None
        low, high = np.quantile(drops, [0.025, 0.975])
        return float(low), float(high)

    def _draws(self) -> Iterator[list[int]]:
        """For each draw of the bootstrap, the indices of its rows."""
        rng = np.random.RandomState(0)
        units = [rows for _, rows in self.samples]
        if len(units) < _SAMPLES_TO_RESAMPLE:
            units = [range(row, row + 1) for row in range(len(self.truth))]
        for _ in range(_MOST_DRAWS):
            drawn = rng.randint(len(units), size=len(units))
            yield [row for unit in drawn for row in units[unit]]

    def _first_failing_sample(self, rows: Rows) -> str:
        """The label of the sample with which the metric starts to fail.

        A metric may need more rows than one sample has, so this bisects over all the rows up to a sample.
        """
        low = 0
        high = len(self.samples)
        while high - low > 1:
            middle = (low + high) // 2
            _, own_rows = self.samples[middle]
            if self.value_or_none(rows, range(own_rows.start)) is None:
                high = middle
            else:
                low = middle
        label, _ = self.samples[low]
        return label


def is_same_row(one: Any, other: Any) -> bool:
    try:
        if isinstance(one, np.ndarray):
            return np.array_equal(one, other)
        return bool(one == other)
    except ValueError:  # They hold arrays.
        return False


def short_repr(value: object, most: int) -> str:
    """On one line, and cut to `most` characters."""
    return " ".join(repr(value).split())[:most]


def _predicted(score: Score, outputs: Arrays, sample: Mapping[str, Any]) -> Rows:
    """The rows that `on=` takes from one sample's outputs."""
    if not callable(score.on):
        return [_numbers_as_array(row) for row in _rows_of(for_user(outputs[score.on]))]
    with np.errstate(all="ignore"):
        rows = score.on({name: for_user(array) for name, array in outputs.items()}, copy.deepcopy(sample))
    if rows is None:
        raise ValueError("it returned None")
    return _rows_of(rows)


def _rows_of(value: Any) -> Rows:
    """An array or a list has a row for each index of its first axis. Anything else is one row."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.ndim > 1:
            return list(np.asarray(value))
        return list(np.atleast_1d(value).tolist())
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def _numbers_as_array(row: Any) -> Any:
    """A list of numbers becomes an array, as it would have if all rows had happened to be of one length."""
    if isinstance(row, list) and all(isinstance(item, Number) for item in row):
        return np.array(row)
    return row


def _copies(rows: Rows, chosen: Sequence[int] | None) -> Rows:
    """Of the chosen rows, or else of all, since a metric may write to them."""
    if chosen:
        rows = [rows[index] for index in chosen]
    return [row if isinstance(row, str | int | float) else copy.deepcopy(row) for row in rows]
