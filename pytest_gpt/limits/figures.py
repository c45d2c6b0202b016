"""What a check of a limit comes to, and what it measured on the way."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any

from pytest_gpt.core.advice import Step
from pytest_gpt.core.budget import Budget
from pytest_gpt.core.creep import Creep, Drift
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.core.race import Race
from pytest_gpt.core.schema import UNLESS_EMPTY
from pytest_gpt.core.text import rounded
from pytest_gpt.core.verdicts import Status, Verdict
from pytest_gpt.limits.accuracy.findings import ScoreResult


@dataclass(frozen=True)
class Reading:
    """One thing that was measured, as reports show it."""

    label: str
    text: str
    """Its line under the guard. A reading without one shows only as numbers."""
    numbers: dict[str, float | None] = field(default_factory=dict)
    """By name, for JUnit's properties. None is left out."""
    place: int = 9
    """Among a guard's lines, the lowest first."""
    is_drawn: bool = False
    """Whether the HTML report shows the same in a drawing or a gate, and so leaves the line out."""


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
    """The samples served in a second, at the slowest of the timed shapes."""

    clients: int
    per_second: float
    floor: float | None

    def __str__(self) -> str:
        text = f"{rounded(self.per_second)} a second with {counted(self.clients, 'client')}"
        if self.floor:
            text += f", limit {self.floor:g}"
        return text


@dataclass(frozen=True)
class Footprint:
    """What an engine takes, or the most that it may. A megabyte is 10**6 bytes."""

    engine_mb: float | None = None
    memory_mb: float | None = None
    load_ms: float | None = field(default=None, metadata=UNLESS_EMPTY)

    def __str__(self) -> str:
        sizes = [("engine", self.engine_mb, "MB"), ("memory", self.memory_mb, "MB"), ("load", self.load_ms, "ms")]
        known = [f"{noun} {rounded(size, 4)} {unit}" for noun, size, unit in sizes if size is not None]
        return ", ".join(known) or "none"


@dataclass(frozen=True)
class Versus:
    """How an engine raced what the team serves today."""

    ms: float
    """That one's time for a sample."""
    speedup: float
    """Its time over the engine's served time."""
    name: str = ""
    """What was raced, in words."""

    def __str__(self) -> str:
        return f"{self.speedup:.2f}x over the {rounded(self.ms)} ms of {self.name}"


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The measured keys of a record. A figure that was not measured is None or empty."""

    metric: str | None = None
    loss: float | None = None
    threshold: float | None = None
    losses: dict[str, float | None] = field(default_factory=dict)
    """The worst loss of each output."""
    worst_samples: list[SampleLoss] = field(default_factory=list)
    """Worst first."""
    latency_ms: float | None = None
    served_ms: float | None = None
    """The wall time of one sample through the code that `load()` runs."""
    versus: Versus | None = None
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
    """These three are as `budget`, `race` and `shape_ms`, for each further thing that is timed, by its name."""
    races: dict[str, Race] = field(default_factory=dict)
    named_ms: dict[str, dict[str, float]] = field(default_factory=dict)
    readings: list[Reading] = field(default_factory=list, metadata=UNLESS_EMPTY)
    """Of the limits that have no fields of their own here."""
    joined_rows: int | None = field(default=None, metadata=UNLESS_EMPTY)
    """The largest batch that passed `determinism="batch"`, if every input and output has its rows on the first axis."""

    def measured(self) -> dict[str, Any]:
        values = {one.name: getattr(self, one.name) for one in fields(Figures)}
        return {name: value for name, value in values.items() if value not in (None, [], {})}

    def updated_by(self, later: Figures) -> Figures:
        """Of two values for one figure, the later counts. Those that go by name are gathered."""
        return replace(
            replace(self, **later.measured()),
            budgets=self.budgets | later.budgets,
            races=self.races | later.races,
            named_ms=self.named_ms | later.named_ms,
            readings=self.readings + later.readings,
        )


@dataclass(frozen=True)
class GateResult:
    """What one check of a limit came to. `gate` is one of the limit's `gates`."""

    gate: str
    status: Status
    message: str
    figures: Figures = field(default_factory=Figures)
    verdict: Verdict = Verdict.OK
    """What the guard comes to, unless this result is accepted."""
    details: tuple[tuple[str, str], ...] = ()
    advice: tuple[Step, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.status in (Status.FAILED, Status.UNDECIDED) and self.verdict is Verdict.OK:
            raise ValueError(f"the gate {self.gate} is {self.status}, so it needs a verdict, or the guard would pass")

    @property
    def is_open(self) -> bool:
        """Whether it objects to the engine, and that was not accepted."""
        return self.verdict is not Verdict.OK and self.status is not Status.WAIVED

    def problem(self) -> Problem:
        return Problem(self.message, *self.advice, verdict=self.verdict, details=self.details)
