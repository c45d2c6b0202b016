"""One call's time against a budget in milliseconds, at the timed shapes and at the slowest of all samples."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_gpt.core import budget
from pytest_gpt.core.advice import Action, Step
from pytest_gpt.core.budget import Budget
from pytest_gpt.core.matched import LatencySpec
from pytest_gpt.core.record import Figures, GateResult
from pytest_gpt.core.timing import Call
from pytest_gpt.core.verdicts import GateName, Status, Timing, Verdict
from pytest_gpt.data import shapes
from pytest_gpt.gates.gate import Candidate, Incumbent
from pytest_gpt.measure.bench import Bench

FIND_FASTER = Step("Look for a faster route:", Action.SEARCH)
QUIETER = Step("Run it again on a quieter machine.")

_KEPT_CALLS = 1000


@dataclass(frozen=True)
class BudgetGate:
    latency: LatencySpec
    for_a_pin: bool
    """Without a budget it only measures: briefly, unless the time will be recorded."""

    def check(self, bench: Bench, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        if self.latency.budget_ms is None:
            calls = bench.calls(candidate.engine, *((3, 16) if self.for_a_pin else (1, 5)))
            yield GateResult(GateName.BUDGET, Status.NO_LIMIT, "", _figures(bench, calls, None))
            return
        usual = bench.timed(candidate.engine)
        timed = dict(usual)
        if sum(len(part.items) for part in bench.workload.sets) > len(usual):
            slowest = bench.slowest_sample(candidate.engine)
            timed |= {} if slowest in usual.values() else {f"{shapes.label(slowest)}, {slowest.label}": slowest}
        limits = dict.fromkeys(timed, self.latency.budget_ms)
        result, pooled = budget.gate(bench.alone(candidate.engine, timed), limits, self.latency.percentile)
        figures = _figures(bench, dict(zip(usual, pooled, strict=False)), result)
        details = (("timed", f"{result.calls} calls at shape {result.shape}"),)
        if result.verdict is Timing.PASS:
            yield GateResult(GateName.BUDGET, Status.PASSED, str(result), figures)
        elif result.verdict is Timing.OVER:
            advice = FIND_FASTER, Step("Or raise budget_ms.")
            yield GateResult(GateName.BUDGET, Status.FAILED, str(result), figures, Verdict.OVER_BUDGET, details, advice)
        else:
            why = "the machine is busy" if result.contended else "it is too close to call"
            message = f"the budget is undecided, since {why}: {result}"
            yield GateResult(
                GateName.BUDGET, Status.UNDECIDED, message, figures, Verdict.INCONCLUSIVE, details, (QUIETER,)
            )


def _figures(bench: Bench, calls: dict[str, list[Call]], result: Budget | None) -> Figures:
    medians = {shape: budget.median_ms(some) for shape, some in calls.items()}
    return Figures(
        latency_ms=statistics.fmean(medians.values()),
        shape_ms=medians,
        times_ms={shape: [float(f"{call.ms:.5g}") for call in some[:_KEPT_CALLS]] for shape, some in calls.items()},
        clock=bench.clock,
        budget=result,
    )
