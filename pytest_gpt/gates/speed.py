"""Speed against the pin: by a race, and by the pin's recorded time where no race can tell."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from pytest_gpt.core import budget
from pytest_gpt.core.advice import Step, Term
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import counted, listing
from pytest_gpt.core.race import PairedTimer, Race
from pytest_gpt.core.specs import LatencySpec
from pytest_gpt.core.verdicts import GateName, Origin, Status, Timing, Verdict
from pytest_gpt.gates.budget import FIND_FASTER, QUIETER
from pytest_gpt.gates.gate import Candidate, Incumbent
from pytest_gpt.limits.figures import Figures, GateResult
from pytest_gpt.measure.bench import Bench
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.pin import Pin
from pytest_gpt.worker.client import WorkerError
from pytest_gpt.workloads.loop import call_tally
from pytest_gpt.workloads.loop.loop import WHOLE_RUN
from pytest_gpt.workloads.loop.run_thread import WAKING_MS
from pytest_gpt.workloads.timed_calls import TimedCalls
from pytest_gpt.workloads.traffic import Replay

_result = partial(GateResult, GateName.SPEED)


@dataclass(frozen=True)
class SpeedGate:
    latency: LatencySpec

    def check(self, bench: Bench, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        name = self.latency.name
        for result in self._results(bench, candidate, incumbent) if incumbent else ():
            if not name:
                yield result
            elif result.status is not Status.NOT_CHECKED:  # The race of the whole has said why.
                figures = Figures(races={name: result.figures.race} if result.figures.race else {})
                notes = tuple(f"{name}: {note}" for note in result.notes)
                yield replace(result, message=f"{name}: {result.message}", figures=figures, notes=notes)

    def _results(self, bench: Bench, candidate: Candidate, incumbent: Incumbent) -> Iterator[GateResult]:
        pin, engine, timing = incumbent.pin, candidate.engine, bench.timing(self.latency.name)
        before, today = pin.matched.platform, bench.platform
        new_driver = before.driver != today.driver
        upgraded = new_driver or before.runtime != today.runtime
        if candidate.origin is Origin.PINNED:
            if new_driver and before.device == today.device:
                yield self._against_record(bench, engine, pin)
            else:
                yield _no_race("the pin is fresh, so there is nothing to race; the speed-up is the pin's")
        elif engine.identity == incumbent.engine.identity and not incumbent.old_runtime:
            yield (
                self._against_record(bench, engine, pin)
                if upgraded
                else _no_race("the engine is byte for byte the pinned one")
            )
        elif fault := _cannot_run(timing, incumbent, timing.timed(engine)):
            message = f"the pinned engine cannot be raced: {fault}"
            yield _result(Status.NOT_CHECKED, message, verdict=Verdict.INCONCLUSIVE)
            yield self._against_record(bench, engine, pin)
        else:
            notes = [f"the pinned engine raced under {before.runtime}"] if incumbent.old_runtime else []
            if others := [shape for shape in timing.traffic.by_shape if shape not in timing.timed(engine)]:
                raced = ", ".join(timing.timed(engine))
                notes.append(f"raced at {raced}; {counted(len(others), 'shape')} not raced: {listing(others)}")
            yield replace(self._race(timing, engine, incumbent), notes=tuple(notes))
            if new_driver or (upgraded and not incumbent.old_runtime):
                yield self._against_record(bench, engine, pin, raced=True)

    def _race(self, timing: TimedCalls, engine: Engine, incumbent: Incumbent) -> GateResult:
        timer = timing.paired_timer(engine, incumbent.engine, incumbent.old_runtime)
        race = timer.gate(1 + self.latency.max_regression, self.latency.percentile)
        figures = Figures(race=race, creep=incumbent.pin.creep.after(timer.by_shape(), incumbent.pin.speedup))
        return _raced(timer, race, f"the time over the pinned engine's is {race}", figures, FIND_FASTER)

    def _against_record(self, bench: Bench, engine: Engine, pin: Pin, raced: bool = False) -> GateResult:
        before, today = pin.matched.platform, bench.platform
        hint = Step(f"For a true race, give {Term.PINNED_PYTHON} a Python that has {before.runtime}.")
        advice = (hint,) if before.runtime != today.runtime else ()
        margin, timing = 1 + self.latency.max_regression, bench.timing(self.latency.name)
        record = pin.named_ms.get(self.latency.name, pin.latency_ms)
        limits = {shape: ms * margin for shape, ms in record.items() if shape in timing.timed(engine)}
        if before.device != today.device or not limits:
            why = f"it was recorded on {before.device}" if limits else "it was recorded at other shapes"
            message = f"speed was not compared with the pin's time: {why}"
            return _result(Status.UNDECIDED, message, verdict=Verdict.INCONCLUSIVE, advice=advice)
        timed, _ = budget.gate(
            timing.alone(engine, {shape: timing.timed(engine)[shape] for shape in limits}),
            limits,
            50,
            bench.device.recorded_time_slack,
        )
        recorded = record[timed.shape]
        message = (
            f"{timed.ms:.3g} ms is {timed.ms / recorded:.2f} times the {recorded:.3g} ms recorded with "
            f"{before.runtime}, limit {margin:.2f}; a recorded time is weaker evidence than a race"
        )
        if timed.verdict is Timing.PASS:
            return _result(Status.PASSED, message, notes=(message,))
        if timed.verdict is Timing.INCONCLUSIVE:
            return _result(Status.UNDECIDED, message, verdict=Verdict.INCONCLUSIVE, advice=advice)
        creep = None if raced else pin.creep.after({timed.shape: timed.ms / recorded}, pin.speedup)
        return _result(Status.FAILED, message, Figures(creep=creep), Verdict.SLOWER, advice=advice)


@dataclass(frozen=True)
class EditedRunGate:
    """Today's calls on the candidate, against the pinned run's calls on the pinned engine."""

    references: Archive
    margin: float

    def check(self, bench: Bench, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        timing = bench.timing("")
        today = timing.timed(candidate.engine)[WHOLE_RUN]
        before = call_tally.pinned_run(self.references, today)
        if incumbent is None or not before:
            return
        if fault := _cannot_run(timing, incumbent, {WHOLE_RUN: before}):
            message = f"the run makes other calls, and the pinned ones cannot be raced: {fault}"
            yield _result(Status.UNDECIDED, message, verdict=Verdict.INCONCLUSIVE)
            return
        # A run's time is known only to within the way to the worker, for each call. More calls are granted that much.
        more_calls = max(0.0, sum(step.weight for step in today) - sum(step.weight for step in before))
        allowance = more_calls * WAKING_MS / incumbent.pin.latency_ms[WHOLE_RUN]
        timer = timing.race_of_runs(candidate.engine, incumbent.engine, before, incumbent.old_runtime)
        race = timer.gate(self.margin + allowance)
        message = f"the run makes other calls, and its time over the pinned run's is {race}"
        advice = Step("Look at the edit to run=: has it lost a cache or a batch?")
        yield _raced(timer, race, message, Figures(races={"the edited run": race}), advice)


def _raced(timer: PairedTimer, race: Race, message: str, figures: Figures, if_slower: Step) -> GateResult:
    details = (
        ("race", f"{race.pairs} pairs in {race.loads} loads at shape {race.shape}, by {race.clock} time"),
        ("latency", f"{timer.latency_ms(0):.3g} ms, the pinned engine {timer.latency_ms(1):.3g} ms, unpaired"),
    )
    if race.verdict is Timing.PASS:
        return _result(Status.PASSED, message, figures)
    if race.verdict is Timing.REGRESSION:
        message += f", in {race.pairs} pairs"
        return _result(Status.FAILED, message, figures, Verdict.SLOWER, details, (if_slower,))
    message = f"the race is undecided after {race.pairs} pairs by {race.clock} time: the ratio is {race}"
    return _result(Status.UNDECIDED, message, figures, Verdict.INCONCLUSIVE, details, (QUIETER,))


def _no_race(why: str) -> GateResult:
    return _result(Status.NOT_CHECKED, f"no race: {why}", notes=(f"no race: {why}",))


def _cannot_run(timing: TimedCalls, incumbent: Incumbent, timed: dict[str, Replay]) -> WorkerError | None:
    try:
        budget.time_alone(timing.alone(incumbent.engine, timed, incumbent.old_runtime), len(timed), 1)
    except WorkerError as fault:
        return fault
    return None
