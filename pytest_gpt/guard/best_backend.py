"""Which runtime? One guard on each that can run, and a race of their winners."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from pytest_gpt.core.problem import Problem
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.routes import route_label
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard import modes
from pytest_gpt.guard.result import GuardResult, Winner
from pytest_gpt.limits import kinds
from pytest_gpt.worker.client import WorkerError
from pytest_gpt.workloads.timed_calls import ShapeChoice

RunGuard = Callable[[Mapping[str, object], modes.Mode], GuardResult]


def best_of(names: Sequence[object], keywords: Mapping[str, object], run: RunGuard) -> GuardResult:
    """A draw goes to the backend that is named first. The notes say how the others did."""
    keywords = {name: list(value) if isinstance(value, Iterator) else value for name, value in keywords.items()}
    each = {str(name): {**keywords, "backend": name} for name in names}
    for own in each.values():  # A mistake that concerns the last must not cost the first one's search.
        planned = run(own, modes.DRY_RUN)
        if planned.record.verdict is Verdict.INVALID:
            return planned
    results = {name: run(own, modes.TUNE) for name, own in each.items()}
    winners = {name: result.winner for name, result in results.items() if result.winner}
    notes = {name: _failure(result.problem) for name, result in results.items() if result.problem}
    if winners:
        best = _fastest(winners, notes)
    else:  # The failure of a backend that ran says more than one that is absent.
        best = min(results, key=lambda name: results[name].record.verdict is Verdict.UNAVAILABLE)
    result = results[best]
    others = [f"{name}: {notes[name]}" for name in results if name != best]
    if result.problem:
        details = [*result.problem.details, *(("also", line) for line in others)]
        result = replace(result, problem=result.problem.but(details=details))
    return replace(result, record=replace(result.record, notes=[*result.record.notes, *others]))


def _fastest(winners: Mapping[str, Winner], notes: dict[str, str]) -> str:
    """Race each backend's winner against the best so far, and add to `notes` why each loser lost."""
    best, *challengers = winners
    for name in challengers:
        try:
            faster, ratio = _race(winners[name], winners[best])
        except WorkerError as fault:
            notes[name] = f"its winner passed, but the race with {best} failed: {fault}"
            continue
        loser = name
        if faster:
            best, loser, ratio = name, best, 1 / ratio
        pin = winners[loser].pin
        notes[loser] = (
            f"its winner takes {ratio:.2f} times as long as {best}'s, at loss {pin.loss:.3g}: {route_label(pin.route)}"
        )
    return best


def _race(challenger: Winner, holder: Winner) -> tuple[bool, float]:
    """Whether the challenger is faster beyond noise, and its time over the holder's."""
    case = challenger.case
    timing = case.workload.timer(case.worker, kinds.ranked_by(case.matched.limits), ShapeChoice())
    timer = timing.paired_timer(challenger.engine, holder.engine, elsewhere=holder.case.worker)
    return timer.beats(1 / GAIN), timer.total().value


def _failure(problem: Problem) -> str:
    return f"{problem.verdict}, {problem.headline}"
