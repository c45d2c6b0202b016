"""A case against its pin, in phases: the pin, the references, the candidate, the limits.

Each phase returns the `Evidence` that it found, and none changes another's. The first with a `problem` ends the guard.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.progress import Progress
from pytest_gpt.core.verdicts import Origin, Verdict
from pytest_gpt.guard import advice, candidates, modes, pinning, references
from pytest_gpt.guard.advice import FAULTS
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.evidence import Evidence
from pytest_gpt.guard.pin_status import PinStatus
from pytest_gpt.guard.policy import Policy
from pytest_gpt.guard.result import PendingPin, Winner
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.guard.searching import Search
from pytest_gpt.guard.settings import Settings
from pytest_gpt.limits import kinds
from pytest_gpt.limits.bench import Candidate
from pytest_gpt.limits.versus import VersusLimit
from pytest_gpt.measure import versus
from pytest_gpt.measure.bench import Bench
from pytest_gpt.measure.pinned_engine import PinnedEngine
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.matched import same_subject
from pytest_gpt.store.names import stem
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import PinStore
from pytest_gpt.worker.client import WorkerError
from pytest_gpt.workloads.references import References, covers_every_sample


@dataclass(frozen=True)
class Ending:
    """How the phases ended. There is a winner unless the evidence has a problem, or is of an export."""

    evidence: Evidence
    winner: Winner | None = None

    def after(self, earlier: Evidence) -> Ending:
        return replace(self, evidence=earlier + self.evidence)


@dataclass(frozen=True)
class Phases:
    test: str
    case: Case
    settings: Settings
    store: PinStore | None
    """None for a run that knows no pins."""
    runtimes: Runtimes
    progress: Progress
    stack: ExitStack

    def against(self, pin: Pin | None) -> Ending:
        """Look the candidate's origin up in the mode's row, and take that way."""
        mode = self.settings.mode
        if self.store is None or pin is None:
            if mode.without_pin is None and self.store:
                return Ending(Evidence(problem=advice.no_pin(self.test, self.case.matched, self.store)))
            return self._with_a_new_engine(Origin.SEARCHED, Evidence())

        status = PinStatus.of(pin, self.case, self.store, self.settings.stale_on, self.stack)
        review = self._review(status)
        if review.problem:
            return Ending(review)
        origin = mode.with_stale_pin if status.stale or review.accepted else mode.with_fresh_pin
        if origin is None:
            return self._fail_as_stale(status, review)
        if origin is not Origin.PINNED or self.settings.imported or not (status.engine and status.references):
            return self._with_a_new_engine(origin, review)

        if self.case.has_other_engines_than(status.engine):
            restarted = None
            if mode is modes.CHECK:
                restarted = self._again_if_changed_unseen(status, status.references, review)
            return restarted or self._with_a_new_engine(Origin.SUPPLIED, review)
        ending = self._with_the_pinned_engine(status, status.engine, status.references).after(review)
        if _may_be_the_code(ending, pin):
            return self._again_if_changed_unseen(status, status.references, ending.evidence) or ending
        return ending

    def of_an_export(self) -> Ending:
        """Only the limits. There is no winner, since the export has its pin already."""
        found = self._choose_references(None)
        if found.bench:
            found += self._checked_without_search(Origin.SUPPLIED, found.bench, None)
        return Ending(found)

    # The pin

    def _review(self, status: PinStatus) -> Evidence:
        """What is wrong with the pin. Being stale is left to the mode."""
        mode, warnings = self.settings.mode, status.warnings()
        unwatched = [word for word in ("model", "data") if word not in self.settings.stale_on]
        if unwatched:
            warnings.append(f"trt_stale_on lets this pin pass whatever becomes of the {' or the '.join(unwatched)}")
        found = Evidence(pin_status=status, warnings=tuple(warnings))
        objections, weaker = list(status.damage), status.weaker()
        fails_as_stale = status.stale and mode.with_stale_pin is None  # That failure will say that it is weaker too.
        if weaker and not fails_as_stale:
            objections.append(weaker)
        for objection in objections:
            found += self._policy.on_objection(objection)
            if found.problem:
                return found
        if status.stale and not (mode.pins or fails_as_stale):
            warning = f"the pin is stale, and fails plain pytest until {Placeholder.UPDATE}: {status.staleness}"
            found += Evidence(warnings=(warning,))
        return found

    def _again_if_changed_unseen(self, status: PinStatus, pinned: Archive, so_far: Evidence) -> Ending | None:
        """Try the user's code on the samples that a plain check leaves out. If it has changed, the pin is stale."""
        workload = self.case.workload
        try:
            if "model" not in self.settings.stale_on or not workload.look_closer():
                return None
            if workload.changed_since(status.pin, pinned, rules_changed="tolerance" in status.changes) is None:
                return None
            return self.against(status.pin)
        except FAULTS as fault:
            return Ending(so_far + _stopped_by(fault))

    # The three ways

    def _fail_as_stale(self, status: PinStatus, review: Evidence) -> Ending:
        """The failure says whether a new engine would pass, so that the next command is known."""
        supplied = self.case.supplied is not None
        trial = self._choose_references(status)
        if trial.bench:
            trial += self._checked_without_search(Origin.SUPPLIED if supplied else Origin.REBUILT, trial.bench, status)
        return Ending(review + trial + Evidence(problem=advice.stale(status, trial, supplied)))

    def _with_the_pinned_engine(self, status: PinStatus, engine: Engine, pinned: Archive) -> Ending:
        pin, case = status.pin, self.case
        found = Evidence(trials=tuple(pin.trials))
        if pin.cut:
            flags = f"{Placeholder.SEARCH} {Placeholder.UPDATE}"
            warning = f"{Placeholder.BUDGET} cut the search behind this pin; finish it with {flags}"
            found += Evidence(warnings=(warning,))
        try:
            bench = self._bench(self._pinned_references(pinned), status, only_pinned_shapes=True)
        except FAULTS as fault:
            return Ending(found + _stopped_by(fault))
        candidate = Candidate(pin.route, engine, Origin.PINNED, pin.speedup, layer_losses=pin.layer_losses)
        found += Evidence(bench=bench) + self._check_limits(bench, candidate, status)
        if found.problem:
            return Ending(found)
        pending = None
        if self.store and self.settings.mode.pins and stem(pin.test) != stem(self.test):
            pending = PendingPin(self.store, pinned.path, pin)  # The pin of a renamed test moves to its new name.
        return Ending(found, Winner(pin.renamed(self.test), engine, status.assets, case, pending))

    def _with_a_new_engine(self, origin: Origin, review: Evidence) -> Ending:
        status = review.pin_status
        if self.case.supplied or self.settings.imported:
            origin = Origin.SUPPLIED
        found = review + self._choose_references(status)
        bench = found.bench
        if bench is None:
            return Ending(found)
        if origin is not Origin.SEARCHED:
            return self._with_a_pin(found + self._checked_without_search(origin, bench, status))
        with Search(self.test, self.case, bench, self.settings, self.progress) as search:
            ending = self._with_a_pin(found + self._checked(bench, search.run(status), status))
            search.forget_if_decided(ending.evidence.problem)
        return ending

    def _with_a_pin(self, found: Evidence) -> Ending:
        """If a new engine has passed, it is the winner, with a pin that describes it."""
        status = found.pin_status
        bench, candidate = found.bench, found.candidate
        if found.problem or bench is None or candidate is None:
            return Ending(found)
        try:
            if candidate.origin is not Origin.SEARCHED:  # A search has raced the default route itself.
                candidate, trials = candidates.against_default(self.case, bench, candidate, found)
                found = replace(found, candidate=candidate, trials=trials)
            stored = bench.references.archives[-1]
            pin, warnings = pinning.make_pin(self.test, self.case, candidate, found, stored)
        except FAULTS as fault:
            return Ending(found + _stopped_by(fault))
        pending = None
        if self.store and self.settings.mode.pins:
            pending = PendingPin(self.store, stored.path, status.pin if status else None)
        winner = Winner(pin, candidate.engine, self.case.assets, self.case, pending)
        return Ending(found + Evidence(warnings=warnings), winner)

    # The references

    def _choose_references(self, status: PinStatus | None) -> Evidence:
        """A problem, or a bench with the references for a new engine: the pin's, unless this run replaces the pin."""
        case, mode, found = self.case, self.settings.mode, Evidence()
        try:
            case.check_groups()
            self._try_versus()
            if self.store and mode.pins:
                self.store.require_writable()
            # A plain check runs no source model for a pin that is fresh.
            if status and (mode is not modes.CHECK or status.stale):
                moved = references.drift(case.workload, status, lambda: self._todays_references)
                if moved:
                    found += self._policy.on_drift(moved, status.pin.drift)
                if found.problem:
                    return found
            if status and status.references and not mode.pins:
                chosen = self._pinned_references(status.references)
            else:
                chosen = References([self._todays_references])
            bench = self._bench(chosen, status)
            return found + Evidence(warnings=tuple(references.doubts(case, chosen)), bench=bench)
        except FAULTS as fault:
            return found + _stopped_by(fault)

    def _try_versus(self) -> None:
        """A fault in `versus=` must not wait for the end of a search."""
        given = self.case.matched.limit(VersusLimit).function
        if given and self.settings.mode.races_versus:
            versus.try_once(self.case.workload, self.case.worker, given)

    def _pinned_references(self, pinned: Archive) -> References:
        if covers_every_sample(pinned, self.case.workload):
            return References([pinned])
        return References([pinned, self._todays_references])

    @cached_property
    def _todays_references(self) -> Archive:
        return self.stack.enter_context(Archive(references.take(self.case.workload)))

    def _bench(self, chosen: References, status: PinStatus | None, only_pinned_shapes: bool = False) -> Bench:
        case, pin = self.case, status.pin if status else None
        return Bench(case.workload, case.worker, chosen, kinds.ranked_by(case.matched.limits), pin, only_pinned_shapes)

    # The candidate

    def _checked_without_search(self, origin: Origin, bench: Bench, status: PinStatus | None) -> Evidence:
        try:
            if origin is Origin.REBUILT and status:
                found = candidates.rebuilt(self.case, bench, status, will_be_pinned=self.settings.mode.pins)
            else:
                found = candidates.supplied(self.case, status, self.settings.imported)
        except FAULTS as fault:
            return _stopped_by(fault)
        return self._checked(bench, found, status)

    def _checked(self, bench: Bench, found: Evidence, status: PinStatus | None) -> Evidence:
        """The evidence of a candidate, with that of its limits."""
        candidate = found.candidate
        if found.problem or candidate is None:
            return found
        notes = (candidate.note,) if candidate.note else ()
        found += Evidence(notes=notes, warnings=tuple(candidate.engine.notes))
        return found + self._check_limits(bench, candidate, status)

    # The limits

    def _check_limits(self, bench: Bench, candidate: Candidate, status: PinStatus | None) -> Evidence:
        pinning = self.settings.mode.pins and candidate.origin is not Origin.PINNED
        races_versus = self.settings.mode.races_versus and candidate.origin is not Origin.PINNED
        candidate = replace(candidate, is_recorded=pinning or self.store is None, races_versus=races_versus)
        found = Evidence(candidate=candidate)
        try:
            incumbent = self._incumbent(bench, candidate, status)
            found += Evidence(incumbent=incumbent)
            for limit in kinds.for_a_guard(self.case.matched.limits):
                for result in limit.check(bench, candidate, incumbent):
                    found += self._policy.on_result(result, pinning)
                    if found.problem:
                        named = advice.with_the_engine(found.problem, candidate, status, self._pin_name)
                        return found + Evidence(problem=named)
            return found + Evidence(engine_calls=self.case.workload.confirm_calls())
        except FAULTS as fault:
            if isinstance(fault, WorkerError) and status and candidate.origin is Origin.PINNED:
                return found + Evidence(problem=advice.pinned_engine_fails(status, self.case.matched, fault))
            return found + _stopped_by(fault)

    def _incumbent(self, bench: Bench, candidate: Candidate, status: PinStatus | None) -> PinnedEngine | None:
        if status is None or status.engine is None:
            return None
        pin, python, old_runtime = status.pin, self.settings.pinned_python, None
        upgraded = pin.matched.platform.runtime != bench.platform.runtime
        if python and upgraded and candidate.origin is not Origin.PINNED:
            old_runtime = self.runtimes.as_pinned(pin.matched.platform, python)
        is_same_subject = same_subject(pin.matched, self.case.matched)
        return PinnedEngine(bench, pin, status.engine, status.references, old_runtime, is_same_subject)

    @property
    def _pin_name(self) -> str | None:
        return self.store.name_of(self.test, self.case.matched.platform.target) if self.store else None

    @property
    def _policy(self) -> Policy:
        return Policy(self.settings)


def _stopped_by(fault: Problem | WorkerError | OSError) -> Evidence:
    return Evidence(problem=advice.as_problem(fault))


def _may_be_the_code(ending: Ending, pin: Pin) -> bool:
    """Whether the pinned engine missed its references or got other calls, as it would after an edit to a loop."""
    problem = ending.evidence.problem
    if problem:
        return problem.verdict is Verdict.INACCURATE
    return pin.engine_calls not in ("", ending.evidence.engine_calls)
