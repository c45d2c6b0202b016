"""The one path of pytest, the library and the command: declaration, case, candidate, gates, result."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import cast

from pytest_gpt.backends import registry
from pytest_gpt.backends.machine import has_device_of
from pytest_gpt.core.advice import Term
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem, counted, disk_problem
from pytest_gpt.core.routes import SUPPLIED_ROUTE, text_of
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import NOTHING_CHECKED, Origin, Verdict
from pytest_gpt.data.paths import Paths
from pytest_gpt.gates.accuracy import AccuracyGate
from pytest_gpt.gates.budget import BudgetGate
from pytest_gpt.gates.determinism import DeterminismGate, SteadinessGate
from pytest_gpt.gates.gate import Candidate, Gate, Incumbent
from pytest_gpt.gates.resources import ResourceGate
from pytest_gpt.gates.speed import EditedRunGate, SpeedGate
from pytest_gpt.gates.throughput import ThroughputGate
from pytest_gpt.guard import case as cases
from pytest_gpt.guard import modes, modules, references, remedies, supplied, trtexec_cache
from pytest_gpt.guard.candidates import SEARCH_AGAIN, Candidates
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.declaration import Declaration
from pytest_gpt.guard.evidence import Evidence
from pytest_gpt.guard.explaining import Explainer
from pytest_gpt.guard.pin_status import PinStatus, pin_of_renamed
from pytest_gpt.guard.pinning import make_pin
from pytest_gpt.guard.policy import Policy
from pytest_gpt.guard.result import GuardResult, Passed, PendingPin
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.guard.settings import Settings
from pytest_gpt.guard.supplied import SuppliedEngine
from pytest_gpt.measure.bench import Bench
from pytest_gpt.search.finals import MORE_TIME
from pytest_gpt.search.progress import Progress
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.names import stem
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import PinStore, same_subject
from pytest_gpt.store.scratch import Scratch
from pytest_gpt.worker.client import Worker, WorkerError
from pytest_gpt.workloads.loop.loop import Loop
from pytest_gpt.workloads.references import References


class Guard:
    def __init__(self, test: str, settings: Settings, runtimes: Runtimes, progress: Progress, stack: ExitStack) -> None:
        """The files of its result last until `stack` closes."""
        self._test = test
        self._settings = settings
        self._runtimes = runtimes
        self._progress = progress
        self._stack = stack
        self._store = PinStore(settings.pins, settings.root, settings.store) if settings.pins else None
        self._evidence = Evidence()
        self._policy = Policy(settings, self._evidence)
        self._ending = ExitStack()
        self._explainer: Explainer | None = None

    def run(self, keywords: Mapping[str, object], base: Path) -> GuardResult:
        """Whatever goes wrong is in the result. It writes no pin. Relative paths start at `base`."""
        evidence, passed = self._evidence, None
        try:
            with _without_warnings():
                passed = self._run(Declaration.of(keywords), base)
            problem = evidence.undecided.problem() if evidence.undecided else None
        except (Problem, WorkerError, OSError) as error:
            problem = _as_problem(error)
        if problem and not self._settings.skip_undecided:
            passed = None
        if problem and not passed:
            remedies.fit_to_run(problem, evidence, keywords.get("engine") is not None)
        record = evidence.record(self._test, self._settings.mode.name, problem, not passed)
        return self._explained(GuardResult(record, problem, passed))

    def _explained(self, result: GuardResult) -> GuardResult:
        """With its explanation if that was asked for, or else with the offer of one."""
        record, wanted = result.record, result.record.outcome in self._settings.explain
        if self._explainer:
            explain = _without_warnings()(partial(self._explainer.explain, record.verdict))
            result = replace(result, explain=cache(explain))
            if result.problem and not (result.passed or wanted):
                result.problem.steps[:0] = filter(None, [self._explainer.offer(record.verdict, self._settings.mode)])
        if not wanted or record.verdict in NOTHING_CHECKED:
            return result
        return replace(result, record=replace(record, explanation=result.explain()))

    def _run(self, declared: Declaration, base: Path) -> Passed:
        settings, evidence = self._settings, self._evidence
        paths = Paths(base, settings.root, self._stack.enter_context(closing(Scratch())).path)
        worker, own = self._start_backend(declared, paths)
        worker.say = self._progress.say
        evidence.platform = worker.describe().device.platform
        pin = self._read_pin(evidence.platform.target)
        passed = None
        try:
            case = cases.prepare(declared, paths, worker, own, pin, settings.max_routes, self._runtimes, self._stack)
            self._case = case
            pin = pin or self._former_pin()
            timed = {"": pin.latency_ms, **pin.named_ms} if pin else {}
            self._bench = Bench(case.workload, worker, timed, case.matched.throughput)
            self._explainer = Explainer(case, self._bench, evidence)
            if settings.mode is modes.DRY_RUN:
                raise self._plan(case)
            with self._ending, self._blaming_the_model():
                passed = self._check(self._origin(pin))
            return passed
        finally:
            if evidence.pin_status:
                evidence.note_creep(self._case.matched.latency.max_regression, bool(passed and passed.pending))
            worker.release()

    def _start_backend(self, declared: Declaration, paths: Paths) -> tuple[Worker, dict[str, SuppliedEngine]]:
        """A backend that cannot start skips the guard, unless that would leave a pin for this machine unchecked."""
        targets = self._store.targets(self._test) if self._store else []
        try:
            worker, own = supplied.resolve_parts(declared.by_part(), declared.backend, paths, self._runtimes)
            if self._runtimes.wanted(declared.backend) == "auto" and not own:
                # `auto` falls back to the CPU in silence, also where the GPU is there and its runtime is broken.
                preferred = registry.AUTO[0]
                if any(target.startswith(f"{preferred}-") and has_device_of(target) for target in targets):
                    self._runtimes.choose(preferred)
            return worker, own
        except Problem as problem:
            if problem.verdict is not Verdict.SKIPPED:
                raise
            if here := [target for target in targets if has_device_of(target)]:
                raise remedies.backend_is_missing(problem, here) from None
            raise

    def _read_pin(self, target: str) -> Pin | None:
        if self._store is None or self._settings.mode is modes.DRY_RUN:
            return None
        self._evidence.pin_name = self._store.name(self._store.path(self._test, target))
        return self._store.read(self._test, target)

    def _former_pin(self) -> Pin | None:
        """A plain check does not guess at a renamed test."""
        if self._store is None or self._settings.mode in (modes.CHECK, modes.DRY_RUN):
            return None
        pin = pin_of_renamed(self._test, self._case.matched, self._store, self._settings.is_uncollected)
        if pin:
            self._evidence.notes.append(f"held to the pin of {pin.test}, which is gone; an update moves that pin here")
        return pin

    @contextmanager
    def _blaming_the_model(self) -> Iterator[None]:
        try:
            yield
        except Problem as problem:
            remedies.blame_the_model(problem, self._evidence, self._case.workload)
            raise

    def _plan(self, case: Case) -> Problem:
        case.check_groups()
        routes, notes = (
            ([], ["engine= is given, so there is nothing to search"]) if case.supplied else case.strategy().plan()
        )
        self._evidence.planned, self._evidence.notes = list(map(text_of, routes)), notes
        return Problem(f"{counted(len(routes), 'route')} listed", verdict=Verdict.DRY_RUN)

    def _origin(self, pin: Pin | None) -> Origin:
        """Look the candidate's origin up in the mode's row, or fail for the state of the pin."""
        case, mode, evidence = self._case, self._settings.mode, self._evidence
        if pin is None:
            origin = mode.without_pin
            if origin is None:
                assert self._store is not None
                raise remedies.no_pin(self._test, case.matched, self._store)
        else:
            assert self._store is not None
            status = evidence.pin_status = PinStatus.of(pin, case, self._store, self._settings.stale_on, self._stack)
            evidence.warnings += status.warnings()
            if unwatched := [part for part in ("model", "data") if part not in self._settings.stale_on]:
                parts = " or the ".join(unwatched)
                evidence.warnings.append(f"trt_stale_on lets this pin pass whatever becomes of the {parts}")
            for damage in status.damage:
                self._policy.raise_unless_accepted(damage)
            if status.stale and mode.with_stale_pin is None:
                raise self._stale(status)
            if weaker := status.weaker():
                self._policy.raise_unless_accepted(weaker)
            origin = mode.with_stale_pin if status.stale or evidence.accepted else mode.with_fresh_pin
            assert origin is not None
            if status.stale and not mode.pins:
                evidence.warnings.append(
                    f"the pin is stale, and fails plain pytest until {Term.UPDATE}: {status.staleness}"
                )
            if origin is Origin.PINNED and status.engine and not self._settings.imported:
                return Origin.SUPPLIED if case.has_other_engines_than(status.engine) else origin
        return Origin.SUPPLIED if case.supplied or self._settings.imported else origin

    def _stale(self, status: PinStatus) -> Problem:
        own = self._case.supplied is not None
        try:
            self._build_and_check(Origin.SUPPLIED if own else Origin.REBUILT)
            found = self._evidence.undecided.problem() if self._evidence.undecided else None
        except (Problem, WorkerError) as error:
            found = _as_problem(error)
        return remedies.stale(status, self._evidence, found, own)

    def _check(self, origin: Origin) -> Passed:
        if origin is Origin.PINNED:
            try:
                passed = self._check_pinned()
            except Problem as problem:
                if not (problem.verdict is Verdict.INACCURATE and (stale := self._pin_if_the_loop_changed())):
                    raise
            else:
                same_calls = passed.pin.engine_calls in ("", self._evidence.engine_calls)
                if same_calls or not (stale := self._pin_if_the_loop_changed()):
                    return passed
            return self._check(self._origin(stale))
        if self._settings.mode is modes.CHECK and (stale := self._pin_if_the_loop_changed()):
            return self._check(self._origin(stale))
        evidence, case, status = self._evidence, self._case, self._evidence.pin_status
        candidate, candidates = self._build_and_check(origin)
        if origin is not Origin.SEARCHED:
            speedup, default = candidates.against_default(candidate.engine)
            candidate = evidence.candidate = replace(candidate, speedup=speedup)
            figures, notes = evidence.figures(), "; ".join(candidate.engine.notes)
            own = Trial(candidate.route, Verdict.OK, figures.loss, figures.latency_ms, speedup, notes)
            evidence.trials = list({trial.route: trial for trial in (*evidence.trials, default, own) if trial}.values())
        old, stored = status.pin if status else None, candidates.references.archives[-1]
        pin = replace(make_pin(self._test, case, candidate, evidence, stored), engine_calls=evidence.engine_calls)
        pending = PendingPin(self._store, stored.path, old) if self._store and self._settings.mode.pins else None
        return Passed(pin, candidate.engine, case.workload, self._bench.worker, pending, case.receipt(candidate.engine))

    def _check_pinned(self) -> Passed:
        evidence, status = self._evidence, self._evidence.pin_status
        assert status is not None
        assert status.engine is not None
        pin = status.pin
        evidence.trials = pin.trials
        if pin.cut:
            evidence.warnings.append(
                f"{Term.BUDGET} cut the search behind this pin; finish it with {Term.SEARCH} {Term.UPDATE}"
            )
        try:
            for timing in self._bench.timings.values():
                timing.only_pinned_shapes = True
            candidate = Candidate(pin.route, status.engine, Origin.PINNED, pin.speedup, layer_losses=pin.layer_losses)
            evidence.references = self._pinned_references()
            self._pass_gates(candidate, SteadinessGate(evidence.references))
        except WorkerError as fault:
            raise remedies.pinned_engine_fails(status, self._case.matched, fault) from None
        pending = None
        if self._store and status.references and self._settings.mode.pins and stem(pin.test) != stem(self._test):
            pending = PendingPin(self._store, status.references.path, pin)
        pin, receipt = pin.renamed(self._test), self._case.receipt(status.engine)
        return Passed(pin, status.engine, self._case.workload, self._bench.worker, pending, receipt)

    def _pin_if_the_loop_changed(self) -> Pin | None:
        """An edit to `run` that its witnesses did not show is no fault of the engine's. The check starts again."""
        evidence, loop, status = self._evidence, self._case.workload, self._evidence.pin_status
        if not (isinstance(loop, Loop) and status and status.references and "model" in self._settings.stale_on):
            return None
        if not (loop.source_pass and modules.moved(loop, status.pin, status.references, "tolerance" in status.changes)):
            return None
        evidence.results, evidence.warnings, evidence.trials, evidence.candidate = [], [], [], None
        return status.pin

    def _build_and_check(self, origin: Origin) -> tuple[Candidate, Candidates]:
        """A new engine, held to the pin if there is one."""
        case, settings, evidence, status = self._case, self._settings, self._evidence, self._evidence.pin_status
        case.check_groups()
        if self._store and settings.mode.pins:
            self._store.require_writable()
        # A plain check runs no source model for a pin that is fresh.
        if (
            status
            and (settings.mode is not modes.CHECK or status.stale)
            and (drift := references.drift(case.workload, status, lambda: self._today))
        ):
            self._policy.apply_drift(drift, status.pin.drift)
        judge = self._pinned_references() if status and not settings.mode.pins else References([self._today])
        evidence.warnings += references.doubts(case, judge)
        evidence.references, steadiness = judge, SteadinessGate(judge)
        candidates = Candidates(
            self._test,
            case,
            self._bench,
            settings,
            self._progress,
            evidence,
            steadiness,
            self._determinism,
            self._ending,
        )
        if origin is Origin.SUPPLIED:
            candidate = self._supplied()
        elif origin is Origin.REBUILT:
            assert status is not None
            if status.engine:
                status.engine.share_caches(self._case.workload.paths.scratch)
            candidate = candidates.rebuilt(status.pin)
        else:
            candidate = candidates.searched(status)
        evidence.notes += filter(None, [candidate.note])
        evidence.warnings += candidate.engine.notes
        self._pass_gates(candidate, steadiness)
        return candidate, candidates

    def _supplied(self) -> Candidate:
        case, status, route, note = self._case, self._evidence.pin_status, SUPPLIED_ROUTE, ""
        parts = case.own_engines
        if source := self._settings.imported:
            if case.matched.parts:
                raise Problem("a tuning cache has one engine, and this guard has parts", "Give it as Part(engine=).")
            own, route, self._evidence.trials = trtexec_cache.imported(case, self._bench.worker, source)
            parts, note = {"": own}, f"imported from {source.cache.name} and {own.name}"
        for part, own in parts.items():
            own.check_fit(self._bench, part)
        own = SuppliedEngine.joined(parts)
        if parts.keys() == case.workload.parts.keys():
            return Candidate(route, own.engine, Origin.SUPPLIED, note=note, label=own.name)
        # The other parts stay as they were pinned.
        assert status is not None
        assert status.engine is not None
        engine = Engine.joined({**status.engine.split(), **own.engine.split()})
        return Candidate(status.pin.route, engine, Origin.SUPPLIED, reasons=status.pin.reasons, label=own.name)

    def _pass_gates(self, candidate: Candidate, steadiness: SteadinessGate) -> None:
        matched, self._evidence.candidate = self._case.matched, candidate
        pinning = self._settings.mode.pins and candidate.origin is not Origin.PINNED
        gates: list[Gate] = [
            AccuracyGate(steadiness.references, self._case.workload.sets),
            self._determinism or steadiness,
        ]
        for_a_pin = pinning or self._store is None
        latencies = [*matched.latencies, matched.latency]  # The more specific failure is the more telling.
        gates += [ResourceGate(matched.footprint), *(BudgetGate(one, for_a_pin) for one in latencies)]
        gates += map(SpeedGate, latencies)
        if candidate.origin is not Origin.PINNED:
            gates += self._edited_run()
        gates += [ThroughputGate(matched.throughput, for_a_pin)] if matched.throughput else []
        incumbent = self._incumbent(candidate)
        try:
            for gate in gates:
                for result in gate.check(self._bench, candidate, incumbent):
                    self._policy.apply(result, pinning)
        except Problem as problem:
            remedies.name_the_engine(problem, self._evidence)
            raise
        self._evidence.engine_calls = self._case.workload.confirm_calls()

    def _edited_run(self) -> list[Gate]:
        """A race of the same calls cannot see a `run` that makes dearer ones, so today's race the pinned ones."""
        loop, status = self._case.workload, self._evidence.pin_status
        if not (isinstance(loop, Loop) and status and status.references):
            return []
        if not modules.other_calls(loop, status.pin, status.references):
            return []
        margin = 1 + self._case.matched.latency.max_regression
        if not same_subject(status.pin.matched, self._case.matched):
            margin *= 2  # A retrained model or new samples lead to other calls by themselves.
        return [EditedRunGate(status.references, margin)]

    def _incumbent(self, candidate: Candidate) -> Incumbent | None:
        status = self._evidence.pin_status
        if status is None or status.engine is None:
            return None
        self._evidence.old_runtime = None if candidate.origin is Origin.PINNED else self._old_runtime(status.pin)
        return Incumbent(status.pin, status.engine, self._evidence.old_runtime)

    def _pinned_references(self) -> References:
        status = self._evidence.pin_status
        assert status is not None
        assert status.references is not None
        lacks_some = references.missing_from(status.references, self._case.workload)
        return References([status.references, *([self._today] if lacks_some else [])])

    @cached_property
    def _determinism(self) -> DeterminismGate | None:
        level = self._case.matched.determinism
        return DeterminismGate(level) if level else None

    @cached_property
    def _today(self) -> Archive:
        return self._stack.enter_context(Archive(references.take(self._case)))

    def _old_runtime(self, pin: Pin) -> Worker | None:
        python, platform = self._settings.pinned_python, pin.matched.platform
        if python is None or platform.runtime == self._bench.platform.runtime:
            return None
        return self._runtimes.as_pinned(platform, python)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Exporters warn freely, and a filter that makes errors of that must not change a verdict.

    `catch_warnings` would leave the wrong filters behind where two threads overlap.
    """
    warnings.filterwarnings("ignore", f"(?#{uuid.uuid4()})")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        with suppress(ValueError):
            cast(list[object], warnings.filters).remove(ours)


def _as_problem(error: Problem | WorkerError | OSError) -> Problem:
    if isinstance(error, WorkerError):
        more = [MORE_TIME] if error.status is Verdict.TIMEOUT else []
        return Problem(str(error), SEARCH_AGAIN, *more, verdict=error.status)
    return disk_problem(error) if isinstance(error, OSError) else error
