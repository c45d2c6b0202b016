"""The failures that are about the pin, and the one place where a failure's advice is fitted to the run."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pytest_gpt.core.advice import ACCEPTING, PINNING, Action, Step
from pytest_gpt.core.problem import DiskProblem, Problem, listing
from pytest_gpt.core.routes import route_label
from pytest_gpt.core.verdicts import PLATFORM_PARTS, Origin, Status, Verdict
from pytest_gpt.guard.evidence import Evidence
from pytest_gpt.guard.pin_status import PinStatus
from pytest_gpt.limits.bench import Candidate
from pytest_gpt.search.finals import MORE_TIME
from pytest_gpt.store.matched import MatchedSet, same_subject
from pytest_gpt.store.pins import PinStore
from pytest_gpt.worker.client import WorkerError
from pytest_gpt.workloads.workload import Workload

FAULTS = (Problem, WorkerError, OSError)
"""All that may end a guard. Any other exception is a bug of ours."""
SEARCH_AGAIN = Step("Look for another route:", Action.SEARCH)

_MAKE_IT_REPEAT = Step("Make the model repeat: give it its noise or state as an input, and turn dropout off.")
_WIDEN = Step('This is the best route that the search found. Widen routes=, or try routes="auto".')
_BUILD_AGAIN = Step("This engine is your own: check how it was built, and from which model.")


def as_problem(fault: Problem | WorkerError | OSError) -> Problem:
    if isinstance(fault, Problem):
        return fault
    if isinstance(fault, OSError):
        return DiskProblem.of(fault)
    if fault.status is Verdict.TIMEOUT:
        return Problem(str(fault), SEARCH_AGAIN, MORE_TIME, verdict=fault.status)
    return Problem(str(fault), SEARCH_AGAIN, verdict=fault.status)


def no_pin(test: str, matched: MatchedSet, store: PinStore) -> Problem:
    target, others = matched.platform.target, store.targets(test)
    former = [pin.test for pin in store.lookalikes(test, matched) if same_subject(pin.matched, matched)]
    renames = [
        f"If {old} was renamed to this test, keep its pin:  {shlex.join(['pytest-gpt', 'rename', old, test])}"
        for old in former[:3]
    ]
    details = [("expected", store.name(store.path(test, target)))]
    if others:
        details.append(("pinned", f"only on {', '.join(others)}"))
    return Problem(
        f"there is no pin for this test on {target}, so nothing was checked",
        *renames,
        Step("Check and pin it:" if matched.supplied else "Tune and pin it:", Action.UPDATE),
        f"Then commit {store.name(store.folder)}/.",
        verdict=Verdict.NO_PIN,
        details=details,
    )


def backend_is_missing(skip: Problem, targets: list[str]) -> Problem:
    return Problem(
        skip.headline,
        "Install or repair it. If this job is not meant to check the guard, deselect the test.",
        verdict=Verdict.UNAVAILABLE,
        details=[("pinned", f"on {listing(targets)}, and this machine has that device")],
    )


def pinned_engine_fails(status: PinStatus, today: MatchedSet, fault: WorkerError) -> Problem:
    same_platform = status.changes.keys().isdisjoint(PLATFORM_PARTS)
    return Problem(
        f"the pinned engine does not run: {fault}",
        Step("Build and pin it again:", Action.SEARCH_AND_ACCEPT, Verdict.INCONCLUSIVE),
        verdict=Verdict.BROKEN_PIN if same_platform else Verdict.STALE,
        details=[("runtime", f"pinned with {status.pin.matched.platform.runtime}, now {today.platform.runtime}")],
    )


def with_the_engine(problem: Problem, candidate: Candidate, status: PinStatus | None, pin_name: str | None) -> Problem:
    """A gate's failure of accuracy, with which engine it was."""
    if problem.verdict not in (Verdict.INACCURATE, Verdict.NONDETERMINISTIC):
        return problem
    details = [
        *problem.details,
        ("engine", f"{candidate.origin.value} {candidate.label or route_label(candidate.route)}"),
    ]
    if status:
        details.append(("pinned", f"loss {status.pin.loss:.3g} ({pin_name})"))
    details.append(("speed", f"not raced: the engine is {problem.verdict}"))
    return problem.but(details=details)


def stale(status: PinStatus, trial: Evidence, supplied: bool) -> Problem:
    """A plain check of a stale pin fails. It says what a `trial` found: a replay, or a check of today's own engine."""
    if isinstance(trial.problem, DiskProblem):
        return trial.problem
    label, update = "replay", Step("Search again and pin the winner:", Action.UPDATE)
    if supplied:
        label, update = "today", Step("Pin today's engine:", Action.UPDATE)
    unraced = [one for one in trial.results if one.status is Status.NOT_CHECKED and one.verdict is not Verdict.OK]
    details = [("engine", result.message) for result in unraced]
    found = trial.objection
    has_same_routes = status.changes.keys().isdisjoint({"routes", "search"})
    can_replay = has_same_routes and not supplied
    if found:
        details += [(label, f"{found.verdict}: {found.headline}"), *found.details]
        steps = _leading_to_a_pin(found.steps, update)
    else:
        figures = trial.figures()
        speed = f"time over the pin's {figures.race}" if figures.race else "no slower"
        details.append((label, f"passes: loss {figures.loss:.3g}, limit {figures.threshold:g}; {speed}"))
        steps = [update]
        if can_replay:
            rebuilt = Step("Pin the rebuilt route:", Action.UPDATE_BY_REPLAY)
            steps = [rebuilt, Step("Search again:", Action.UPDATE, otherwise=True)]
    # Against a time that another runtime recorded, neither a pass nor a doubt says much.
    is_undecided = found is None or found.verdict in (Verdict.INCONCLUSIVE, Verdict.SLOWER)
    if "runtime" in status.changes and is_undecided and has_same_routes:
        steps = [Step("Race the two versions, and pin:", Action.UPDATE_BY_RACE)]
    weaker = status.weaker()
    if weaker and can_replay and not found:
        return weaker.but(
            steps=[replace(step, action=Action.REPLAY_AND_ACCEPT) for step in weaker.steps], details=details
        )
    if weaker:
        return weaker.but(details=details)
    return Problem(f"the pin no longer matches: {status.staleness}", *steps, verdict=Verdict.STALE, details=details)


def _leading_to_a_pin(steps: Sequence[Step], update: Step) -> list[Step]:
    """Advice that pins nothing would leave a stale test red."""
    if any(step.action in PINNING for step in steps):
        # The pin is stale, so a plain update searches by itself.
        return [replace(step, action=Action.UPDATE_AND_ACCEPT) if step.action in ACCEPTING else step for step in steps]
    plain = [step for step in steps if step.action is None]
    return [*(step for step in plain if not step.otherwise), update, *(step for step in plain if step.otherwise)]


def fitted(problem: Problem, evidence: Evidence, workload: Workload | None, supplied: bool) -> Problem:
    """The failure as its user gets it: with what changed since the pin, and with no search where none can help."""
    headline, steps, details = problem.headline, problem.steps, problem.details
    causes = _causes_in_the_model(problem, evidence, workload)
    if causes:
        headline, steps = f"{headline}; in the model, {listing(causes, 3)}", (_MAKE_IT_REPEAT,)
    if evidence.pin_status and evidence.pin_status.changes:
        details += (("changed", evidence.pin_status.summary()),)
    was_searched = evidence.candidate is not None and evidence.candidate.origin is Origin.SEARCHED
    if supplied:
        steps = tuple(_for_an_own_engine(step) for step in steps if step.action is not Action.THEN_PIN)
    elif was_searched and problem.verdict in (Verdict.SLOWER, Verdict.OVER_BUDGET):
        steps = tuple(_WIDEN if step.action is Action.SEARCH else step for step in steps)
    return problem.but(headline, steps, details)


def _for_an_own_engine(step: Step) -> Step:
    if step.action is Action.SEARCH:
        return _BUILD_AGAIN
    if step.action is Action.SEARCH_AND_ACCEPT:
        return replace(step, action=Action.UPDATE_AND_ACCEPT)
    return step


def _causes_in_the_model(problem: Problem, evidence: Evidence, workload: Workload | None) -> list[str]:
    """No precision makes an engine match a model that does not match itself."""
    none_is_accurate = problem.verdict is Verdict.INACCURATE and all(
        trial.status is not Verdict.OK for trial in evidence.trials
    )
    if workload and (none_is_accurate or problem.verdict is Verdict.NONDETERMINISTIC):
        with suppress(Problem):
            return workload.sources_of_variation()
    return []
