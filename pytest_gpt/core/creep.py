"""Small slowdowns and small moves of the references, each within its limit, added up over a pin's updates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_gpt.core.problem import counted

_NOISE = 0.01
"""A move of the references by less than this share of the tolerance is not counted."""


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
        """The next engine's creep, given its times over this one's. A shape that was not raced keeps its figure."""
        behind = {}
        for shape in {**self.over_best, **ratios}:
            ratio = round(self.over_best.get(shape, 1.0) * ratios.get(shape, 1.0), 4)
            if ratio > 1:
                behind[shape] = ratio
        updates = self.updates
        if not behind:  # It is the fastest yet, so the count starts again.
            updates = 0
        elif ratios:
            updates += 1
        speedups = [speedup for speedup in (self.best_speedup, pinned_speedup) if speedup]
        return Creep(behind, updates, max(speedups, default=None))

    def __str__(self) -> str:
        shape = max(self.over_best, key=self.over_best.__getitem__, default="")
        steps = counted(self.updates, "step")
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
        """The drift after one more move. A loss that is `squared`, as `cos` and `l2` are, adds up by its roots."""
        if step < _NOISE:
            return self
        total = self.share + step
        if squared:
            total = (self.share**0.5 + step**0.5) ** 2
        return Drift(round(total, 4), self.updates + 1)

    def __str__(self) -> str:
        steps = counted(self.updates, "update")
        return f"the references have moved by up to {self.share:.0%} of the tolerance, in {steps}"
