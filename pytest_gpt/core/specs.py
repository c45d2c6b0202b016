"""Scores and budgets as a pin stores them, and when one is weaker than another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_gpt.core.problem import counted
from pytest_gpt.core.schema import UNLESS_EMPTY
from pytest_gpt.core.text import rounded

_KEPT_CALLS = 96
_SOME = "?"
"""For a latency that selects calls, and none of those that were tried."""


@dataclass(frozen=True)
class LatencySpec:
    max_regression: float
    budget_ms: float | None
    percentile: float
    name: str = field(default="", metadata=UNLESS_EMPTY)
    part: str = field(default="", metadata=UNLESS_EMPTY)
    selected: str = field(default="", metadata=UNLESS_EMPTY)
    """If it selects calls: short digests of some that it takes, and of the shapes at which it takes all."""
    passed_over: str = field(default="", metadata=UNLESS_EMPTY)
    """The same of those that it does not take."""

    def __str__(self) -> str:
        budget = f" within {self.budget_ms:g} ms" if self.budget_ms else ""
        tail = f", p{self.percentile:g}" if budget or self.percentile != 50 else ""
        name = self.name + (f" of {self.part}" if self.part and self.part not in self.name else "")
        return f"{f'{name}: ' if name else ''}max_regression {self.max_regression:g}{tail}{budget}"

    def covers(self, other: LatencySpec) -> bool:
        """Whether it is about all the calls that `other` is about. Where they know none in common, its name tells."""
        if not (self.selected and other.selected) or self.part != other.part:
            return not (self.selected or other.selected)
        theirs = set(other.selected.split()) - {_SOME}
        shown = self.name == other.name or not theirs.isdisjoint(self.selected.split())
        return shown and theirs.isdisjoint(self.passed_over.split())

    def with_calls(self, selected: Sequence[str], passed_over: Sequence[str]) -> LatencySpec:
        return replace(self, selected=" ".join(selected) or _SOME, passed_over=" ".join(passed_over))

    def shortened(self) -> LatencySpec:
        """For a pin."""
        selected, passed_over = (text.split()[:_KEPT_CALLS] for text in (self.selected, self.passed_over))
        return self.with_calls(selected, passed_over) if selected else self

    def weaker_than(self, was: LatencySpec) -> list[str]:
        found = []
        if self.max_regression > was.max_regression:
            found.append(f"max_regression grew from {was.max_regression:g} to {self.max_regression:g}")
        if was.budget_ms is not None:
            if self.budget_ms is None:
                found.append(f"the budget of {was.budget_ms:g} ms is gone")
            elif self.budget_ms > was.budget_ms:
                found.append(f"budget_ms grew from {was.budget_ms:g} to {self.budget_ms:g}")
        if self.percentile < was.percentile and (was.budget_ms is not None or was.percentile > 50):
            found.append(f"the percentile fell from {was.percentile:g} to {self.percentile:g}")
        return found


@dataclass(frozen=True)
class ThroughputSpec:
    clients: int
    min_per_second: float | None
    max_regression: float

    def __str__(self) -> str:
        floor = f", at least {self.min_per_second:g} a second" if self.min_per_second else ""
        return f"throughput with {counted(self.clients, 'client')}: max_regression {self.max_regression:g}{floor}"

    def weakened_in(self, now: ThroughputSpec | None) -> list[str]:
        """Fewer clients hide a lock, and more can meet a floor that these would miss."""
        if now is None:
            return [f"the {self} is gone"]
        found = []
        if now.clients < self.clients or (self.min_per_second and now.clients != self.clients):
            found.append(f"the throughput's clients went from {self.clients} to {now.clients}")
        if now.max_regression > self.max_regression:
            found.append(f"the throughput's max_regression grew from {self.max_regression:g} to {now.max_regression:g}")
        if (now.min_per_second or 0) < (self.min_per_second or 0):
            found.append(f"min_per_second was {self.min_per_second:g}, and is now {_or_gone(now.min_per_second)}")
        return found


@dataclass(frozen=True)
class Footprint:
    """The limits that a guard declares, or what an engine takes. A megabyte is 10**6 bytes."""

    engine_mb: float | None = None
    memory_mb: float | None = None
    load_ms: float | None = field(default=None, metadata=UNLESS_EMPTY)

    def over(self, limits: Footprint) -> list[str]:
        return [
            f"{what} {rounded(taken, 4)} {unit}, limit {most:g} {unit}"
            for name, (_, what, unit) in _MEASURES.items()
            if (most := getattr(limits, name)) and (taken := getattr(self, name) or 0) > most
        ]

    def weakened_in(self, now: Footprint) -> list[str]:
        limits = {name: (getattr(self, name), getattr(now, name)) for name in _MEASURES}
        return [
            f"max_{name} was {was:g}, and is now {_or_gone(today)}"
            for name, (was, today) in limits.items()
            if was is not None and (today is None or today > was)
        ]

    def __str__(self) -> str:
        taken = [(noun, getattr(self, name), unit) for name, (noun, _, unit) in _MEASURES.items()]
        return (
            ", ".join(f"{noun} {rounded(size, 4)} {unit}" for noun, size, unit in taken if size is not None) or "none"
        )


_MEASURES = {
    "engine_mb": ("engine", "the engine has", "MB"),
    "memory_mb": ("memory", "it runs in", "MB"),
    "load_ms": ("load", "it loads in", "ms"),
}


def _or_gone(limit: float | None) -> str:
    return "gone" if limit is None else f"{limit:g}"
