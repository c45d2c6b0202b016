"""The failures that are about the pin, and advice that fits how the candidate came to be."""

from __future__ import annotations

import shlex
from contextlib import suppress
from dataclasses import replace

from pytest_gpt.core.advice import ACCEPTING, PINNING, Action, Step
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.core.routes import route_label
from pytest_gpt.core.verdicts import GateName, Origin, Status, Verdict
from pytest_gpt.guard.evidence import Evidence
from pytest_gpt.guard.pin_status import PinStatus
from pytest_gpt.store.matched import PLATFORM_PARTS, MatchedSet
from pytest_gpt.store.pins import PinStore, same_subject
from pytest_gpt.worker.client import WorkerError
from pytest_gpt.workloads.one_call import OneCall
from pytest_gpt.workloads.workload import Workload

MAKE_IT_REPEAT = Step("Make the model repeat: give it its noise or state as an input, and turn dropout off.")

_SEARCH_AND_PIN = Step("Search again and pin the winner:", Action.UPDATE)
_WIDEN = Step('This is the best route that the search found. Widen routes=, or try routes="auto".')
_BUILD_AGAIN = Step("This engine is your own: check how it was built, and from which model.")


def no_pin(test: str, matched: MatchedSet, store: PinStore) -> Problem:
    target, others = matched.platform.target, store.targets(test)
    renames = [
        f"If {old} was renamed to this test, keep its pin:  {shlex.join(['pytest-gpt', 'rename', old, test])}"
        for old in [pin.test for pin in store.lookalikes(test, matched) if same_subject(pin.matched, matched)][:3]
    ]
    return Problem(
        f"there is no pin for this test on {target}, so nothing was checked",
        *renames,
        Step("Check and pin it:" if matched.supplied else "Tune and pin it:", Action.UPDATE),
        f"Then commit {store.name(store.folder)}/.",
        verdict=Verdict.NO_PIN,
        details=[
            ("expected", store.name(store.path(test, target))),
            *([("pinned", f"only on {', '.join(others)}")] if others else []),
        ],
    )


def backend_is_missing(skip: Problem, targets: list[str]) -> Problem:
    return Problem(
        skip.headline,
        "Install or repair it. If this job is not meant to check the guard, deselect the test.",
        verdict=Verdict.UNAVAILABLE,
        details=[("pinned", f"on {listing(targets)}, and this machine has that device")],
    )


def pinned_engine_fails(status: PinStatus, today: MatchedSet, fault: WorkerError) -> Problem:
    return Problem(
        f"the pinned engine does not run: {fault}",
        Step("Build and pin it again:", Action.SEARCH_AND_ACCEPT, Verdict.INCONCLUSIVE),
        verdict=Verdict.STALE if status.changes.keys() & set(PLATFORM_PARTS) else Verdict.BROKEN_PIN,
        details=[("runtime", f"pinned with {status.pin.matched.platform.runtime}, now {today.platform.runtime}")],
    )


def stale(status: PinStatus, evidence: Evidence, found: Problem | None, supplied: bool) -> Problem:
    """A plain check of a stale pin fails, and says what a replay `found`, or the check of today's own engine."""
    problem = status.weaker() or Problem(f"the pin no longer matches: {status.staleness}", verdict=Verdict.STALE)
    label, update = ("today", Step("Pin today's engine:", Action.UPDATE)) if supplied else ("replay", _SEARCH_AND_PIN)
    unraced = [r for r in evidence.results if r.status is Status.NOT_CHECKED and r.verdict is not Verdict.OK]
    problem.details += [("engine", result.message) for result in unraced]
    if found:
        problem.details += [(label, f"{found.verdict}: {found.headline}"), *found.details]
        steps = found.steps
        if not any(step.action in PINNING for step in steps):  # A search that pins nothing would leave this test red.
            steps = [*(step for step in steps if step.action is None), update]
    else:
        figures = evidence.figures()
        speed = f"time over the pin's {figures.race}" if figures.race else "no slower"
        problem.details.append((label, f"passes: loss {figures.loss:.3g}, limit {figures.threshold:g}; {speed}"))
        steps = [Step("Pin the rebuilt route:", Action.UPDATE_BY_REPLAY), Step("Or search again:", Action.UPDATE)]
        if supplied or status.changes.keys() & {"routes", "search"}:
            steps = [update]
    # The pin is stale, so a plain update searches by itself.
    plain = [replace(step, action=Action.UPDATE_AND_ACCEPT) if step.action in ACCEPTING else step for step in steps]
    problem.steps = problem.steps or plain
    return problem


def name_the_engine(problem: Problem, evidence: Evidence) -> None:
    """Add to a gate's failure of accuracy which engine it was."""
    candidate, status = evidence.candidate, evidence.pin_status
    if candidate is None or problem.verdict not in (Verdict.INACCURATE, Verdict.NONDETERMINISTIC):
        return
    problem.details.append(("engine", f"{candidate.origin.value} {candidate.label or route_label(candidate.route)}"))
    if status:
        problem.details.append(("pinned", f"loss {status.pin.loss:.3g} ({evidence.pin_name})"))
    problem.details.append((GateName.SPEED.value, f"not raced: the engine is {problem.verdict}"))


def blame_the_model(problem: Problem, evidence: Evidence, workload: Workload) -> None:
    """No precision makes an engine match a model that does not match itself."""
    none_is_accurate = problem.verdict is Verdict.INACCURATE and all(
        t.status is not Verdict.OK for t in evidence.trials
    )
    if isinstance(workload, OneCall) and (none_is_accurate or problem.verdict is Verdict.NONDETERMINISTIC):
        model = workload.parts[""].reference
        with suppress(Problem):
            if causes := model.sources_of_variation(workload.inputs(workload.data.items[0])):
                problem.headline += f"; in the model, {listing(causes, 3)}"
                problem.steps = [MAKE_IT_REPEAT]


def fit_to_run(problem: Problem, evidence: Evidence, supplied: bool) -> None:
    """Say what changed since the pin, and advise no search where none can help."""
    status, candidate = evidence.pin_status, evidence.candidate
    if status and status.changes:
        problem.details.append(("changed", status.summary()))
    if supplied:
        kept = [step for step in problem.steps if step.action is not Action.THEN_PIN]
        problem.steps = [_BUILD_AGAIN if step.action is Action.SEARCH else step for step in kept]
        problem.steps = [
            replace(step, action=Action.UPDATE_AND_ACCEPT) if step.action is Action.SEARCH_AND_ACCEPT else step
            for step in problem.steps
        ]
    elif candidate and candidate.origin is Origin.SEARCHED and problem.verdict in (Verdict.SLOWER, Verdict.OVER_BUDGET):
        problem.steps = [_WIDEN if step.action is Action.SEARCH else step for step in problem.steps]
