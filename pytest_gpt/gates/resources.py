"""The budgets for an engine's size, its memory and the time of its load."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_gpt.core.advice import Action, Step
from pytest_gpt.core.specs import Footprint
from pytest_gpt.core.verdicts import GateName, Status, Verdict
from pytest_gpt.gates.gate import Candidate, Incumbent
from pytest_gpt.limits.figures import Figures, GateResult
from pytest_gpt.measure.bench import Bench


@dataclass(frozen=True)
class ResourceGate:
    limits: Footprint

    def check(self, bench: Bench, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        memory_mb = bench.memory_bytes(candidate.engine) / 1e6 if self.limits.memory_mb else None
        load_ms = bench.load_ms(candidate.engine, self.limits.load_ms) if self.limits.load_ms else None
        taken = Footprint(candidate.engine.size / 1e6, memory_mb, load_ms)
        figures = Figures(footprint=taken, footprint_limits=self.limits)
        if over := taken.over(self.limits):
            advice = Step("Look for a smaller route:", Action.SEARCH), Step("Or raise the budget.")
            yield GateResult(GateName.SIZE, Status.FAILED, "; ".join(over), figures, Verdict.OVER_BUDGET, advice=advice)
        elif self.limits == Footprint():
            yield GateResult(GateName.SIZE, Status.NO_LIMIT, str(taken), figures)
        else:
            yield GateResult(GateName.SIZE, Status.PASSED, f"{taken}; limits: {self.limits}", figures)
