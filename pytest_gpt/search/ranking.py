"""Timing a sweep's route for as long as its place in the ranking is open, and no longer."""

from __future__ import annotations

import math
import statistics
import time
from dataclasses import dataclass

from pytest_gpt.core.budget import median_ms
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.race import LONG_CALL_MS, Ratio
from pytest_gpt.measure.bench import Bench
from pytest_gpt.search.strategy import Strategy

# For each of these, tests/search/test_ranking.py has a case that goes wrong without it.
_LOAD_NOISE = 1.1
"""Two loads of the same bytes can differ by 8%, so one load settles only a gap of more than this factor."""
_FIRST_PAIRS = 8
"""The pairs of long calls on a route's first load. They are the fewest that give an interval."""
_MOST_LOADS = 3
"""The fewest loads in which one bad load is outvoted."""
_CHEAP_SECONDS = 0.25
"""A route whose timing stays within this gets further loads even if its place looks settled."""


def first_time(bench: Bench, engine: Engine) -> tuple[Ratio, float]:
    """The ratio and the milliseconds of the engine that the others will be timed against."""
    by_shape = bench.ranking.calls(engine)
    return Ratio(1.0, 1.0, 1.0), statistics.fmean(median_ms(calls) for calls in by_shape.values())


@dataclass(frozen=True)
class Contest:
    """Times one route, with as many calls as the search needs to place it."""

    strategy: Strategy
    accurate: bool
    lead: float | None
    """The best ratio so far."""

    def time(self, bench: Bench, engine: Engine, baseline: Engine, baseline_ms: float) -> tuple[Ratio, float]:
        """The engine's time over the baseline's, and its own in milliseconds."""
        if not self.strategy.adaptive and baseline_ms > LONG_CALL_MS:
            timer = bench.ranking.paired_timer(engine, baseline, warm=True)
            quick = timer.quick_ratio()
            if quick and self._is_out(quick):
                # It may yet be a finalist, if the leaders fail the holdout or a budget.
                return _widened_by_load_noise(quick), timer.latency_ms(0)
        timer = bench.ranking.paired_timer(engine, baseline, warm=True)
        start = time.monotonic()
        timer.run(_FIRST_PAIRS)
        while timer.loads < _MOST_LOADS:
            seconds_with_next_load = time.monotonic() - start + 2 * bench.worker.load_seconds
            if seconds_with_next_load > _CHEAP_SECONDS and not self._is_open(timer.total()):
                break
            timer.run()
        return timer.total(), timer.latency_ms(0)

    def _is_out(self, quick: Ratio) -> bool:
        """Whether a few pairs are all that the search needs of this route."""
        if not self.accurate:
            return True
        near_the_default = quick.low < _LOAD_NOISE and quick.high * _LOAD_NOISE > 1
        if self.strategy.needs_gains and near_the_default:
            return False
        return self.lead is not None and quick.low > self.lead * _LOAD_NOISE

    def _is_open(self, ratio: Ratio) -> bool:
        """Whether another load could change what the search makes of this route."""
        if not self.accurate:
            return False
        small_gain = ratio.value < 1 and ratio.high * _LOAD_NOISE > 1
        if self.strategy.needs_gains and small_gain:
            return True
        if ratio.high <= ratio.low * _LOAD_NOISE:  # It is about as exact as a load allows; the finals settle the rest.
            return False
        lead = self.lead or math.inf
        if self.strategy.adaptive:  # It steers by the leader's time, so that must be exact even if the lead is clear.
            return ratio.low < lead
        return ratio.low < lead < ratio.high


def _widened_by_load_noise(ratio: Ratio) -> Ratio:
    each_side = math.sqrt(_LOAD_NOISE)
    return Ratio(ratio.value, ratio.low / each_side, ratio.high * each_side)
