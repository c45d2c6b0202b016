"""What the gates measure, and what each comes to."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from pytest_gpt.core.advice import Step
from pytest_gpt.core.budget import Budget
from pytest_gpt.core.creep import Creep, Drift
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.core.race import Race
from pytest_gpt.core.specs import Footprint
from pytest_gpt.core.text import rounded
from pytest_gpt.core.verdicts import GateName, Status, Verdict
from pytest_gpt.limits.accuracy.findings import ScoreResult


@dataclass(frozen=True)
class SampleLoss:
    """A sample's worst output. `loss` is None for a fault that no number describes."""

    sample: str
    subject: str
    metric: str
    loss: float | None
    limit: float
    element: str


@dataclass(frozen=True)
class Rate:
    """At the slowest of the timed shapes."""

    clients: int
    per_second: float
    floor: float | None

    def __str__(self) -> str:
        floor = f", limit {self.floor:g}" if self.floor else ""
        return f"{rounded(self.per_second)} a second with {counted(self.clients, 'client')}{floor}"


@dataclass(frozen=True, kw_only=True)
class Figures:
    """What gates measure, each with its limit. A figure that was not measured is None or empty."""

    metric: str | None = None
    loss: float | None = None
    threshold: float | None = None
    losses: dict[str, float | None] = field(default_factory=dict)
    """The worst loss of each output."""
    worst_samples: list[SampleLoss] = field(default_factory=list)
    """Worst first."""
    latency_ms: float | None = None
    shape_ms: dict[str, float] = field(default_factory=dict)
    """The median call, by shape."""
    times_ms: dict[str, list[float]] = field(default_factory=dict)
    """Single calls, by shape."""
    clock: str | None = None
    """Of those times: `wall` or `gpu`."""
    spread: float | None = None
    """The most that an output differed between two calls on one sample, if it did."""
    race: Race | None = None
    budget: Budget | None = None
    creep: Creep | None = None
    drift: Drift | None = None
    footprint: Footprint | None = None
    """What the engine takes. Memory and the load's time are measured only where they have a budget."""
    footprint_limits: Footprint | None = None
    scores: list[ScoreResult] = field(default_factory=list)
    throughput: Rate | None = None
    budgets: dict[str, Budget] = field(default_factory=dict)
    """These three are as `budget`, `race` and `shape_ms`, for each further latency and the throughput, by name."""
    races: dict[str, Race] = field(default_factory=dict)
    named_ms: dict[str, dict[str, float]] = field(default_factory=dict)

    def measured(self) -> dict[str, Any]:
        values = {part.name: getattr(self, part.name) for part in fields(Figures)}
        return {name: value for name, value in values.items() if value not in (None, [], {})}


@dataclass(frozen=True)
class GateResult:
    gate: GateName
    status: Status
    message: str
    figures: Figures = field(default_factory=Figures)
    verdict: Verdict = Verdict.OK
    """What the guard comes to, unless this result is accepted."""
    details: tuple[tuple[str, str], ...] = ()
    advice: tuple[Step, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def is_open(self) -> bool:
        """Whether it objects to the engine, and that was not accepted."""
        return self.verdict is not Verdict.OK and self.status is not Status.WAIVED

    def problem(self) -> Problem:
        return Problem(self.message, *self.advice, verdict=self.verdict, details=self.details)
