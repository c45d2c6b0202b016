"""`Score`: the user's own metric over a whole set, as it is declared, as a pin stores it, and as it is taken."""

from __future__ import annotations

import copy
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number, Real
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.plain_values import for_user, one_number
from pytest_gpt.core.problem import Problem, checked_number, counted, reason, user_code
from pytest_gpt.core.rows_in_call import RowsInCall
from pytest_gpt.core.schema import UNLESS_EMPTY
from pytest_gpt.limits.accuracy import bounds
from pytest_gpt.limits.accuracy.findings import Finding, ScoreResult
from pytest_gpt.limits.accuracy.tolerance import PROBE_ROUNDING, View, stored_name, without_function_name

RowList = list[Any]

_MOST_EFFECTS = 128
"""Each costs a call of the metric, so more rows that differ are taken in this many groups."""
_WRONG_ANSWERS = 16
_SECONDS_FOR_AN_INTERVAL = 15.0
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
        confidence: With this confidence, such as 0.95, the drop on inputs like the holdout's must be within the limit.
    """

    metric: Callable[[list[Any], list[Any]], Any]
    on: str | View
    truth: str | None
    max_drop: float | None
    limit: float | None
    lower_is_better: bool
    confidence: float | None

    def __init__(
        self,
        metric: Callable[[list[Any], list[Any]], Any],
        *,
        on: str | View,
        truth: str | None = None,
        max_drop: float | None = None,
        limit: float | None = None,
        lower_is_better: bool = False,
        confidence: float | None = None,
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
        if confidence is not None:
            confidence = checked_number("Score: confidence", confidence, signed=True)
            if not 0.5 <= confidence <= 0.999:
                raise ValueError(f"Score: confidence must be from 0.5 to 0.999, as 0.95 is, not {confidence:g}.")
            if max_drop == 0:
                raise ValueError("Score: no number of rows shows a drop of 0 with confidence. Raise max_drop.")
        vars(self).update(metric=metric, on=on, truth=truth, max_drop=max_drop, limit=limit)
        vars(self).update(lower_is_better=lower_is_better, confidence=confidence)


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
    confidence: float | None = field(default=None, metadata=UNLESS_EMPTY)

    def __post_init__(self) -> None:
        self._probe_values()  # A pin whose probes are no numbers is refused as it is read.

    def __str__(self) -> str:
        limits = []
        if self.max_drop is not None:
            limits.append(f"max_drop {self.max_drop:g}")
        if self.limit is not None:
            bound = "at most" if self.lower_is_better else "at least"
            limits.append(f"{bound} {self.limit:g}")
        if self.confidence:
            limits.append(f"confidence {self.confidence:g}")
        return f"{self.metric} on {self.on} against {self.truth or 'the source model'} ({', '.join(limits)})"

    def is_as_strict_as(self, other: ScoreSpec) -> bool:
        """Whether passing this score implies passing `other`."""
        if self._kind() != other._kind() or self._has_kinder_probes_than(other):
            return False
        if (self.confidence or 0) < (other.confidence or 0):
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


def without_confidence(score: Score) -> Score:
    """For where only the estimate matters, which takes far fewer calls of the metric."""
    keywords: dict[str, Any] = {**vars(score), "confidence": None}
    return Score(**keywords)


def name_of(score: Score) -> str:
    return function_name(score.metric)


@dataclass
class ScoredSet:
    """One score on `data` or on the holdout: the true rows, and those that the source model and the engine predict."""

    score: Score
    set: str
    truth: RowList = field(default_factory=list)
    source: RowList = field(default_factory=list)
    engine: RowList = field(default_factory=list)
    samples: list[tuple[str, range]] = field(default_factory=list)
    """Each one's label and rows."""
    units: list[range] = field(default_factory=list)
    """The rows that each input gave. Those of one input, such as its tokens, go wrong together."""
    fault: str = ""
    """Why the engine's outputs have no score."""

    def add(
        self,
        label: str,
        outputs: Arrays,
        references: Arrays,
        sample: Mapping[str, Any],
        rows: RowsInCall | None = None,
        batch: int = 1,
    ) -> None:
        """Append one sample's rows. `rows` are those of the table that it was made from, and `batch` its size."""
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
        start, count = len(self.truth), len(truth)
        if rows and count == rows.size:
            count = len(rows.numbers)  # Any further ones only fill the batch.
            self.samples += [(own, range(at, at + 1)) for at, own in enumerate(rows.labels, start)]
        else:
            self.samples.append((label, range(start, start + count)))
        if len(truth) == (rows.size if rows else batch):
            self.units += [range(at, at + 1) for at in range(start, start + count)]
        else:
            self.units.append(range(start, start + count))
        self.truth += truth[:count]
        self.source += source[:count]
        self.engine += engine[:count]

    def value(self, rows: RowList, chosen: Sequence[int] | None = None) -> float:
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

    def value_or_none(self, rows: RowList, chosen: Sequence[int] | None = None) -> float | None:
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
        return self._allows(self.worse_by(value, source), source)

    def _allows(self, drop: float, source: float) -> bool:
        return drop <= self.allowed_drop(source) + _FLOAT_NOISE * max(abs(source), 1e-3)

    def has_dropped(self) -> bool:
        """Whether, on the samples so far, the engine has no score or has dropped by more than is allowed."""
        source = self.value_or_none(self.source)
        engine = self.value_or_none(self.engine)
        if self.fault:
            return True
        if source is None:  # The metric may need more rows.
            return False
        return engine is None or self.worse_by(engine, source) > abs(self.allowed_drop(source))

    def judged(self, deciding: bool = False) -> tuple[Finding, ScoreResult | None]:
        """A finding whose loss is the drop and whose limit is the allowed drop; and the score, if it can be taken.

        On the `deciding` set, a score with a confidence is judged by its bound.
        """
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
        text = f"is {value:.4g}, the source model's {source:.4g}, limit {bar:.4g}"
        result = ScoreResult(name, self.set, rows, value, source, drop, bar)
        confidence, feared = self.score.confidence, None
        if confidence:
            draws = self._draws_of_the_drop()
            if draws is None:
                return replace(failed, fault="has no bound: the metric fails when only some rows change"), result
            bound = float(np.quantile(draws[1], confidence))
            feared = bound - min(drop, 0.0)
            if deciding:
                drop, result = bound, replace(result, bound=bound)
                worst = source + bound if self.score.lower_is_better else source - bound
                text += f"; with {confidence * 100:g}% confidence it is no worse than {worst:.4g}"
        # Where the source model misses `limit`, the loss counts from that limit.
        loss = max(0.0, drop - min(allowed, 0.0))
        if self._allows(drop, source):  # A drop of just `max_drop` passes, where a loss at its limit would not.
            loss = min(loss, math.nextafter(failed.limit, 0))
        return replace(failed, loss=loss, fault=text, feared=feared), result

    def interval(self) -> tuple[float, float] | None:
        """The drop's 95% interval. None if the metric fails on a mix of rows, or is too slow."""
        draws = self._draws_of_the_drop(time.monotonic() + _SECONDS_FOR_AN_INTERVAL)
        if draws is None:
            return None
        return float(np.quantile(draws[0], 0.025)), float(np.quantile(draws[1], 0.975))

    def _draws_of_the_drop(self, deadline: float = math.inf) -> tuple[Array, Array] | None:
        """The metric is a black box, so a row's effect is found by scoring the source's rows with that one changed."""
        source = self.value(self.source)

        def effect(changes: Mapping[int, Any]) -> float | None:
            if time.monotonic() > deadline:
                return None
            value = self.value_or_none([changes.get(at, row) for at, row in enumerate(self.source)])
            return None if value is None else self.worse_by(value, source)

        units = [unit for unit in self.units if not all(is_same_row(self.engine[at], self.source[at]) for at in unit)]
        effects = []
        for start in range(min(len(units), _MOST_EFFECTS)):
            found = effect({at: self.engine[at] for unit in units[start::_MOST_EFFECTS] for at in unit})
            if found is None:
                return None
            effects.append(found)
        rare = self._rows_of_rare_kinds()
        donors = [at for at, _ in rare]
        of_one_unit = [effect(self._answered_wrongly(unit, donors)) or 0.0 for _, unit in rare]
        if len(units) <= _MOST_EFFECTS:
            of_one_unit += effects
        drop = self.worse_by(self.value(self.engine), source)
        lower, upper = bounds.drop_by_chance(effects, max(map(abs, of_one_unit), default=0.0))
        return drop + lower, drop + upper

    def _rows_of_rare_kinds(self) -> list[tuple[int, range]]:
        """A few rows of each kind of truth and answer, with their units. A rare class may weigh the most."""
        by_kind: dict[object, list[tuple[int, range]]] = {}
        for unit in self.units:
            for at in unit:
                by_kind.setdefault((_class_of(self.truth[at]), _class_of(self.source[at])), []).append((at, unit))
        rarest_first = sorted(by_kind.values(), key=len)[:_WRONG_ANSWERS]
        by_turns = itertools.chain.from_iterable(itertools.zip_longest(*rarest_first))
        return list(itertools.islice(filter(None, by_turns), _WRONG_ANSWERS))

    def _answered_wrongly(self, unit: range, donors: Sequence[int]) -> dict[int, Any]:
        """For each of its rows, the source's other answer to one of the `donors`, at best one with another truth."""
        answers = {}
        for at in unit:
            own = self.source[at]
            differing = [donor for donor in donors if not is_same_row(self.source[donor], own)]
            differing.sort(key=lambda donor: is_same_row(self.truth[donor], self.truth[at]))
            if differing:
                answers[at] = self.source[differing[0]]
                if isinstance(own, np.ndarray):  # A row of tokens keeps its length.
                    answers[at] = np.resize(answers[at], own.shape)
        return answers

    def _first_failing_sample(self, rows: RowList) -> str:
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


def _class_of(row: Any) -> object:
    """A label as it is, whatever its type. None for a row that is no label, such as a probability."""
    if isinstance(row, np.ndarray) and row.size == 1:
        row = row.item()
    if isinstance(row, str) or (isinstance(row, Real) and float(row).is_integer()):
        return row
    return None


def is_same_row(one: Any, other: Any) -> bool:
    if one is other:
        return True
    try:
        if isinstance(one, np.ndarray):
            return np.array_equal(one, other)
        return bool(one == other)
    except ValueError:  # They hold arrays.
        return False


def short_repr(value: object, most: int) -> str:
    """On one line, and cut to `most` characters."""
    return " ".join(repr(value).split())[:most]


def _predicted(score: Score, outputs: Arrays, sample: Mapping[str, Any]) -> RowList:
    """The rows that `on=` takes from one sample's outputs."""
    if not callable(score.on):
        return [_numbers_as_array(row) for row in _rows_of(for_user(outputs[score.on]))]
    with np.errstate(all="ignore"):
        rows = score.on({name: for_user(array) for name, array in outputs.items()}, copy.deepcopy(sample))
    if rows is None:
        raise ValueError("it returned None")
    return _rows_of(rows)


def _rows_of(value: Any) -> RowList:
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


def _copies(rows: RowList, chosen: Sequence[int] | None) -> RowList:
    """Of the chosen rows, or else of all, since a metric may write to them."""
    if chosen:
        rows = [rows[index] for index in chosen]
    return [row if isinstance(row, str | int | float) else copy.deepcopy(row) for row in rows]
