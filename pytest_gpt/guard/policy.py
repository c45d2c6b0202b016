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
    evidence: Evidence

    def apply(self, result: GateResult, pinning: bool) -> None:
        """Add a gate's result to the evidence, and raise its Problem if the guard ends there.

        A doubt ends only a run that is `pinning`. In any other, a pinned engine that cannot be raced is a warning.
        """
        objects = result.verdict is not Verdict.OK and (pinning or result.status is Status.FAILED)
        if not objects:
            doubt = result.status is Status.NOT_CHECKED and result.verdict is not Verdict.OK
            self.evidence.add(replace(result, warnings=(result.message,)) if doubt else result)
            return
        accepted = pinning and self.accepts(result.verdict)
        self.evidence.add(replace(result, status=Status.WAIVED) if accepted else result)
        if result.verdict not in ACCEPTABLE:
            raise result.problem()
        self.raise_unless_accepted(result.problem(), pinning)

    def apply_drift(self, result: GateResult, so_far: Drift) -> None:
        """`result` is of today's references against the pin's. A move that is accepted ends the count."""
        evidence, figures = self.evidence, result.figures
        if result.status is Status.FAILED:
            if not self.accepts(Verdict.MOVED):
                evidence.add(result)
            self.raise_unless_accepted(result.problem())
            evidence.drift = Drift()
        elif self.settings.mode.pins:
            evidence.notes.append(result.message)
            step = share_of(figures.loss or 0, figures.threshold or 0)
            evidence.drift = so_far.after(step, squared=figures.metric in SQUARED_METRICS)
            if evidence.drift.share >= 1 and self.accepts(Verdict.MOVED):
                self.raise_unless_accepted(Problem(str(evidence.drift), verdict=Verdict.MOVED))
                evidence.drift = Drift()

    def raise_unless_accepted(self, problem: Problem, can_accept: bool = True) -> None:
        if can_accept and self.accepts(problem.verdict):
            self.evidence.accepted.append(f"{problem.verdict}: {problem.headline}")
            return
        if not any(step.action in ACCEPTING for step in problem.steps):
            # An update leaves a fresh pin alone, unless it is told to search.
            as_it_ran = can_accept or self.settings.mode is modes.REPLAY
            action = Action.ACCEPT if as_it_ran else Action.SEARCH_AND_ACCEPT
            problem.steps.append(Step("If this is intended, accept it:", action, problem.verdict))
        raise problem

    def accepts(self, verdict: Verdict) -> bool:
        return self.settings.mode.pins and verdict in self.settings.accept
