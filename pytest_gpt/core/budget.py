"""One engine against a time in milliseconds: a declared budget, or a latency that a pin recorded."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_gpt.core import timing
from pytest_gpt.core.race import LOAD_MS, MOST_LOADS, OVERTIME_MS, USUAL_LOADS, WARM_UP, Loader
from pytest_gpt.core.text import rounded
from pytest_gpt.core.timing import Call
from pytest_gpt.core.verdicts import Timing

_CALLS, _MOST_CALLS = 32, 1024
"""In one load. Overtime doubles them from load to load."""
_Load = list[list[Call]]
"""The calls of one load, by shape."""


@dataclass(frozen=True)
class Budget:
    """The figures are those of the worst shape."""

    verdict: Timing
    ms: float
    low_ms: float
    high_ms: float
    limit_ms: float
    percentile: float
    shape: str
    calls: int
    contended: bool

    def __str__(self) -> str:
        return (
            f"p{self.percentile:g} is {rounded(self.ms)} ms ({rounded(self.low_ms)}-{rounded(self.high_ms)}), "
            f"limit {rounded(self.limit_ms)} ms"
        )


def time_alone(loader: Loader, shapes: int, calls: int = _CALLS, warm_up: int = WARM_UP) -> list[list[Call]]:
    """Load side 0 afresh and time it at each shape."""
    with loader([0]) as stopwatch:
        return [stopwatch.time(shape, [0] * (warm_up + calls))[warm_up:] for shape in range(shapes)]


def median_ms(calls: Sequence[Call]) -> float:
    return statistics.median(call.ms for call in calls)


def gate(
    loader: Loader, limits_ms: dict[str, float], percentile: float, doubt: float = 1.0, brief: bool = False
) -> tuple[Budget, list[list[Call]]]:
    """Time until the percentile is known to be within the limit at every shape, or over it at one.

    A time is only `over` at `doubt` times its limit. Also returns the calls of each shape. Where calls are dear,
    `brief` makes no more in a load than can bound the percentile.
    """
    count = max(1 if brief else _CALLS, timing.calls_needed(percentile / 100))
    loads: list[_Load] = []
    while True:
        loads.append(time_alone(loader, len(limits_ms), count, 1 if brief else WARM_UP))
        judged = loads
        if len(loads) > USUAL_LOADS:
            # A busy spell would stay in a tail for good, so in overtime the quiet loads speak for themselves.
            judged = [load for load in loads if timing.contention(_flat(load)) <= timing.CONTENDED] or loads
        pooled = [_flat(at_one_shape) for at_one_shape in zip(*judged, strict=True)]
        results = [
            _judge(calls, len(judged), shape, limit, percentile, doubt)
            for calls, (shape, limit) in zip(pooled, limits_ms.items(), strict=True)
        ]
        worst = max(results, key=lambda r: (r.verdict.severity, r.ms / r.limit_ms))
        overtime_ms = sum(map(_total_ms, loads[USUAL_LOADS:]))
        if worst.verdict is not Timing.INCONCLUSIVE or len(loads) >= MOST_LOADS or overtime_ms >= OVERTIME_MS:
            return worst, pooled
        if len(loads) >= USUAL_LOADS and 2 * _total_ms(loads[-1]) <= LOAD_MS:
            count = min(2 * count, max(count, _MOST_CALLS))


def _flat(groups: Sequence[list[Call]]) -> list[Call]:
    return [call for calls in groups for call in calls]


def _total_ms(load: _Load) -> float:
    return sum(call.ms for call in _flat(load))


def _judge(calls: list[Call], loads: int, shape: str, limit: float, percentile: float, doubt: float) -> Budget:
    times = [call.ms for call in calls]
    low, high = timing.bounds(times, percentile / 100)
    contention = timing.contention(calls)
    contended = contention > timing.CONTENDED
    if contended:
        # A busy machine excuses a miss, unless the calls are far over the limit even without their waits.
        unhindered = timing.bounds([call.unhindered_ms for call in calls], percentile / 100)[0]
        over = unhindered > 2 * doubt * limit
    else:
        over = low > doubt * limit
    verdict = Timing.PASS if high <= limit else Timing.OVER if over and loads >= 3 else Timing.INCONCLUSIVE
    ms = timing.quantile(times, percentile / 100)
    return Budget(verdict, ms, low, high, limit, percentile, shape, len(calls), contended)
