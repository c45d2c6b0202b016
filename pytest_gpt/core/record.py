"""What a guard found. One record feeds every report."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_gpt.core.budget import Budget
from pytest_gpt.core.creep import Creep
from pytest_gpt.core.matched import Footprint, Platform
from pytest_gpt.core.race import Race

NO_RACE = "no race"
"""Starts the note that says why there was none."""
BY_RECORDED_TIME = "a recorded time is weaker evidence than a race"
"""Ends the note of a comparison with the pin's time."""


@dataclass(frozen=True)
class Trial:
    """One route of a sweep. `status` is `ok`, `inaccurate`, `crashed` or `timeout`."""

    route: str
    status: str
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


@dataclass
class Record:
    """A figure that was not measured is None."""

    test: str
    mode: str
    verdict: str = "ok"
    outcome: str = "passed"
    """As pytest reports the test: `passed`, `failed` or `skipped`."""
    message: str = ""
    """Why it did not pass. The first line stands alone."""
    next_steps: list[str] = field(default_factory=list)
    platform: Platform | None = None
    route: str | None = None
    metric: str | None = None
    loss: float | None = None
    threshold: float | None = None
    latency_ms: float | None = None
    speedup: float | None = None
    race: Race | None = None
    budget: Budget | None = None
    creep: Creep | None = None
    footprint: Footprint | None = None
    """What the engine takes. Memory is measured only where it has a budget."""
    footprint_limits: Footprint | None = None
    times_ms: dict[str, list[float]] = field(default_factory=dict)
    """The engine's single calls, by shape."""
    worst_samples: list[SampleLoss] = field(default_factory=list)
    """Of the engine under test, worst first."""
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

    @property
    def backend(self) -> str | None:
        return self.platform.backend if self.platform else None

    @property
    def ratio(self) -> float | None:
        return self.race.ratio.value if self.race else None


def route_label(route: str) -> str:
    return route or "(default)"
