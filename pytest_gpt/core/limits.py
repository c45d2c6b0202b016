"""`Tolerance`, `Score`, `Latency` and `Throughput`: the limits that a user declares."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

_MOST_CLIENTS = 256


@dataclass(frozen=True, init=False)
class Latency:
    """How slow an engine may be. With `run=` it is about a whole run, unless `when` or `part` selects single calls.

    Args:
        max_regression: How much slower than the pinned engine it may be in a race; 0.05 is 5%.
        budget_ms: A limit on the time of one call, at every timed shape.
        percentile: The share of calls, in percent, that must be within `budget_ms`. Above 50, the race gates it too.
        when: A function `(inputs) -> bool` that selects the calls that this is about.
        part: The one of `parts=` whose calls this is about.
        name: What reports call it.
    """

    max_regression: float
    budget_ms: float | None
    percentile: float
    when: Callable[[Mapping[str, Any]], Any] | None
    part: str | None
    name: str | None

    def __init__(
        self,
        max_regression: float = 0.05,
        budget_ms: float | None = None,
        percentile: float = 50,
        *,
        when: Callable[[Mapping[str, Any]], Any] | None = None,
        part: str | None = None,
        name: str | None = None,
    ) -> None:
        __tracebackhide__ = True
        max_regression = _number("Latency: max_regression", max_regression)
        if budget_ms is not None and (budget_ms := _number("Latency: budget_ms", budget_ms)) == 0:
            raise ValueError("Latency: budget_ms must be above 0. Leave it out for no budget.")
        percentile = _number("Latency: percentile", percentile)
        if not 1 <= percentile <= 99.9:
            raise ValueError(f"Latency: percentile must be from 1 to 99.9, not {percentile:g}. The median is 50.")
        if when is not None and not callable(when):
            raise TypeError(f"Latency: when= takes a function (inputs) -> bool, not {when!r}.")
        for keyword, text in (("part", part), ("name", name)):
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise TypeError(f"Latency: {keyword}= takes a name, not {text!r}.")
        vars(self).update(
            max_regression=max_regression, budget_ms=budget_ms, percentile=percentile, when=when, part=part, name=name
        )

    @property
    def selects(self) -> bool:
        """Whether it is about some calls only."""
        return self.when is not None or self.part is not None


@dataclass(frozen=True, init=False)
class Throughput:
    """How many samples an engine must serve in a second while several clients call it at once.

    Args:
        clients: How many threads call it, each again as soon as it has its answer. At most 256.
        min_per_second: A floor for the calls in a second, of all clients together; with `run=`, for whole runs.
        max_regression: How much longer than the pinned engine it may take for the same work; 0.05 is 5%.
    """

    clients: int
    min_per_second: float | None
    max_regression: float

    def __init__(self, clients: int = 4, min_per_second: float | None = None, max_regression: float = 0.05) -> None:
        __tracebackhide__ = True
        if isinstance(clients, bool) or not isinstance(clients, Integral) or not 1 <= int(clients) <= _MOST_CLIENTS:
            raise ValueError(f"Throughput: clients must be a whole number from 1 to {_MOST_CLIENTS}, not {clients!r}.")
        floor = None if min_per_second is None else _number("Throughput: min_per_second", min_per_second)
        if floor == 0:
            raise ValueError("Throughput: min_per_second must be above 0. Leave it out for no floor.")
        max_regression = _number("Throughput: max_regression", max_regression)
        vars(self).update(clients=int(clients), min_per_second=floor, max_regression=max_regression)


def _number(what: str, value: object, signed: bool = False) -> float:
    __tracebackhide__ = True
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, not {value!r}.")
    if not math.isfinite(value) or (float(value) < 0 and not signed):
        raise ValueError(f"{what} must be finite{'' if signed else ' and not negative'}, not {value!r}.")
    return float(value)
