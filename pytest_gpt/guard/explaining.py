"""From the evidence of a guard that has ended, to its explanation or to the offer of one."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from pytest_gpt.core.advice import Action, Step
from pytest_gpt.core.explanation import Explanation
from pytest_gpt.core.routes import SUPPLIED_ROUTE, KnobValues, Route, split
from pytest_gpt.core.verdicts import Origin, Status, Verdict
from pytest_gpt.explain.subject import Subject
from pytest_gpt.guard import modes
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.evidence import Evidence
from pytest_gpt.limits import kinds
from pytest_gpt.limits.bench import Candidate, Timed
from pytest_gpt.measure.bench import Bench
from pytest_gpt.workloads.references import References

NO_ENGINE = Explanation(gaps=["there is nothing to explain: the guard ended before it had an engine"])


@dataclass(frozen=True)
class Explainer:
    case: Case
    evidence: Evidence
    verdict: Verdict

    def explain(self) -> Explanation:
        from pytest_gpt.explain.explain import explain  # It imports ONNX, which a plain check does without.

        subject = self._subject()
        return explain(subject) if subject else NO_ENGINE

    def offer(self, mode: modes.Mode) -> Step | None:
        """The step that asks for an explanation, for a failure that one can say more about."""
        subject, candidate = self._subject(), self.evidence.candidate
        if subject is None:
            return None
        action = Action.EXPLAIN
        is_pinned = candidate is not None and candidate.origin is Origin.PINNED
        if mode in (modes.UPDATE, modes.UPDATE_BY_SEARCH) and not is_pinned:
            action = Action.SEARCH_AND_EXPLAIN  # Without an update's flag, only a search comes to the same engine.
        if subject.moved or subject.is_inaccurate:
            if all(subject.why_no_layers(part) for part in self.case.workload.parts):
                return None
            return Step("See which layer:", action)
        failed = {result.gate for result in self.evidence.results if result.status is Status.FAILED}
        if failed.intersection(kinds.gates(timed=True)) and self.case.backend.profiles:
            return Step("See which operator:", action)
        return None

    def _subject(self) -> Subject | None:
        case, evidence, status = self.case, self.evidence, self.evidence.pin_status
        verdicts = {self.verdict, *(result.verdict for result in evidence.results if result.is_open)}
        subject = Subject(
            # A model that moved ends the guard before it has a bench. Its explanation needs no references.
            bench=evidence.bench or Bench(case.workload, case.worker, References([]), Timed()),
            figures=evidence.figures(),
            route={},
            engine=None,
            supplied=frozenset(case.own_engines),
            is_inaccurate=Verdict.INACCURATE in verdicts and evidence.bench is not None,
            pinned=status.engine if status else None,
            pinned_worker=evidence.incumbent.old_runtime if evidence.incumbent else None,
        )
        candidate = evidence.candidate
        if candidate:
            searched = candidate.layer_losses.dearest_first if candidate.layer_losses else []
            shares = {one.knob: one.share for one in searched}
            return replace(subject, route=self._full_route(candidate), engine=candidate.engine, searched_shares=shares)
        if Verdict.MOVED in verdicts:
            return replace(subject, moved=True)
        misses = [trial for trial in evidence.trials if trial.status is Verdict.INACCURATE]
        if subject.is_inaccurate and misses:
            nearest = min(misses, key=lambda trial: math.inf if trial.loss is None else trial.loss)
            return replace(subject, route=Route.parse(nearest.route))
        return None

    def _full_route(self, candidate: Candidate) -> KnobValues:
        """Its route, with those settings of its recipe that are no longer the defaults."""
        if candidate.route == SUPPLIED_ROUTE:
            return {}
        knobs, recipe = self.case.backend.knobs, {}
        for knob, value in candidate.engine.recipe.items():
            _, name = split(knob)
            if name in knobs and value != knobs[name].default:
                recipe[knob] = value
        return {**recipe, **Route.parse(candidate.route)}
