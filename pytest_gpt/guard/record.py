"""What a guard found. One record feeds every report."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from pytest_gpt.core.explanation import Explanation
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import Outcome, Status, Verdict
from pytest_gpt.limits.figures import Figures

PIN = "pin"
"""The name of the gate that the pin itself passes, by being fresh."""


@dataclass(frozen=True)
class GateSummary:
    """How a gate stands at the end of a run."""

    name: str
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

    @property
    def versus_ms(self) -> float | None:
        return self.versus.ms if self.versus else None

    @property
    def versus_speedup(self) -> float | None:
        return self.versus.speedup if self.versus else None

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
