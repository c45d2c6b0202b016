"""What becomes of an objection: it fails the guard, is accepted, or leaves a doubt."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pytest_gpt.core.advice import ACCEPTING, Action, Step
from pytest_gpt.core.creep import Drift
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import ACCEPTABLE, Status, Verdict
from pytest_gpt.guard import modes
from pytest_gpt.guard.evidence import Evidence
from pytest_gpt.guard.settings import Settings
from pytest_gpt.limits.accuracy.findings import share_of
from pytest_gpt.limits.accuracy.tolerance import SQUARED_METRICS
from pytest_gpt.limits.figures import GateResult


@dataclass(frozen=True)
class Policy:
    settings: Settings

    def on_result(self, result: GateResult, pinning: bool) -> Evidence:
        """A gate's result, with its Problem if the guard ends there. A doubt ends only a run that is `pinning`."""
        if result.verdict is Verdict.OK:
            return Evidence.of(result)
        if not pinning and result.status is Status.NOT_CHECKED:  # A pinned engine that cannot be raced.
            return Evidence.of(replace(result, warnings=(result.message,)))
        if not pinning and result.status is not Status.FAILED:
            return Evidence.of(result)
        if result.verdict not in ACCEPTABLE:
            return Evidence.of(result) + Evidence(problem=result.problem())
        outcome = self.on_objection(result.problem(), can_accept=pinning)
        if outcome.accepted:
            result = replace(result, status=Status.WAIVED)
        return Evidence.of(result) + outcome

    def on_drift(self, result: GateResult, so_far: Drift) -> Evidence:
        """`result` is of today's references against the pin's. A move that is accepted ends the count."""
        if result.status is Status.FAILED:
            outcome = self.on_objection(result.problem())
            if outcome.problem:
                return Evidence.of(result) + outcome
            return outcome + Evidence(drift=Drift())
        if not self.settings.mode.pins:
            return Evidence()
        figures = result.figures
        step = share_of(figures.loss or 0, figures.threshold or 0)
        drift = so_far.after(step, squared=figures.metric in SQUARED_METRICS)
        found = Evidence(notes=(result.message,) if result.message else (), drift=drift)
        if drift.share >= 1 and self._accepts(Verdict.MOVED):
            found += self.on_objection(Problem(str(drift), verdict=Verdict.MOVED)) + Evidence(drift=Drift())
        return found

    def on_objection(self, problem: Problem, can_accept: bool = True) -> Evidence:
        """Either it is accepted, or it ends the guard with advice on how to accept it."""
        if can_accept and self._accepts(problem.verdict):
            return Evidence(accepted=(f"{problem.verdict}: {problem.headline}",))
        if any(step.action in ACCEPTING for step in problem.steps):
            return Evidence(problem=problem)
        action = Action.SEARCH_AND_ACCEPT  # An update leaves a fresh pin alone, unless it is told to search.
        if can_accept or self.settings.mode is modes.REPLAY:
            action = Action.ACCEPT
        accept = Step("If this is intended, accept it:", action, problem.verdict)
        return Evidence(problem=problem.but(steps=[*problem.steps, accept]))

    def _accepts(self, verdict: Verdict) -> bool:
        return self.settings.mode.pins and verdict in self.settings.accept
