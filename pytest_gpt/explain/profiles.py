"""Profiling the engine and the pinned one in turns."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.explanation import OperatorTime
from pytest_gpt.explain.subject import CannotTell
from pytest_gpt.worker.client import Worker
from pytest_gpt.worker.server import Server
from pytest_gpt.workloads.traffic import WeightedCall
from pytest_gpt.workloads.workload import Workload

Side = tuple[Worker, Engine]

_FEWEST_TURNS = 7
_MOST_TURNS = 30
_SECONDS = 1.5
"""After this long, no more than the fewest turns are taken."""


@dataclass(frozen=True)
class TimedOperator:
    """An operator with its usual time."""

    operator: OperatorTime
    noise_ms: float
    """The distance between its quartiles."""


def call_times(workload: Workload, sides: Sequence[Side], steps: Sequence[WeightedCall]) -> list[float]:
    """Each side's usual time for the steps, without a profiler. Waits count, since one thread may wait for another."""
    with ExitStack() as stack:
        loads = [stack.enter_context(worker.load(engine, workload.plugins, fresh=False)) for worker, engine in sides]
        calls = [(step, step.inputs()) for step in steps]
        times: list[list[float]] = [[] for _ in sides]

        def call(side: int) -> None:
            loaded = loads[side]
            total = 0.0
            for step, inputs in calls:
                total += step.weight * loaded.worker.ask(Server.time_once, loaded.handle, step.part, inputs).ms
            times[side].append(total)

        _in_turns(call, len(sides), _SECONDS)
    return list(map(_usual, times))


def operator_times(
    workload: Workload, sides: Sequence[Side], step: WeightedCall, share: float
) -> list[list[TimedOperator]]:
    """Each side's operators, in the order in which they ran. The step gets this `share` of the time."""
    inputs: Arrays = step.inputs()
    with tempfile.TemporaryDirectory(dir=workload.paths.scratch, ignore_cleanup_errors=True) as name:
        handles = [
            worker.ask(
                Server.start_profile, engine.split()[step.part], workload.plugins, Path(tempfile.mkdtemp(dir=name))
            )
            for worker, engine in sides
        ]

        def call(side: int) -> None:
            worker, _ = sides[side]
            worker.ask(Server.run_profiled, handles[side], inputs)

        _in_turns(call, len(sides), _SECONDS * share)
        profiles = [worker.ask(Server.end_profile, handle) for (worker, _), handle in zip(sides, handles, strict=True)]
    if not all(profiles):
        raise CannotTell("the profiler reported no operator")
    return [_summed_up(profile, step.weight) for profile in profiles]


def _in_turns(call: Callable[[int], None], sides: int, seconds: float) -> None:
    """Call the sides one after the other, again and again, so that a machine's drift is the same for all."""
    end = time.monotonic() + seconds
    for turn in range(_MOST_TURNS):
        if turn >= _FEWEST_TURNS and time.monotonic() > end:
            return
        for side in range(sides):
            call(side)


def _usual(times: Sequence[float]) -> float:
    """The lower quartile, since noise only adds time."""
    return sorted(times)[len(times) // 4]


def _summed_up(profile: Sequence[OperatorTime], weight: float) -> list[TimedOperator]:
    """One entry for each operator of a profile that has many calls of each."""
    by_name: dict[str, list[OperatorTime]] = {}
    for operator in profile:
        by_name.setdefault(operator.name, []).append(operator)
    found = []
    for calls in by_name.values():
        times = sorted(call.ms * weight for call in calls)
        noise = times[len(times) * 3 // 4] - times[len(times) // 4]
        found.append(TimedOperator(replace(calls[-1], ms=_usual(times)), noise))
    return found
