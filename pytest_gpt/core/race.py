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

WARM_UP = 3
MOST_LOADS = 6
_SHORT_MS = 2.5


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
    """`verdict` is `pass`, `regression` or `inconclusive`. It and `ratio` are those of the worst shape."""

    verdict: str
    ratio: Ratio
    limit: float
    shape: str
    pairs: int
    loads: int
    clock: str

    def __str__(self) -> str:
        r = self.ratio
        return f"{r.value:.2f} ({r.low:.2f}-{r.high:.2f}), limit {self.limit:.2f}"


@dataclass
class _Lane:
    """The calls at one shape: per load, the candidate's and the reference's."""

    pairs: int
    block: int
    loads: list[tuple[list[Call], list[Call]]] = field(default_factory=list)

    def values(self, clock: str = "ms") -> list[list[float]]:
        return [
            timing.log_ratios([getattr(c, clock) for c in ours], [getattr(c, clock) for c in theirs], self.block)
            for ours, theirs in self.loads
        ]

    def ratio(self, clock: str = "ms") -> Ratio:
        pooled = [value for load in self.values(clock) for value in load]
        return Ratio(*(math.exp(value) for value in (statistics.median(pooled), *timing.bounds(pooled))))

    def median_ms(self, side: int) -> float:
        return statistics.median(call.ms for load in self.loads for call in load[side])


class Heats:
    """Paired calls of two engines, gathered load by load."""

    def __init__(self, loader: Loader, shapes: Sequence[str], rng: random.Random | None = None) -> None:
        self._loader = loader
        self._shapes = shapes
        self._rng = rng or random.Random()
        self._lanes: list[_Lane] = []
        self._clock = "wall"
        self._single_threaded = False
        self.loads = 0

    def run(self) -> None:
        """Load both sides afresh and time one batch of pairs at each shape."""
        with self._loader(self._pair()) as stopwatch:
            self._clock, self._single_threaded = stopwatch.clock, stopwatch.single_threaded
            for shape in range(len(self._shapes)):
                warm = stopwatch.time(shape, self._pair() * WARM_UP)
                if not self.loads:
                    call_ms = max(min(call.ms for call in warm[side::2]) for side in (0, 1))
                    block = min(4, max(1, int(_SHORT_MS / max(call_ms, 1e-6))))
                    self._lanes.append(_Lane(32 if call_ms < _SHORT_MS else 16, block))
                lane = self._lanes[shape]
                order = [side for _ in range(lane.pairs) for side in self._pair()]
                calls = list(zip(order, stopwatch.time(shape, order), strict=True))
                lane.loads.append(([c for side, c in calls if side == 0], [c for side, c in calls if side == 1]))
        self.loads += 1

    def total(self) -> Ratio:
        """The ratio of the times for one call at each shape."""
        weights = [lane.median_ms(1) or 1e-6 for lane in self._lanes]
        ratios = [lane.ratio() for lane in self._lanes]

        def mean(part: str) -> float:
            return float(sum(getattr(r, part) * w for r, w in zip(ratios, weights, strict=True)) / sum(weights))

        return Ratio(mean("value"), mean("low"), mean("high"))

    def latency_ms(self, side: int) -> float:
        """The median call, averaged over the shapes."""
        return statistics.fmean(lane.median_ms(side) for lane in self._lanes)

    def gate(self, limit: float) -> Race:
        """Run until every shape is under the limit, or one is over it, or the loads are used up."""
        while self.loads < MOST_LOADS:
            self.run()
            race = self._judge(limit, "ms")
            if race.verdict != "inconclusive":
                return race
        # CPU time ignores a busy machine, but also waits and other threads, so it is the last resort.
        by_cpu = self._judge(limit, "cpu_ms") if self._single_threaded else race
        return race if by_cpu.verdict == "inconclusive" else by_cpu

    def beats(self, limit: float) -> bool:
        """Run until the total ratio is known to be under the limit, or not to be."""
        while self.loads < MOST_LOADS:
            self.run()
            if side := timing.side_of(self._totals("ms"), math.log(limit)):
                return side < 0
        return self._single_threaded and timing.side_of(self._totals("cpu_ms"), math.log(limit)) < 0

    def _totals(self, clock: str) -> list[list[float]]:
        """Per load, log ratios of all shapes together: the n-th block of each, weighted by the shape's time."""
        weights = [lane.median_ms(1) or 1e-6 for lane in self._lanes]
        return [
            [
                math.log(sum(math.exp(value) * w for value, w in zip(block, weights, strict=True)) / sum(weights))
                for block in zip(*load, strict=False)
            ]
            for load in zip(*(lane.values(clock) for lane in self._lanes), strict=True)
        ]

    def _judge(self, limit: float, clock: str) -> Race:
        sides = [timing.side_of(lane.values(clock), math.log(limit)) for lane in self._lanes]
        ratios = [lane.ratio(clock) for lane in self._lanes]
        worst = max(range(len(sides)), key=lambda shape: (sides[shape], ratios[shape].value))
        verdict = {-1: "pass", 0: "inconclusive", 1: "regression"}[sides[worst]]
        pairs = self._lanes[worst].pairs * self.loads
        name = "thread CPU" if clock == "cpu_ms" else self._clock
        return Race(verdict, ratios[worst], limit, self._shapes[worst], pairs, self.loads, name)

    def _pair(self) -> list[int]:
        return self._rng.sample([0, 1], 2)
