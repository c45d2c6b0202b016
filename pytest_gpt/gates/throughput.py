"""The samples served in a second under several clients: against a floor, and in a race against the pin."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_gpt.core import budget
from pytest_gpt.core.specs import LatencySpec, ThroughputSpec
from pytest_gpt.core.verdicts import GateName, Status
from pytest_gpt.gates.budget import verdict_on
from pytest_gpt.gates.gate import Candidate, Incumbent
from pytest_gpt.gates.speed import SpeedGate
from pytest_gpt.limits.figures import Figures, GateResult, Rate
from pytest_gpt.measure.bench import THROUGHPUT, Bench


@dataclass(frozen=True)
class ThroughputGate:
    limits: ThroughputSpec
    for_a_pin: bool

    def check(self, bench: Bench, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        timing, floor = bench.timing(THROUGHPUT), self.limits.min_per_second
        if floor:
            result, calls = timing.against_budget(candidate.engine, 1000 / floor, 50)
        else:
            result, calls = None, timing.calls(candidate.engine, *((3, 16) if self.for_a_pin else (1, 5)))
        medians = {shape: budget.median_ms(some) for shape, some in calls.items()}
        rate = Rate(self.limits.clients, 1000 / (result.ms if result else max(medians.values())), floor)
        figures = Figures(throughput=rate, named_ms={THROUGHPUT: medians})
        if result:
            yield verdict_on(result, GateName.THROUGHPUT, f"the throughput is {rate}", figures, "Or lower the floor.")
        else:
            yield GateResult(GateName.THROUGHPUT, Status.NO_LIMIT, str(rate), figures)
        race = SpeedGate(LatencySpec(self.limits.max_regression, None, 50, THROUGHPUT))
        yield from (replace(found, gate=GateName.THROUGHPUT) for found in race.check(bench, candidate, incumbent))
