"""The race: two engines, timed in pairs, on fresh loads, until the ratio is known to be over or under a limit."""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from pytest_gpt.core import timing
from pytest_gpt.core.timing import Call
from pytest_gpt.core.verdicts import Timing

WARM_UP = 3
USUAL_LOADS = 6
MOST_LOADS = 18
OVERTIME_MS = 30_000
"""A gate that the usual loads leave open goes on, until it has had the most loads or has timed this much more."""
GAIN = 1.02
"""A route must be this many times as fast to count as faster. Less is within the noise of a load."""
LONG_CALL_MS = 1.25
"""Of longer calls a few say enough, and more would cost much."""

_SHORT_MS = 2 * LONG_CALL_MS
_EFFORT = (1, 1, 1, 3, 6, 12)
"""The batches of pairs in each load. Only a race that is still open pays for the later ones."""
LOAD_MS = 5000
"""No load has more batches than fit in this time."""
_BEATING_LOADS = 4
_PLAIN_GAIN = 1.1
_QUICK_PAIRS = 4
_VERDICTS = {-1: Timing.PASS, 0: Timing.INCONCLUSIVE, 1: Timing.REGRESSION}


class Stopwatch(Protocol):
    """Loaded engines. Side 0 is the candidate and side 1 the reference."""

    @property
    def clock(self) -> str:
        """`wall` or `gpu`."""

    @property
    def single_threaded(self) -> bool:
        """Whether every side runs on the calling thread alone, so that its CPU time means something."""

    def time(self, shape: int, sides: Sequence[int]) -> list[Call]:
        """Call these sides in this order, on the sample of this shape."""


Loader = Callable[[Sequence[int]], AbstractContextManager[Stopwatch]]
"""Loads the given sides afresh, in the given order."""


@dataclass(frozen=True)
class Ratio:
    """The candidate's time over the reference's, with its 98% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Race:
    """`verdict` and `ratio` are those of the worst shape."""

    verdict: Timing
    ratio: Ratio
    limit: float
    shape: str
    pairs: int
    loads: int
    clock: str
    percentile: float = 50

    def __str__(self) -> str:
        r = self.ratio
        at = f" at p{self.percentile:g}" if self.percentile != 50 else ""
        return f"{r.value:.2f} ({r.low:.2f}-{r.high:.2f}){at}, limit {self.limit:.2f}"


@dataclass
class ShapeTimes:
    """The calls at one shape: per load, the candidate's and the reference's."""

    call_ms: float
    loads: list[tuple[list[Call], list[Call]]] = field(default_factory=list)

    def pairs_for(self, load: int) -> int:
        batch = 32 if self.call_ms < _SHORT_MS else 16
        effort = _EFFORT[min(load, USUAL_LOADS - 1)]
        return batch * max(1, min(effort, int(LOAD_MS / (2 * batch * self.call_ms))))

    def values(self, clock: str = "ms") -> list[list[float]]:
        block = min(4, max(1, int(_SHORT_MS / self.call_ms)))
        return [
            timing.log_ratios([getattr(c, clock) for c in ours], [getattr(c, clock) for c in theirs], block)
            for ours, theirs in self.loads
        ]

    def ratio(self, clock: str = "ms") -> Ratio:
        pooled = [value for load in self.values(clock) for value in load]
        return Ratio(*(math.exp(value) for value in (statistics.median(pooled), *timing.bounds(pooled))))

    def calls(self, side: int) -> list[Call]:
        return [call for load in self.loads for call in load[side]]

    def median_ms(self, side: int) -> float:
        return statistics.median(call.ms for call in self.calls(side))


class PairedTimer:
    """Paired calls of two engines, gathered load by load."""

    def __init__(self, loader: Loader, shapes: Sequence[str], rng: random.Random | None = None) -> None:
        self._loader = loader
        self._shapes = shapes
        self._rng = rng or random.Random()
        self._times: list[ShapeTimes] = []
        self._clock = "wall"
        self._single_threaded = False
        self.loads = 0

    def run(self, pairs: int | None = None, at_least: int = 0, warm_up: int = WARM_UP) -> None:
        """Load both sides afresh and time pairs at each shape. `pairs` applies to long calls only."""
        with self._loader(self._pair()) as stopwatch:
            self._clock, self._single_threaded = stopwatch.clock, stopwatch.single_threaded
            for shape in range(len(self._shapes)):
                warm = stopwatch.time(shape, self._pair() * warm_up)
                if not self.loads:
                    slower = max(min(call.ms for call in warm[side::2]) for side in (0, 1))
                    self._times.append(ShapeTimes(max(1e-6, slower)))
                times = self._times[shape]
                count = pairs if pairs and times.call_ms > LONG_CALL_MS else times.pairs_for(self.loads)
                order = self._order(max(at_least, count))
                calls = list(zip(order, stopwatch.time(shape, order), strict=True))
                times.loads.append(([c for side, c in calls if side == 0], [c for side, c in calls if side == 1]))
        self.loads += 1

    def quick_ratio(self) -> Ratio | None:
        """From a first load of a few pairs: the total ratio, with the least and the greatest as its bounds.

        None on a busy machine, where so few say nothing.
        """
        self.run(_QUICK_PAIRS, warm_up=1)
        calls = [call for times in self._times for side in (0, 1) for call in times.calls(side)]
        if timing.contention(calls) > timing.CONTENDED:
            return None
        ratios = [math.exp(value) for value in self._totals("ms")[0]]
        return Ratio(statistics.median(ratios), min(ratios), max(ratios))

    def total(self) -> Ratio:
        """The ratio of the times for one call at each shape."""
        weights = [times.median_ms(1) or 1e-6 for times in self._times]
        ratios = [times.ratio() for times in self._times]

        def mean(part: str) -> float:
            return float(sum(getattr(r, part) * w for r, w in zip(ratios, weights, strict=True)) / sum(weights))

        return Ratio(mean("value"), mean("low"), mean("high"))

    def by_shape(self) -> dict[str, float]:
        return {shape: times.ratio().value for shape, times in zip(self._shapes, self._times, strict=True)}

    def latency_ms(self, side: int) -> float:
        """The median call, averaged over the shapes."""
        return statistics.fmean(times.median_ms(side) for times in self._times)

    def gate(self, limit: float, percentile: float = 50) -> Race:
        """Run until every shape is under the limit, or one is over it, or the overtime is used up.

        A percentile above 50 must hold too. The result is then the tail's, if only the tail does not pass.
        """
        share = percentile / 100
        # Over three loads, this puts some 20 calls of each side beyond the percentile.
        at_least = math.ceil(1.5 * timing.calls_needed(share)) if percentile > 50 else 0
        median = None
        while True:
            self.run(at_least=at_least)
            if median is None or median.verdict is Timing.INCONCLUSIVE:
                median = self._judge_median(limit)
            worst = median
            if at_least:
                worst = max([median, self._judge_tail(limit, percentile)], key=lambda race: race.verdict.severity)
            if worst.verdict is not Timing.INCONCLUSIVE or self._is_out_of_time():
                return worst

    def beats(self, limit: float, stop_early: bool = False) -> bool:
        """Run until the total ratio is known to be under the limit, or not to be.

        `stop_early` takes one load's word where the gap is more than loads differ by.
        """
        while self.loads < _BEATING_LOADS:
            self.run()
            total = self.total()
            if stop_early and not total.low / _PLAIN_GAIN <= limit <= total.high * _PLAIN_GAIN:
                return total.value < limit
            if side := timing.side_of(self._totals("ms"), math.log(limit)):
                return side < 0
        if self._single_threaded and (side := timing.side_of(self._totals("cpu_ms"), math.log(limit))):
            return side < 0
        # On a machine too busy to be sure, a large gain is still the better bet.
        return self.total().value * _PLAIN_GAIN < limit

    def _totals(self, clock: str) -> list[list[float]]:
        """Per load, log ratios of all shapes together: the n-th block of each, weighted by the shape's time."""
        weights = [times.median_ms(1) or 1e-6 for times in self._times]
        return [
            [
                math.log(sum(math.exp(value) * w for value, w in zip(block, weights, strict=True)) / sum(weights))
                for block in zip(*load, strict=False)
            ]
            for load in zip(*(times.values(clock) for times in self._times), strict=True)
        ]

    def _is_out_of_time(self) -> bool:
        overtime = [load for times in self._times for load in times.loads[USUAL_LOADS:]]
        overtime_ms = sum(call.ms for ours, theirs in overtime for call in (*ours, *theirs))
        return self.loads >= MOST_LOADS or overtime_ms >= OVERTIME_MS

    def _judge_median(self, limit: float) -> Race:
        race = self._judge(limit, "ms")
        if race.verdict is Timing.INCONCLUSIVE and self._single_threaded and self.loads >= USUAL_LOADS:
            # CPU time ignores a busy machine, but also waits and other threads, so it is the last resort.
            by_cpu = self._judge(limit, "cpu_ms")
            if by_cpu.verdict is not Timing.INCONCLUSIVE:
                return by_cpu
        return race

    def _judge(self, limit: float, clock: str) -> Race:
        sides = [timing.side_of(times.values(clock), math.log(limit)) for times in self._times]
        ratios = [times.ratio(clock) for times in self._times]
        return self._worst(sides, ratios, limit, "thread CPU" if clock == "cpu_ms" else self._clock, 50)

    def _judge_tail(self, limit: float, percentile: float) -> Race:
        found = [timing.tails(times.loads, percentile / 100, limit, self._single_threaded) for times in self._times]
        clock = "thread CPU" if self._single_threaded else self._clock
        return self._worst([side for side, _ in found], [Ratio(*ratio) for _, ratio in found], limit, clock, percentile)

    def _worst(self, sides: list[int], ratios: list[Ratio], limit: float, clock: str, percentile: float) -> Race:
        worst = max(range(len(sides)), key=lambda shape: (sides[shape], ratios[shape].value))
        pairs = len(self._times[worst].calls(0))
        verdict = _VERDICTS[sides[worst]]
        return Race(verdict, ratios[worst], limit, self._shapes[worst], pairs, self.loads, clock, percentile)

    def _order(self, pairs: int) -> list[int]:
        """Of every two pairs each side leads one, so that going first favours neither."""
        return [side for _ in range(math.ceil(pairs / 2)) for first in self._pair() for side in (first, 1 - first)]

    def _pair(self) -> list[int]:
        return self._rng.sample([0, 1], 2)
