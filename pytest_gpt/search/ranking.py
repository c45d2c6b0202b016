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

_FIRST_PAIRS = 8
_MOST_LOADS = 3
_ROUGH = 1.1
_QUICK_DOUBT = 1.05
_CHEAP_SECONDS = 0.25
_ONE_LOAD_GAIN = 0.9
"""Two loads of the same bytes can differ by 8%, so a ratio above this needs more than one."""


def first_time(bench: Bench, engine: Engine) -> tuple[Ratio, float]:
    """For the engine that the others will be timed against."""
    return Ratio(1.0, 1.0, 1.0), statistics.fmean(map(median_ms, bench.ranking.calls(engine).values()))


@dataclass(frozen=True)
class Contest:
    """What is at stake for one route."""

    strategy: Strategy
    accurate: bool
    lead: float | None
    """The best ratio so far."""

    def time(self, bench: Bench, engine: Engine, baseline: Engine, baseline_ms: float) -> tuple[Ratio, float]:
        """The engine's time over the baseline's, and its own in milliseconds."""
        if not self.strategy.adaptive and baseline_ms > LONG_CALL_MS:
            timer = bench.ranking.paired_timer(engine, baseline, warm=True)
            if (ratio := timer.quick_ratio()) and self._is_out(ratio):
                # It may yet be a finalist, if the leaders fail the holdout or a budget.
                return Ratio(ratio.value, ratio.low / _QUICK_DOUBT, ratio.high * _QUICK_DOUBT), timer.latency_ms(0)
        timer, start = bench.ranking.paired_timer(engine, baseline, warm=True), time.monotonic()
        timer.run(_FIRST_PAIRS)
        while timer.loads < _MOST_LOADS:
            cheap = time.monotonic() - start + 2 * bench.worker.load_seconds <= _CHEAP_SECONDS
            if not (cheap or self._is_open(timer.total())):
                break
            timer.run()
        return timer.total(), timer.latency_ms(0)

    def _is_out(self, ratio: Ratio) -> bool:
        gain_is_open = self.strategy.needs_gains and ratio.low < _ROUGH and ratio.high > _ONE_LOAD_GAIN
        return not self.accurate or (ratio.low > (self.lead or math.inf) * _ROUGH and not gain_is_open)

    def _is_open(self, ratio: Ratio) -> bool:
        """Whether an accurate route may gain or lead."""
        lead = self.lead or math.inf
        may_gain = self.strategy.needs_gains and ratio.value < 1 and ratio.high > _ONE_LOAD_GAIN
        may_lead = (
            ratio.low < lead and (self.strategy.adaptive or lead < ratio.high) and ratio.high > ratio.low * _ROUGH
        )
        return self.accurate and (may_gain or may_lead)
