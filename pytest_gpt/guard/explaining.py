"""From the evidence of a guard that has ended, to its explanation or to the offer of one."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from pytest_gpt.core.advice import Action, Step
from pytest_gpt.core.explanation import Explanation
from pytest_gpt.core.routes import SUPPLIED_ROUTE, parse_route, split
from pytest_gpt.core.verdicts import GateName, Origin, Status, Verdict
from pytest_gpt.explain.subject import Subject
from pytest_gpt.guard import modes
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.evidence import Evidence
from pytest_gpt.measure.bench import Bench

NO_ENGINE = Explanation(gaps=["there is nothing to explain: the guard ended before it had an engine"])

_TIMED = (GateName.BUDGET, GateName.SPEED, GateName.THROUGHPUT)


@dataclass(frozen=True)
class Explainer:
    case: Case
    bench: Bench
    evidence: Evidence

    def explain(self, verdict: Verdict) -> Explanation:
        from pytest_gpt.explain.explain import explain  # It imports ONNX, which a plain check does without.

        subject = self._subject(verdict)
        return explain(subject) if subject else NO_ENGINE

    def offer(self, verdict: Verdict, mode: modes.Mode) -> Step | None:
        """For a failure that an explanation can say more about."""
        subject, candidate = self._subject(verdict), self.evidence.candidate
        if subject is None:
            return None
        # Without an update's flag, only a search comes to the same engine.
        searches = mode in (modes.UPDATE, modes.UPDATE_BY_SEARCH) and not (
            candidate and candidate.origin is Origin.PINNED
        )
        action = Action.SEARCH_AND_EXPLAIN if searches else Action.EXPLAIN
        if subject.moved or subject.failed_against:
            return (
                None if all(map(subject.why_no_layers, self.case.workload.parts)) else Step("See which layer:", action)
            )
        slow = any(one.gate in _TIMED and one.status is Status.FAILED for one in self.evidence.results)
        return Step("See which operator:", action) if slow and self.case.backend.profiles else None

    def _subject(self, verdict: Verdict) -> Subject | None:
        evidence, candidate, status = self.evidence, self.evidence.candidate, self.evidence.pin_status
        verdicts = {verdict, *(result.verdict for result in evidence.results if result.is_open)}
        subject = Subject(
            bench=self.bench,
            figures=evidence.figures(),
            route={},
            engine=None,
            supplied=frozenset(self.case.own_engines),
            failed_against=evidence.references if Verdict.INACCURATE in verdicts else None,
            pinned=status.engine if status else None,
            pinned_worker=evidence.old_runtime,
        )
        if candidate:
            knobs = self.case.backend.knobs
            recipe = {
                knob: value
                for knob, value in candidate.engine.recipe.items()
                if split(knob)[1] in knobs and value != knobs[split(knob)[1]].default
            }
            route = {} if candidate.route == SUPPLIED_ROUTE else {**recipe, **parse_route(candidate.route)}
            searched = candidate.layer_losses.dearest_first if candidate.layer_losses else []
            shares = {one.knob: one.share for one in searched}
            return replace(subject, route=route, engine=candidate.engine, searched_shares=shares)
        if Verdict.MOVED in verdicts:
            return replace(subject, moved=True)
        misses = [trial for trial in evidence.trials if trial.status is Verdict.INACCURATE]
        if subject.failed_against and misses:
            nearest = min(misses, key=lambda trial: math.inf if trial.loss is None else trial.loss)
            return replace(subject, route=parse_route(nearest.route))
        return None
