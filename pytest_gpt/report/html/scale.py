"""An axis: from figures to places in a drawing, with round ticks."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

_LINEAR_STEPS = 6
_LOGARITHMIC_STEPS = 8


@dataclass(frozen=True)
class Scale:
    ticks: list[float]
    """The first and the last are the ends of the axis."""
    start: float
    end: float
    logarithmic: bool

    def __call__(self, value: float) -> float:
        """A figure's place along the axis."""
        low = self.ticks[0]
        high = self.ticks[-1]
        if self.logarithmic:
            low, high, value = map(math.log10, (low, high, value))
        return self.start + (value - low) / (high - low) * (self.end - self.start)


def linear(values: Collection[float], start: float, end: float) -> Scale:
    """An axis from `start` to `end` that holds these values, with a margin. It does not go below zero."""
    spread = max(max(values) - min(values), 0.2 * max(values))  # Values that are alike still get some room.
    margin = 0.05 * spread or 1
    low = max(min(values) - margin, 0)
    high = max(values) + margin
    decade = 10 ** math.floor(math.log10((high - low) / _LINEAR_STEPS))
    step = next(size * decade for size in (1, 2, 5, 10, 20) if (high - low) / (size * decade) <= _LINEAR_STEPS)
    ticks = [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return Scale(ticks, start, end, logarithmic=False)


def logarithmic(values: Collection[float], start: float, end: float) -> Scale:
    """An axis with ticks at powers of ten, for values above zero."""
    low = math.floor(math.log10(min(values)) - 0.05)
    high = math.ceil(math.log10(max(values)) + 0.05)
    # The ticks must stay within what a float can hold.
    low = max(low, -300)
    high = min(max(high, low + 1), 308)
    powers = [*range(low, high, math.ceil((high - low) / _LOGARITHMIC_STEPS)), high]
    return Scale([10.0**power for power in powers], start, end, logarithmic=True)
