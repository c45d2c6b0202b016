"""Order statistics of call times. Every verdict here is a pure function of its arguments."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

RISK = 0.01
"""The chance, on each side, that an interval misses the true value."""
CONTENDED = 1.1
"""A machine is busy if its `contention` is over this."""

_FLOOR_MS = 1e-6  # A coarse clock can read zero.


@dataclass(frozen=True)
class Call:
    """One timed call. `waited` is the part of `ms` that other work on the machine took."""

    ms: float
    cpu_ms: float = 0.0
    waited: float = 0.0

    @property
    def unhindered_ms(self) -> float:
        """Too low if an engine's threads waited for each other."""
        return self.ms - self.waited


def weighted_sum(calls: Sequence[Call], weights: Sequence[float]) -> Call:
    columns = zip(*((call.ms, call.cpu_ms, call.waited) for call in calls), strict=True)
    return Call(*(sum(ms * weight for ms, weight in zip(column, weights, strict=True)) for column in columns))


def rank(count: int, share: float) -> int:
    """The largest k with `P(Binomial(count, share) < k) <= RISK`."""
    total = 0.0
    for k in range(count + 1):
        log_ways = math.lgamma(count + 1) - math.lgamma(k + 1) - math.lgamma(count - k + 1)
        total += math.exp(log_ways + k * math.log(share) + (count - k) * math.log1p(-share))
        if total > RISK:
            return k
    return count


def bounds(values: Sequence[float], share: float = 0.5) -> tuple[float, float]:
    """An interval for a quantile that assumes nothing about the distribution. Too few values leave it open."""
    ordered = sorted(values)
    below, above = rank(len(ordered), share), rank(len(ordered), 1 - share)
    return ordered[below - 1] if below else -math.inf, ordered[-above] if above else math.inf


def calls_needed(share: float) -> int:
    """The fewest calls that bound this quantile on both sides."""
    return math.ceil(math.log(RISK) / math.log(max(share, 1 - share)))


def quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[max(0, math.ceil(share * len(values)) - 1)]


def log_ratios(candidate: Sequence[float], reference: Sequence[float], block: int) -> list[float]:
    """One value per block of pairs: the log of the candidate's least time over the reference's."""
    blocks = [slice(start, start + block) for start in range(0, len(candidate) - block + 1, block)]
    return [math.log(max(min(candidate[b]), _FLOOR_MS) / max(min(reference[b]), _FLOOR_MS)) for b in blocks]


def side_of(loads: Sequence[Sequence[float]], margin: float) -> int:
    """-1 if the values lie below the margin, 1 if above, 0 if that is open.

    The pooled interval must clear the margin, and so must the medians of three loads and of most loads:
    one load of the same bytes can be several percent off.
    """
    low, high = bounds([value for load in loads for value in load])
    medians = [statistics.median(load) for load in loads]
    needed = max(3, len(loads) // 2 + 1)
    if high < margin and sum(median < margin for median in medians) >= needed:
        return -1
    if low > margin and sum(median > margin for median in medians) >= needed:
        return 1
    return 0


def tails(
    loads: Sequence[tuple[Sequence[Call], Sequence[Call]]], share: float, limit: float, by_cpu: bool
) -> tuple[int, tuple[float, float, float]]:
    """As `side_of`, for the ratio of the two sides' quantiles; and that ratio, with its interval.

    No sane number of calls can show that two noisy tails are within 5%. So it is under the limit if the candidate's
    quantile is within the limit of the top of the reference's interval, on a machine that is not too busy to tell.
    """
    times = [[[max(c.cpu_ms if by_cpu else c.ms, _FLOOR_MS) for c in load[side]] for load in loads] for side in (0, 1)]
    ours, theirs = ([ms for load in side for ms in load] for side in times)
    (our_low, our_high), (their_low, their_high) = bounds(ours, share), bounds(theirs, share)
    ratio = quantile(ours, share) / quantile(theirs, share), our_low / their_high, our_high / their_low
    slow_loads = sum(quantile(a, share) > limit * quantile(b, share) for a, b in zip(*times, strict=True))
    if ratio[1] > limit:
        return int(slow_loads >= max(3, len(loads) // 2 + 1)), ratio
    masked = not by_cpu and contention([call for load in loads for call in load[1]]) > CONTENDED
    under = ratio[2] <= limit or (quantile(ours, share) <= limit * their_high and not masked)
    return -(under and len(loads) >= 3), ratio


def contention(calls: Sequence[Call]) -> float:
    """How many times longer the calls took than they would have on an idle machine."""
    total = sum(call.ms for call in calls)
    return total / max(total - sum(call.waited for call in calls), total / 1000) if total else 1.0
