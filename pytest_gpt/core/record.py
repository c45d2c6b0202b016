"""What a guard found. One record feeds every report."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any

from pytest_gpt.core.advice import Step
from pytest_gpt.core.budget import Budget
from pytest_gpt.core.creep import Creep, Drift
from pytest_gpt.core.explanation import Explanation
from pytest_gpt.core.findings import ScoreResult
from pytest_gpt.core.matched import Platform
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.core.race import Race
from pytest_gpt.core.specs import Footprint
from pytest_gpt.core.text import rounded
from pytest_gpt.core.verdicts import GateName, Outcome, Status, Verdict

SUPPLIED_ROUTE = "(supplied)"
"""Stands where a route would, for an engine that the user built."""


@dataclass(frozen=True)
class Trial:
    """One route of a sweep."""

    route: str
    status: Verdict
    loss: float | None = None
    latency_ms: float | None = None
    speedup: float | None = None
    message: str = ""
    log: str = ""
    """What the runtime printed. A pin does not keep it."""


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


@dataclass
class Remarks:
    """What a run gathers beside the gates' results."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)


@dataclass(frozen=True)
class GateSummary:
    """How a gate stands at the end of a run."""

    name: GateName
    status: Status
    message: str


@dataclass(frozen=True)
class Record(Figures):
    test: str
    mode: str
    verdict: Verdict = Verdict.OK
    outcome: Outcome = Outcome.PASSED
    message: str = ""
    """Why it did not pass. The first line stands alone."""
    next_steps: list[str] = field(default_factory=list)
    platform: Platform | None = None
    route: str | None = None
    speedup: float | None = None
    gates: list[GateSummary] = field(default_factory=list)
    pinned: Trial | None = None
    """The pin that the run started with, with its recorded figures."""
    trials: list[Trial] = field(default_factory=list)
    from_pin: bool = False
    """Whether `speedup` and `trials` are the pin's and not this run's."""
    planned: list[str] = field(default_factory=list)
    """The routes of a dry run."""
    changed: list[str] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    pin: str | None = None
    pin_written: bool = False
    explanation: Explanation | None = None

    @property
    def backend(self) -> str | None:
        return self.platform.backend if self.platform else None

    @property
    def ratio(self) -> float | None:
        return self.race.ratio.value if self.race else None

    def ended(self, outcome: Outcome) -> Record:
        """With the test's outcome. A gate's miss that did not fail the test, as under xfail, is waived."""
        waived = [replace(gate, status=Status.WAIVED) if gate.status is Status.FAILED else gate for gate in self.gates]
        return replace(self, outcome=outcome, gates=self.gates if outcome is Outcome.FAILED else waived)


@dataclass(frozen=True)
class Orphan:
    """A pin that no test checks."""

    test: str
    pin: str
    why: str

    def __str__(self) -> str:
        return f"Nothing checks {self.pin}: {self.why}."


def route_label(route: str) -> str:
    return route or "(default)"
