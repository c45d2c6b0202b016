"""What a run has found so far. Its record is derived from this, once, at the end."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_gpt.core.advice import Term
from pytest_gpt.core.creep import Drift
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import NOTHING_CHECKED, GateName, Origin, Outcome, Status, Verdict
from pytest_gpt.gates.gate import Candidate
from pytest_gpt.guard.pin_status import PinStatus
from pytest_gpt.guard.record import GateSummary, Record, Remarks
from pytest_gpt.limits.figures import Figures, GateResult
from pytest_gpt.store.pin import Pin
from pytest_gpt.worker.client import Worker
from pytest_gpt.workloads.references import References

_GATE_OF = {
    **dict.fromkeys((Verdict.NO_PIN, Verdict.STALE, Verdict.WEAKER, Verdict.BROKEN_PIN), GateName.PIN),
    Verdict.INACCURATE: GateName.ACCURACY,
    Verdict.MOVED: GateName.ACCURACY,
    Verdict.NONDETERMINISTIC: GateName.DETERMINISM,
    Verdict.OVER_BUDGET: GateName.SIZE,
}
"""For a failure that came before any engine reached its gates."""
_BY_NAME = {"budgets", "races", "named_ms"}
_UNREACHED = {
    GateName.PIN: "no pin was read",
    GateName.ACCURACY: "no engine was judged",
    GateName.SPEED: "no race was run",
}


@dataclass
class Evidence(Remarks):
    platform: Platform | None = None
    pin_name: str | None = None
    pin_status: PinStatus | None = None
    candidate: Candidate | None = None
    references: References | None = None
    """Those that engines are held to."""
    old_runtime: Worker | None = None
    """Where the pinned engine runs, if not beside the candidate."""
    results: list[GateResult] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)
    drift: Drift | None = None
    """Set if this run adds to the pin's, or ends it."""
    engine_calls: str = ""
    """A digest of the calls that `run` made of the candidate."""
    planned: list[str] = field(default_factory=list)

    def add(self, result: GateResult) -> None:
        self.results.append(result)
        self.notes += result.notes
        self.warnings += result.warnings

    @property
    def undecided(self) -> GateResult | None:
        return next((result for result in self.results if result.status is Status.UNDECIDED), None)

    def figures(self) -> Figures:
        """Of two results with one figure, the later counts."""
        measured: dict[str, Any] = {}
        if self.pin_status:
            pin = self.pin_status.pin
            measured["creep"] = pin.creep.after({}, pin.speedup)
            measured["drift"] = self.drift or pin.drift
        for result in self.results:
            found = result.figures.measured()
            measured |= found | {name: {**measured.get(name, {}), **found[name]} for name in _BY_NAME & found.keys()}
        return Figures(**measured)

    def note_creep(self, max_regression: float, pinning: bool) -> None:
        figures = self.figures()
        creep = figures.creep
        # One step that is not pinned is the race's own figure.
        if creep and creep.worst > GAIN and (creep.updates > 1 or not figures.race or pinning):
            best = creep.best_speedup
            gain = f"; the speed-up over the default route was {best:.2f}x at best" if best and best > GAIN else ""
            lines = self.warnings if creep.worst > 1 + max_regression else self.notes
            lines.append(f"creep: this engine is {creep}{gain}")
        if figures.drift and figures.drift.updates > 1 and figures.drift.share >= 1:
            self.warnings.append(
                f"drift: {figures.drift}; check the model at its task, then reset this with {Term.RESET_DRIFT}"
            )
        elif figures.drift and figures.drift.updates > 1:
            self.notes.append(f"drift: {figures.drift}")

    def record(self, test: str, mode: str, problem: Problem | None, stopped: bool) -> Record:
        """`problem` is why the verdict is not `OK`. Unless it `stopped` the guard, it is only a doubt."""
        status, candidate = self.pin_status, self.candidate
        verdict = problem.verdict if problem else Verdict.OK
        failed = stopped and verdict not in NOTHING_CHECKED
        return Record(
            test,
            mode,
            verdict,
            Outcome.FAILED if failed else Outcome.SKIPPED if problem else Outcome.PASSED,
            platform=self.platform,
            route=candidate.route if candidate else None,
            speedup=candidate.speedup if candidate else None,
            gates=self._gates(problem if failed else None),
            pinned=_as_trial(status.pin) if status else None,
            trials=list(self.trials),
            from_pin=candidate is not None and candidate.origin is Origin.PINNED,
            planned=list(self.planned),
            changed=list(status.changes.values()) if status else [],
            accepted=list(self.accepted),
            notes=list(self.notes),
            warnings=list(self.warnings),
            pin=self.pin_name,
            **self.figures().measured(),
        )

    def _gates(self, failure: Problem | None) -> list[GateSummary]:
        """Each gate by its worst result. One that was not reached or could not decide never reads as passed."""
        results = list(self.results)
        if failure and (own := next((r for r in results if r.verdict is failure.verdict and r.is_open), None)):
            results.append(replace(own, status=Status.FAILED))
        elif failure and failure.verdict in _GATE_OF:
            results.insert(0, GateResult(_GATE_OF[failure.verdict], Status.FAILED, failure.headline))
        if status := self.pin_status:
            changed = f"changed since the pin: {'; '.join(status.changes.values())}"
            fresh = (Status.WAIVED, changed) if status.changes else (Status.PASSED, "the pin is fresh")
            results.append(GateResult(GateName.PIN, *fresh))
        results += [GateResult(gate, Status.NOT_CHECKED, why) for gate, why in _UNREACHED.items()]
        worst: dict[GateName, GateResult] = {}
        for result in sorted(results, key=lambda result: list(Status).index(result.status)):
            if result.status is not Status.NO_LIMIT:
                worst.setdefault(result.gate, result)
        return [GateSummary(gate, worst[gate].status, worst[gate].message) for gate in GateName if gate in worst]


def _as_trial(pin: Pin) -> Trial:
    return Trial(pin.route, Verdict.OK, pin.loss, statistics.fmean(pin.latency_ms.values() or [0]), pin.speedup)
