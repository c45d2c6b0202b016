"""Which runtime? One guard on each that can run, and a race of their winners."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from pytest_gpt.core.problem import Problem
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.routes import route_label
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard import modes
from pytest_gpt.guard.result import GuardResult, Passed
from pytest_gpt.measure.bench import Bench
from pytest_gpt.worker.client import WorkerError

RunGuard = Callable[[Mapping[str, object], modes.Mode], GuardResult]


def best_of(names: Sequence[object], keywords: Mapping[str, object], run: RunGuard) -> GuardResult:
    """A draw goes to the backend that is named first. The notes say how the others did."""
    keywords = {name: list(value) if isinstance(value, Iterator) else value for name, value in keywords.items()}
    each = {str(name): {**keywords, "backend": name} for name in names}
    for own in each.values():  # A mistake that concerns the last must not cost the first one's search.
        if (planned := run(own, modes.DRY_RUN)).record.verdict is Verdict.INVALID:
            return planned
    results = {name: run(own, modes.TUNE) for name, own in each.items()}
    notes = {name: _failure(result.problem) for name, result in results.items() if not result.passed and result.problem}
    passed = {name: result.passed for name, result in results.items() if result.passed}
    best = next(iter(passed), None) or min(results, key=lambda n: results[n].record.verdict is Verdict.UNAVAILABLE)
    for name in list(passed)[1:]:
        try:
            faster, ratio = _race(passed[name], passed[best])
        except WorkerError as fault:
            notes[name] = f"its winner passed, but the race with {best} failed: {fault}"
            continue
        best, loser, ratio = (name, best, 1 / ratio) if faster else (best, name, ratio)
        pin = passed[loser].pin
        notes[loser] = (
            f"its winner takes {ratio:.2f} times as long as {best}'s, at loss {pin.loss:.3g}: {route_label(pin.route)}"
        )
    result = results[best]
    others = [f"{name}: {notes[name]}" for name in results if name != best]
    if result.problem:
        result.problem.details = [*result.problem.details, *(("also", line) for line in others)]
    return replace(result, record=replace(result.record, notes=[*result.record.notes, *others]))


def _race(challenger: Passed, holder: Passed) -> tuple[bool, float]:
    """Whether the challenger is faster beyond noise, and its time over the holder's."""
    bench = Bench(challenger.workload, challenger.worker, {}, challenger.pin.matched.throughput)
    timer = bench.ranking.paired_timer(challenger.engine, holder.engine, elsewhere=holder.worker)
    return timer.beats(1 / GAIN), timer.total().value


def _failure(problem: Problem) -> str:
    return f"{problem.verdict}, {problem.headline}"
