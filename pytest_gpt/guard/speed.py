"""The speed gates: the budget, the race against the pin, and the pin's recorded time where no race can be had."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_gpt.backends.protocol import Engine
from pytest_gpt.core import budget
from pytest_gpt.core.problem import Problem, Step
from pytest_gpt.core.record import BY_RECORDED_TIME, NO_RACE, Record
from pytest_gpt.core.timing import Call
from pytest_gpt.guard.bench import Bench
from pytest_gpt.guard.worker.client import Fault, Worker
from pytest_gpt.store.pin import Pin

_DOUBT = {"onnxruntime": 2.0, "tensorrt": 1.2}
"""A recorded time is from another day, so today's must be this far over the limit before it fails a test.

A shared CPU's speed drifts by half with no sign of it inside the machine. A GPU's is steadier.
"""

_KEPT = 1000
_QUIETER = "Run it again on a quieter machine."


class Unraceable(Problem):
    """The pinned engine could not take part. Only an update minds; other modes go by the recorded time."""

    WORDS = "the pinned engine cannot be raced"


@dataclass(frozen=True)
class SpeedGates:
    """Each gate notes its figures in the record, and yields a Problem for each thing that it cannot pass."""

    bench: Bench
    engine: Engine
    record: Record

    def budget(self, loads: int) -> tuple[dict[str, float], Problem | None]:
        """The median call by shape, and the budget's objection if there is one."""
        latency = self.bench.case.matched.latency
        if latency.budget_ms is None:
            return self._noted(self.bench.calls(self.engine, loads, 16 if loads > 1 else 5)), None
        limits = dict.fromkeys(self.bench.case.timed, latency.budget_ms)
        result, calls = budget.gate(self.bench.alone(self.engine), limits, latency.percentile)
        self.record.budget = result
        medians = self._noted(dict(zip(limits, calls, strict=True)))
        details = [("timed", f"{result.calls} calls at shape {result.shape}")]
        if result.verdict == "over":
            steps = Step("Look for a faster route:", "--trt-tune"), "Or raise budget_ms."
            return medians, Problem(str(result), *steps, verdict="over-budget", details=details)
        if result.verdict == "inconclusive":
            why = "the machine is busy" if result.contended else "it is too close to call"
            headline = f"the budget is undecided, since {why}: {result}"
            return medians, Problem(headline, _QUIETER, verdict="inconclusive", details=details)
        return medians, None

    def footprint(self) -> Problem | None:
        limits = self.record.footprint_limits = self.bench.case.matched.footprint
        self.record.footprint = self.bench.footprint(self.engine)
        over = self.record.footprint.over(limits)
        steps = Step("Look for a smaller route:", "--trt-tune"), "Or raise the budget."
        return Problem("; ".join(over), *steps, verdict="over-budget") if over else None

    def against_pin(self, pin: Pin, pinned: Engine, old_runtime: Worker | None) -> Iterator[Problem]:
        before, today = pin.matched.platform, self.bench.case.matched.platform
        upgraded = (before.runtime, before.driver) != (today.runtime, today.driver)
        if pinned.name == self.engine.name and not old_runtime:
            if not upgraded:
                self.record.notes.append(f"{NO_RACE}: the engine is byte for byte the pinned one")
        else:
            try:
                budget.time_alone(self.bench.alone(pinned, worker=old_runtime), len(self.bench.case.timed), 1)
            except Fault as fault:
                yield Unraceable(f"{Unraceable.WORDS}: {fault}", verdict="inconclusive")
                yield from self.against_record(pin)
                return
            yield from self._race(pin, pinned, old_runtime)
        if before.driver != today.driver or (upgraded and not old_runtime):
            yield from self.against_record(pin)

    def against_record(self, pin: Pin) -> Iterator[Problem]:
        case = self.bench.case
        before = pin.matched.platform
        hint = f"For a true race, give --trt-pinned-python a Python that has {before.runtime}."
        advice = [hint] if before.runtime != case.matched.platform.runtime else []
        margin = 1 + case.matched.latency.max_regression
        limits = {shape: ms * margin for shape, ms in pin.latency_ms.items() if shape in case.timed and ms > 0}
        if before.device != case.matched.platform.device or not limits:
            why = f"it was recorded on {before.device}" if limits else "it was recorded at other shapes"
            yield Problem(f"speed was not compared with the pin's time: {why}", *advice, verdict="inconclusive")
            return
        result, _ = budget.gate(self.bench.alone(self.engine, list(limits)), limits, 50, _DOUBT[before.backend])
        recorded = pin.latency_ms[result.shape]
        text = (
            f"{result.ms:.3g} ms is {result.ms / recorded:.2f} times the {recorded:.3g} ms recorded with "
            f"{before.runtime}, limit {margin:.2f}; {BY_RECORDED_TIME}"
        )
        if result.verdict == "pass":
            self.record.notes.append(text)
        else:
            if result.verdict == "over" and self.record.race is None:
                self.record.creep = pin.creep.after({result.shape: result.ms / recorded}, pin.speedup)
            yield Problem(text, *advice, verdict="slower" if result.verdict == "over" else "inconclusive")

    def _noted(self, calls: dict[str, list[Call]]) -> dict[str, float]:
        self.record.times_ms = {shape: [float(f"{c.ms:.5g}") for c in some[:_KEPT]] for shape, some in calls.items()}
        return {shape: budget.median_ms(some) for shape, some in calls.items()}

    def _race(self, pin: Pin, pinned: Engine, old_runtime: Worker | None) -> Iterator[Problem]:
        latency = self.bench.case.matched.latency
        heats = self.bench.heats(self.engine, pinned, old_runtime)
        race = self.record.race = heats.gate(1 + latency.max_regression, latency.percentile)
        self.record.creep = pin.creep.after(heats.by_shape(), pin.speedup)
        details = [
            ("race", f"{race.pairs} pairs in {race.loads} loads at shape {race.shape}, by {race.clock} time"),
            ("latency", f"{heats.latency_ms(0):.3g} ms, the pinned engine {heats.latency_ms(1):.3g} ms, unpaired"),
        ]
        if race.verdict == "regression":
            step = Step("Look for a faster route:", "--trt-tune")
            yield Problem(
                f"the time over the pinned engine's is {race}, in {race.pairs} pairs",
                step,
                verdict="slower",
                details=details,
            )
        elif race.verdict == "inconclusive":
            headline = f"the race is undecided after {race.pairs} pairs by {race.clock} time: the ratio is {race}"
            yield Problem(headline, _QUIETER, verdict="inconclusive", details=details)
