"""Small slowdowns and small moves of the references, each within its limit, added up over a pin's updates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

_NOISE = 0.01


@dataclass(frozen=True)
class Creep:
    """How an engine stands against the fastest of the pins before it."""

    over_best: dict[str, float] = field(default_factory=dict)
    """By shape: the product of the races' ratios since the fastest pin. It is never below 1."""
    updates: int = 0
    """How many engines have followed that pin, this one included."""
    best_speedup: float | None = None
    """The largest speed-up over the default route that an earlier pin had."""

    @property
    def worst(self) -> float:
        return max(self.over_best.values(), default=1.0)

    def after(self, ratios: Mapping[str, float], pinned_speedup: float | None) -> Creep:
        """For the next engine, whose times over this one's are `ratios`. A shape that was not raced keeps its sum."""
        sums = {
            shape: self.over_best.get(shape, 1.0) * ratios.get(shape, 1.0) for shape in {**self.over_best, **ratios}
        }
        behind = {shape: round(ratio, 4) for shape, ratio in sums.items() if round(ratio, 4) > 1}
        best = max(filter(None, [self.best_speedup, pinned_speedup]), default=None)
        return Creep(behind, self.updates + bool(ratios) if behind else 0, best)

    def __str__(self) -> str:
        shape = max(self.over_best, key=self.over_best.__getitem__, default="")
        steps = "1 step" if self.updates == 1 else f"{self.updates} steps"
        return (
            f"{self.worst - 1:.0%} slower than the fastest earlier pin at shape {shape}, in {steps} ({self.worst:.2f}x)"
        )


@dataclass(frozen=True)
class Drift:
    """How far the references may have moved since a move was accepted, in steps that were each within the limit."""

    share: float = 0.0
    """Of the tolerance. It is a bound: steps back and forth add up too."""
    updates: int = 0

    def after(self, step: float, squared: bool) -> Drift:
        """A loss that is `squared`, as `cos` and `l2` are, adds up by its roots."""
        if step < _NOISE:
            return self
        total = (self.share**0.5 + step**0.5) ** 2 if squared else self.share + step
        return Drift(round(total, 4), self.updates + 1)

    def __str__(self) -> str:
        steps = "1 update" if self.updates == 1 else f"{self.updates} updates"
        return f"the references have moved by up to {self.share:.0%} of the tolerance, in {steps}"
