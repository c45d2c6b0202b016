"""The checks that limits on time share: against a budget, by a race with the pin, and against the pin's record."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_gpt.core import budget
from pytest_gpt.core.advice import Action, Placeholder, Step
from pytest_gpt.core.budget import Budget
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import counted, listing
from pytest_gpt.core.race import PairedTimer, Race
from pytest_gpt.core.verdicts import Origin, Status, Timing, Verdict
from pytest_gpt.limits.bench import CallsByShape, Candidate, Incumbent, Instruments, Timed, Timer
from pytest_gpt.limits.figures import Figures, GateResult, Reading

FIND_FASTER = Step("Look for a faster route:", Action.SEARCH)
_QUIETER = Step("Run it again on a quieter machine.")


def calls_without_a_budget(timer: Timer, candidate: Candidate) -> CallsByShape:
    """They decide nothing, so they are few, unless their time will be recorded."""
    if candidate.is_recorded:
        return timer.calls(candidate.engine, loads=3, count=16)
    return timer.calls(candidate.engine, loads=1, count=5)


def medians(calls: CallsByShape) -> dict[str, float]:
    return {shape: budget.median_ms(some) for shape, some in calls.items()}


def budget_result(gate: str, found: Budget, text: str, figures: Figures, way_out: str) -> GateResult:
    """`way_out` is the advice for a miss, beside that to search."""
    if found.verdict is Timing.PASS:
        return GateResult(gate, Status.PASSED, text, figures)
    details = (("timed", f"{found.calls} times, at {found.shape}"),)
    if found.verdict is Timing.OVER:
        advice = FIND_FASTER, Step(way_out, otherwise=True)
        return GateResult(gate, Status.FAILED, text, figures, Verdict.OVER_BUDGET, details, advice)
    why = "the machine is busy" if found.contended else "it is too close to call"
    message = f"the budget is undecided, since {why}: {text}"
    return GateResult(gate, Status.UNDECIDED, message, figures, Verdict.INCONCLUSIVE, details, (_QUIETER,))


def race_result(
    gate: str, timer: PairedTimer, race: Race, text: str, figures: Figures, if_slower: Step = FIND_FASTER
) -> GateResult:
    if race.verdict is Timing.PASS:
        return GateResult(gate, Status.PASSED, text, figures)
    details = (
        ("race", f"{race.pairs} pairs in {race.loads} loads at shape {race.shape}, by {race.clock} time"),
        ("latency", f"{timer.latency_ms(0):.3g} ms, the pinned engine {timer.latency_ms(1):.3g} ms, unpaired"),
    )
    if race.verdict is Timing.REGRESSION:
        message = f"{text}, in {race.pairs} pairs"
        return GateResult(gate, Status.FAILED, message, figures, Verdict.SLOWER, details, (if_slower,))
    message = f"the race is undecided after {race.pairs} pairs by {race.clock} time: the ratio is {race}"
    return GateResult(gate, Status.UNDECIDED, message, figures, Verdict.INCONCLUSIVE, details, (_QUIETER,))


def race_reading(name: str, race: Race) -> Reading:
    text = f"{name}: the time over the pin's is {race}"
    return Reading("race", text, {f"ratio[{name}]": race.ratio.value}, place=4, is_drawn=True)


@dataclass(frozen=True)
class AgainstPin:
    """Holds a candidate's time to the pinned engine's: by a race, and by the recorded time where no race can tell."""

    gate: str
    bench: Instruments
    incumbent: Incumbent
    timed: Timed
    max_regression: float
    percentile: float = 50

    def check(self, candidate: Candidate, also: Timed | None = None) -> Iterator[GateResult]:
        """Where there is a race, a second one times `also`, by the served clock."""
        name = self.timed.name
        for result in self._results(candidate):
            if not name:
                yield result
            elif result.status is not Status.NOT_CHECKED:  # The race of all calls has said why.
                yield _under_name(name, result)
            if also and result.figures.race:
                served = replace(self, timed=also)._race(candidate.engine)
                yield replace(_under_name(f"{name} as served".strip(), served), notes=())

    def _results(self, candidate: Candidate) -> Iterator[GateResult]:
        engine, incumbent = candidate.engine, self.incumbent
        before, today = incumbent.platform, self.bench.platform
        new_driver = before.driver != today.driver
        upgraded = new_driver or before.runtime != today.runtime
        if candidate.origin is Origin.PINNED:
            if new_driver and before.device == today.device:
                yield self._against_record(engine)
            else:
                yield GateResult(self.gate, Status.NOT_CHECKED, "the engine is the pinned one, so there is no race")
            return
        if engine.identity == incumbent.engine.identity and not incumbent.has_old_runtime:
            if upgraded:
                yield self._against_record(engine)
            else:
                message = "no race: the engine is byte for byte the pinned one"
                yield GateResult(self.gate, Status.NOT_CHECKED, message, notes=(message,))
            return
        fault = incumbent.why_it_cannot_run(self.timed, engine)
        if fault:
            message = f"the pinned engine cannot be raced: {fault}"
            yield GateResult(self.gate, Status.NOT_CHECKED, message, verdict=Verdict.INCONCLUSIVE)
            yield self._against_record(engine)
            return
        yield self._race(engine)
        # What slows both sides alike does not show in a race.
        if new_driver or (upgraded and not incumbent.has_old_runtime):
            yield self._against_record(engine, raced=True)

    def _race(self, engine: Engine) -> GateResult:
        incumbent, timing = self.incumbent, self.bench.timing(self.timed)
        notes = []
        if incumbent.has_old_runtime:
            notes.append(f"the pinned engine raced under {incumbent.platform.runtime}")
        raced = timing.timed(engine)
        others = [shape for shape in timing.shapes if shape not in raced]
        if others:
            notes.append(f"raced at {', '.join(raced)}; {counted(len(others), 'shape')} not raced: {listing(others)}")
        timer = incumbent.race(self.timed, engine)
        race = timer.gate(1 + self.max_regression, self.percentile)
        figures = Figures(race=race, creep=incumbent.creep_after(timer.by_shape()))
        result = race_result(self.gate, timer, race, f"the time over the pinned engine's is {race}", figures)
        return replace(result, notes=tuple(notes))

    def _against_record(self, engine: Engine, raced: bool = False) -> GateResult:
        before, today = self.incumbent.platform, self.bench.platform
        timing = self.bench.timing(self.incumbent.as_recorded(self.timed))
        advice: tuple[Step, ...] = ()
        if before.runtime != today.runtime:
            advice = (Step(f"For a true race against {before.runtime}, add {Placeholder.PINNED_PYTHON}=auto."),)
        margin, record = 1 + self.max_regression, self.incumbent.recorded_ms(self.timed)
        limits = {shape: ms * margin for shape, ms in record.items() if shape in timing.timed(engine)}
        if before.device != today.device or not limits:
            why = f"it was recorded on {before.device}" if limits else "it was recorded at other shapes"
            message = f"speed was not compared with the pin's time: {why}"
            return GateResult(self.gate, Status.UNDECIDED, message, verdict=Verdict.INCONCLUSIVE, advice=advice)
        found = timing.against_record(engine, limits, self.bench.recorded_time_slack)
        recorded = record[found.shape]
        message = (
            f"{found.ms:.3g} ms is {found.ms / recorded:.2f} times the {recorded:.3g} ms recorded with "
            f"{before.runtime}, limit {margin:.2f}; a recorded time is weaker evidence than a race"
        )
        if found.verdict is Timing.PASS:
            return GateResult(self.gate, Status.PASSED, message, notes=(message,))
        if found.verdict is Timing.INCONCLUSIVE:
            return GateResult(self.gate, Status.UNDECIDED, message, verdict=Verdict.INCONCLUSIVE, advice=advice)
        figures = Figures()
        if not raced:  # A race's ratio is the better figure for the creep.
            figures = Figures(creep=self.incumbent.creep_after({found.shape: found.ms / recorded}))
        return GateResult(self.gate, Status.FAILED, message, figures, Verdict.SLOWER, advice=advice)


def _under_name(name: str, result: GateResult) -> GateResult:
    """The result of a race of some calls only, which must not be taken for that of all."""
    figures = Figures()
    if result.figures.race:
        figures = Figures(races={name: result.figures.race})
    notes = tuple(f"{name}: {note}" for note in result.notes)
    return replace(result, message=f"{name}: {result.message}", figures=figures, notes=notes)
