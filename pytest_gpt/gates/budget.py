"""A time against a budget in milliseconds: of one call, of the calls that a latency selects, or of a whole run."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from pytest_gpt.core import budget
from pytest_gpt.core.advice import Action, Step
from pytest_gpt.core.budget import Budget
from pytest_gpt.core.specs import LatencySpec
from pytest_gpt.core.verdicts import GateName, Status, Timing, Verdict
from pytest_gpt.gates.gate import Candidate, Incumbent
from pytest_gpt.limits.figures import Figures, GateResult
from pytest_gpt.measure.bench import Bench
from pytest_gpt.workloads.timed_calls import CallsByShape

FIND_FASTER = Step("Look for a faster route:", Action.SEARCH)
QUIETER = Step("Run it again on a quieter machine.")

_KEPT_CALLS = 1000


@dataclass(frozen=True)
class BudgetGate:
    latency: LatencySpec
    for_a_pin: bool
    """Without a budget it only measures: briefly, unless the time will be recorded."""

    def check(self, bench: Bench, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        latency, timing = self.latency, bench.timing(self.latency.name)
        if latency.budget_ms is None:
            calls = timing.calls(candidate.engine, *((3, 16) if self.for_a_pin else (1, 5)))
            yield GateResult(GateName.BUDGET, Status.NO_LIMIT, "", self._figures(timing.clock, calls, None))
            return
        result, calls = timing.against_budget(candidate.engine, latency.budget_ms, latency.percentile)
        text = f"{latency.name}: {result}" if latency.name else str(result)
        figures = self._figures(timing.clock, calls, result)
        yield verdict_on(result, GateName.BUDGET, text, figures, "Or raise budget_ms.")

    def _figures(self, clock: str, calls: CallsByShape, result: Budget | None) -> Figures:
        medians = {shape: budget.median_ms(some) for shape, some in calls.items()}
        if name := self.latency.name:
            return Figures(named_ms={name: medians}, budgets={name: result} if result else {})
        return Figures(
            latency_ms=statistics.fmean(medians.values()),
            shape_ms=medians,
            times_ms={shape: [float(f"{call.ms:.5g}") for call in some[:_KEPT_CALLS]] for shape, some in calls.items()},
            clock=clock,
            budget=result,
        )


def verdict_on(result: Budget, gate: GateName, text: str, figures: Figures, otherwise: str) -> GateResult:
    judged = partial(GateResult, gate, figures=figures)
    details = (("timed", f"{result.calls} times, at {result.shape}"),)
    if result.verdict is Timing.PASS:
        return judged(Status.PASSED, text)
    if result.verdict is Timing.OVER:
        advice = FIND_FASTER, Step(otherwise)
        return judged(Status.FAILED, text, verdict=Verdict.OVER_BUDGET, details=details, advice=advice)
    why = "the machine is busy" if result.contended else "it is too close to call"
    message = f"the budget is undecided, since {why}: {text}"
    return judged(Status.UNDECIDED, message, verdict=Verdict.INCONCLUSIVE, details=details, advice=(QUIETER,))
