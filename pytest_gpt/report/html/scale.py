"""An axis: from figures to places in a drawing, with round ticks."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Scale:
    ticks: list[float]
    """The first and the last are the ends of the axis."""
    start: float
    end: float
    logarithmic: bool

    def __call__(self, value: float) -> float:
        low, high, at = (math.log10(v) if self.logarithmic else v for v in (self.ticks[0], self.ticks[-1], value))
        return self.start + (at - low) / (high - low) * (self.end - self.start)


def linear(values: Collection[float], start: float, end: float) -> Scale:
    room = 0.05 * max(max(values) - min(values), 0.2 * max(values)) or 1
    low, high = max(min(values) - room, 0), max(values) + room
    decade = 10 ** math.floor(math.log10((high - low) / 6))
    step = next(size * decade for size in (1, 2, 5, 10, 20) if (high - low) / (size * decade) <= 6)
    return Scale([n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)], start, end, False)


def logarithmic(values: Collection[float], start: float, end: float) -> Scale:
    """For values above zero."""
    low = max(math.floor(math.log10(min(values)) - 0.05), -300)
    high = min(max(math.ceil(math.log10(max(values)) + 0.05), low + 1), 308)
    powers = [*range(low, high, math.ceil((high - low) / 8)), high]
    return Scale([10.0**power for power in powers], start, end, True)
