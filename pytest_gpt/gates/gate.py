"""What a gate is, and what it is shown."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from pytest_gpt.core.engine import Engine
from pytest_gpt.core.trials import LayerLosses
from pytest_gpt.core.verdicts import Origin
from pytest_gpt.limits.figures import GateResult
from pytest_gpt.measure.bench import Bench
from pytest_gpt.store.pin import Pin
from pytest_gpt.worker.client import Worker


@dataclass(frozen=True)
class Candidate:
    """The engine under test, and how it came to be."""

    route: str
    engine: Engine
    origin: Origin
    speedup: float | None = None
    note: str = ""
    reasons: list[str] = field(default_factory=list)
    """Why the automatic search kept each layer in a wider type."""
    cut: bool = False
    """Whether the time for its search ran out."""
    label: str = ""
    """The user's name for an engine of their own."""
    layer_losses: LayerLosses | None = None


@dataclass(frozen=True)
class Incumbent:
    """The pin that a candidate is held to."""

    pin: Pin
    engine: Engine
    old_runtime: Worker | None = None
    """Where its engine runs, if not beside the candidate."""


class Gate(Protocol):
    def check(self, bench: Bench, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        """One result for each thing that it looked at. The caller may stop at a failure."""
