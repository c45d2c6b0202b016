"""What a guard has found. Each phase returns its own, the guard adds them up, and the record comes from the sum."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, fields, replace

from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.creep import Drift
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import NOTHING_CHECKED, Origin, Outcome, Status, Verdict
from pytest_gpt.guard.pin_status import PinStatus
from pytest_gpt.guard.record import PIN, GateSummary, Record
from pytest_gpt.limits import kinds
from pytest_gpt.limits.accuracy.limit import ACCURACY
from pytest_gpt.limits.bench import Candidate
from pytest_gpt.limits.determinism import DETERMINISM
from pytest_gpt.limits.figures import Figures, GateResult
from pytest_gpt.limits.latency import SPEED
from pytest_gpt.limits.resources import SIZE
from pytest_gpt.measure.bench import Bench
from pytest_gpt.measure.pinned_engine import PinnedEngine
from pytest_gpt.store.pin import Pin

_GATE_OF = {
    **dict.fromkeys((Verdict.NO_PIN, Verdict.STALE, Verdict.WEAKER, Verdict.BROKEN_PIN), PIN),
    Verdict.INACCURATE: ACCURACY,
    Verdict.MOVED: ACCURACY,
    Verdict.NONDETERMINISTIC: DETERMINISM,
    Verdict.OVER_BUDGET: SIZE,
}
"""For a failure that came before any engine reached its gates."""
_UNREACHED = {PIN: "no pin was read", ACCURACY: "no engine was judged", SPEED: "no race was run"}


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """In `earlier + later`, the tuples are joined. Of any other field, the later value counts if it is set."""

    problem: Problem | None = None
    """Set if the guard ends here."""
    results: tuple[GateResult, ...] = ()
    accepted: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    trials: tuple[Trial, ...] = ()
    planned: tuple[str, ...] = ()
    """The routes of a dry run."""
    platform: Platform | None = None
    pin_name: str | None = None
    pin_status: PinStatus | None = None
    drift: Drift | None = None
    """Set if this run adds to the pin's, or ends it."""
    bench: Bench | None = None
    candidate: Candidate | None = None
    incumbent: PinnedEngine | None = None
    engine_calls: str | None = None
    """A digest of the calls that the user's loop made of the candidate."""

    @classmethod
    def of(cls, result: GateResult) -> Evidence:
        return cls(results=(result,), notes=result.notes, warnings=result.warnings)

    def __add__(self, later: Evidence) -> Evidence:
        joined = {}
        for field in fields(self):
            value = getattr(later, field.name)
            if isinstance(value, tuple):
                joined[field.name] = getattr(self, field.name) + value
            elif value is not None:
                joined[field.name] = value
        return replace(self, **joined)

    @property
    def objection(self) -> Problem | None:
        """Why the verdict is not `OK`: the failure, or else a gate that could not decide."""
        if self.problem:
            return self.problem
        undecided = [result for result in self.results if result.status is Status.UNDECIDED]
        return undecided[0].problem() if undecided else None

    def figures(self) -> Figures:
        figures = Figures()
        if self.pin_status:
            pin = self.pin_status.pin
            figures = Figures(creep=pin.creep.after({}, pin.speedup), drift=self.drift or pin.drift)
        for result in self.results:
            figures = figures.updated_by(result.figures)
        return figures

    def on_creep(self, max_regression: float, pinning: bool) -> Evidence:
        """A note if small slowdowns have added up over the pin's updates, or a warning past `max_regression`."""
        figures = self.figures()
        creep = figures.creep
        if creep is None or creep.worst <= GAIN:
            return Evidence()
        if creep.updates <= 1 and figures.race and not pinning:  # That one step is the race's own figure.
            return Evidence()
        text = f"creep: this engine is {creep}"
        if creep.best_speedup and creep.best_speedup > GAIN:
            text += f"; the speed-up over the default route was {creep.best_speedup:.2f}x at best"
        if creep.worst > 1 + max_regression:
            return Evidence(warnings=(text,))
        return Evidence(notes=(text,))

    def on_drift(self) -> Evidence:
        """The same for small moves of the references, with a warning past the tolerance."""
        drift = self.figures().drift
        if drift is None or drift.updates <= 1:
            return Evidence()
        if drift.share >= 1:
            advice = f"check the model at its task, then reset this with {Placeholder.RESET_DRIFT}"
            return Evidence(warnings=(f"drift: {drift}; {advice}",))
        return Evidence(notes=(f"drift: {drift}",))

    def record(self, test: str, mode: str, problem: Problem | None, stopped: bool) -> Record:
        """`problem` is why the verdict is not `OK`. Unless it `stopped` the guard, it is only a doubt."""
        verdict, outcome, failure = Verdict.OK, Outcome.PASSED, None
        if problem and stopped and problem.verdict not in NOTHING_CHECKED:
            verdict, outcome, failure = problem.verdict, Outcome.FAILED, problem
        elif problem:
            verdict, outcome = problem.verdict, Outcome.SKIPPED
        record = Record(
            test,
            mode,
            verdict,
            outcome,
            platform=self.platform,
            gates=self._gates(failure),
            trials=list(self.trials),
            planned=list(self.planned),
            accepted=list(self.accepted),
            notes=list(self.notes),
            warnings=list(self.warnings),
            pin=self.pin_name,
            **self.figures().measured(),
        )
        if self.candidate:
            from_pin = self.candidate.origin is Origin.PINNED
            record = replace(record, route=self.candidate.route, speedup=self.candidate.speedup, from_pin=from_pin)
        if self.pin_status:
            record = replace(record, pinned=_as_trial(self.pin_status.pin), changed=self.pin_status.change_texts)
        return record

    def _gates(self, failure: Problem | None) -> list[GateSummary]:
        """Each gate by its worst result. One that was not reached or could not decide never reads as passed."""
        results = [*self._results_with(failure), *self._pin_gate()]
        results += [GateResult(gate, Status.NOT_CHECKED, why) for gate, why in _UNREACHED.items()]
        worst: dict[str, GateResult] = {}
        for result in sorted(results, key=lambda result: list(Status).index(result.status)):
            if result.status is not Status.NO_LIMIT:
                worst.setdefault(result.gate, result)
        order = [PIN, *kinds.gates(timed=False), *kinds.gates(timed=True), *worst]
        return [
            GateSummary(gate, worst[gate].status, worst[gate].message) for gate in dict.fromkeys(order) if gate in worst
        ]

    def _results_with(self, failure: Problem | None) -> list[GateResult]:
        """The results, with one that has failed for the gate that the guard's failure belongs to."""
        if failure is None:
            return list(self.results)
        for result in self.results:
            if result.verdict is failure.verdict and result.is_open:
                return [*self.results, replace(result, status=Status.FAILED)]
        if failure.verdict in _GATE_OF:
            return [
                GateResult(_GATE_OF[failure.verdict], Status.FAILED, failure.headline, verdict=failure.verdict),
                *self.results,
            ]
        return list(self.results)

    def _pin_gate(self) -> list[GateResult]:
        if self.pin_status is None:
            return []
        if self.pin_status.changes:
            return [GateResult(PIN, Status.WAIVED, f"changed since the pin: {'; '.join(self.pin_status.change_texts)}")]
        return [GateResult(PIN, Status.PASSED, "the pin is fresh")]


def _as_trial(pin: Pin) -> Trial:
    return Trial(pin.route, Verdict.OK, pin.loss, statistics.fmean(pin.latency_ms.values() or [0]), pin.speedup)
