"""The pinned engine on a bench, ready to be raced."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_gpt.core import budget
from pytest_gpt.core.creep import Creep
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.race import PairedTimer
from pytest_gpt.limits.accuracy.findings import ScoreResult
from pytest_gpt.limits.bench import DEVICE, SERVED, EditedRun, Timed
from pytest_gpt.limits.figures import Versus
from pytest_gpt.measure.bench import Bench
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.pin import Pin
from pytest_gpt.worker.client import Worker, WorkerError
from pytest_gpt.workloads.traffic import CallMix


@dataclass(frozen=True)
class PinnedEngine:
    """The `Incumbent` of limits."""

    bench: Bench
    pin: Pin
    engine: Engine
    references: Archive | None
    old_runtime: Worker | None
    """Where it runs, if not beside the candidate."""
    is_same_subject: bool
    """Whether the models and the samples are still those of its pin."""

    @property
    def platform(self) -> Platform:
        return self.pin.matched.platform

    @property
    def has_old_runtime(self) -> bool:
        return self.old_runtime is not None

    @property
    def scores(self) -> Sequence[ScoreResult]:
        return self.pin.scores

    @property
    def spread(self) -> float | None:
        return self.pin.spread

    @property
    def versus(self) -> Versus | None:
        return self.pin.versus if self.is_same_subject else None

    def as_recorded(self, timed: Timed) -> Timed:
        """A pin without a served time has the runtime's own times, on a CPU too."""
        if self.pin.served_ms is None and not timed.clients:
            return replace(timed, clock=DEVICE)
        return timed

    def recorded_ms(self, timed: Timed) -> Mapping[str, float]:
        """A name that is new since the pin gets the times of all calls."""
        return self.pin.times(timed.name) or self.pin.latency_ms

    def creep_after(self, ratios: Mapping[str, float]) -> Creep:
        return self.pin.creep.after(ratios, self.pin.speedup)

    def why_it_cannot_run(self, timed: Timed, candidate: Engine) -> str | None:
        return self._fault_on(timed, self.bench.timing(timed).timed(candidate))

    def race(self, timed: Timed, candidate: Engine) -> PairedTimer:
        return self.bench.timing(timed).paired_timer(candidate, self.engine, self.old_runtime)

    def edited_run(self, candidate: Engine) -> EditedRun | None:
        if self.references is None:
            return None
        run = self.bench.workload.pinned_run(self.pin, self.references)
        if run is None:
            return None
        calls = {run.label: run.calls}
        timed = Timed(clock=DEVICE if self.bench.has_own_clock else SERVED)  # As the pin's time is.
        timer = self.bench.timing(timed).paired_timer(candidate, self.engine, self.old_runtime, its_calls=calls)
        allowance = run.allowance_ms / self.pin.latency_ms[run.label]
        return EditedRun(timer, self._fault_on(timed, calls), allowance, self.is_same_subject)

    def _fault_on(self, timed: Timed, calls: Mapping[str, CallMix]) -> str | None:
        loader = self.bench.timing(timed).alone(self.engine, calls, self.old_runtime)
        try:
            budget.time_alone(loader, len(calls), 1)
        except WorkerError as fault:
            return str(fault)
        return None
