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

_FEWEST_LOADS = 3
FLOOR_MS = 1e-6  # A coarse clock can read zero.


@dataclass(frozen=True)
class Call:
    """One timed call. `waited` is the part of `ms` that other work on the machine took."""

    ms: float
    cpu_ms: float = 0.0
    waited: float = 0.0

    @property
    def unhindered_ms(self) -> float:
        """The call's time on an idle machine. It is too low if an engine's threads waited for each other."""
        return self.ms - self.waited


def weighted_sum(calls: Sequence[Call], weights: Sequence[float]) -> Call:
    """Several calls as one, each counted `weight` times."""
    weighted = list(zip(calls, weights, strict=True))
    return Call(
        ms=sum(call.ms * weight for call, weight in weighted),
        cpu_ms=sum(call.cpu_ms * weight for call, weight in weighted),
        waited=sum(call.waited * weight for call, weight in weighted),
    )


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
    below = rank(len(ordered), share)
    above = rank(len(ordered), 1 - share)
    low = ordered[below - 1] if below else -math.inf
    high = ordered[-above] if above else math.inf
    return low, high


def calls_needed(share: float) -> int:
    """The fewest calls that bound this quantile on both sides."""
    return math.ceil(math.log(RISK) / math.log(max(share, 1 - share)))


def quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[max(0, math.ceil(share * len(values)) - 1)]


def log_ratios(candidate: Sequence[float], reference: Sequence[float], block: int) -> list[float]:
    """One value per block of pairs: the log of the candidate's least time over the reference's."""
    values = []
    for start in range(0, len(candidate) - block + 1, block):
        ours = max(min(candidate[start : start + block]), FLOOR_MS)
        theirs = max(min(reference[start : start + block]), FLOOR_MS)
        values.append(math.log(ours / theirs))
    return values


def side_of(loads: Sequence[Sequence[float]], margin: float) -> int:
    """-1 if the values lie below the margin, 1 if above, 0 if that is open.

    The pooled interval must clear the margin, and so must the medians of three loads and of most loads:
    one load of the same bytes can be several percent off.
    """
    low, high = bounds([value for load in loads for value in load])
    medians = [statistics.median(load) for load in loads]
    needed = _loads_needed(len(loads))
    if high < margin and sum(median < margin for median in medians) >= needed:
        return -1
    if low > margin and sum(median > margin for median in medians) >= needed:
        return 1
    return 0


def tails(
    loads: Sequence[tuple[Sequence[Call], Sequence[Call]]], share: float, limit: float, by_cpu: bool
) -> tuple[int, tuple[float, float, float]]:
    """Compare a quantile of the candidate's calls with the reference's. Each load has the calls of both.

    Return -1 if their ratio is under the limit, 1 if over, 0 if that is open; and the ratio, with its interval.

    No sane number of calls can show that two noisy tails are within 5%. So it is under the limit if the candidate's
    quantile is within the limit of the top of the reference's interval, on a machine that is not too busy to tell.
    """
    our_loads = [_times(calls, by_cpu) for calls, _ in loads]
    their_loads = [_times(calls, by_cpu) for _, calls in loads]
    ours = [ms for load in our_loads for ms in load]
    theirs = [ms for load in their_loads for ms in load]
    our_low, our_high = bounds(ours, share)
    their_low, their_high = bounds(theirs, share)
    low = our_low / their_high
    high = our_high / their_low
    ratio = quantile(ours, share) / quantile(theirs, share), low, high

    if low > limit:
        pairs = zip(our_loads, their_loads, strict=True)
        slow_loads = sum(quantile(our, share) > limit * quantile(their, share) for our, their in pairs)
        if slow_loads >= _loads_needed(len(loads)):
            return 1, ratio
        return 0, ratio
    # Other work on the machine lengthens the reference's tail, which could then hide the candidate's.
    masked = not by_cpu and contention([call for _, calls in loads for call in calls]) > CONTENDED
    within_noise = quantile(ours, share) <= limit * their_high and not masked
    if (high <= limit or within_noise) and len(loads) >= _FEWEST_LOADS:
        return -1, ratio
    return 0, ratio


def contention(calls: Sequence[Call]) -> float:
    """How many times longer the calls took than they would have on an idle machine."""
    total = sum(call.ms for call in calls)
    if not total:
        return 1.0
    unhindered = total - sum(call.waited for call in calls)
    return total / max(unhindered, total / 1000)  # The waits of several threads can add up to the whole time.


def _loads_needed(count: int) -> int:
    """How many of so many loads must agree on a verdict."""
    return max(_FEWEST_LOADS, count // 2 + 1)


def _times(calls: Sequence[Call], by_cpu: bool) -> list[float]:
    if by_cpu:
        return [max(call.cpu_ms, FLOOR_MS) for call in calls]
    return [max(call.ms, FLOOR_MS) for call in calls]
