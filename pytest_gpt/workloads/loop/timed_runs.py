"""Timing a whole loop. A race replays recorded calls, and a budget is for the real thing: `run` itself."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from pytest_gpt.core import budget, timing
from pytest_gpt.core.budget import Budget
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.timing import Call
from pytest_gpt.data.samples import Sample
from pytest_gpt.limits.bench import CallsByShape, Timed
from pytest_gpt.worker import locks
from pytest_gpt.worker.client import Loaded, Worker
from pytest_gpt.workloads.timed_calls import CallSource, ShapeChoice, TimedCalls

WHOLE_RUN = "a whole run"


class RunsToTime(CallSource, Protocol):
    def served_timer(self, loaded: Loaded, sample: Sample) -> Callable[[], Call]: ...

    def samples_by_time(self) -> list[Sample]: ...

    def served_samples(self, timed_shapes: Collection[str]) -> list[Sample]: ...


class TimedRuns(TimedCalls):
    def __init__(self, worker: Worker, loop: RunsToTime, choice: ShapeChoice) -> None:
        super().__init__(worker, loop, Timed(), choice, brief=True)
        self._loop = loop

    def served_ms(self, engine: Engine, thorough: bool) -> float:
        """Of the middling sample, by real runs: a race's calls leave out `run`'s code and changes of shape."""
        (sample,) = self._loop.served_samples(())
        with locks.timing(self._worker), self._worker.load(engine, self._plugins, fresh=False) as loaded:
            timer = self._loop.served_timer(loaded, sample)
            if not thorough:
                return timer().ms
            _, *runs = [timer() for _ in range(4)]
            return budget.median_ms(runs)

    def against_budget(self, engine: Engine, limit_ms: float, percentile: float) -> tuple[Budget, CallsByShape]:
        # Two, since the first run of a load is slow by itself, so the slowest may be the second.
        samples = self._loop.samples_by_time()[-2:]

        @contextmanager
        def load(order: Sequence[int]) -> Iterator[_LoadedLoop]:
            with locks.timing(self._worker), self._worker.load(engine, self._plugins) as loaded:
                yield _LoadedLoop([self._loop.served_timer(loaded, sample) for sample in samples])

        result, _ = budget.gate(load, {sample.label: limit_ms for sample in samples}, percentile, brief=True)
        return result, self.calls(engine, count=timing.calls_needed(0.5))


@dataclass(frozen=True)
class _LoadedLoop:
    """The `Stopwatch` of a budget. Each sample counts as a shape."""

    timers: Sequence[Callable[[], Call]]
    clock: str = "wall"
    single_threaded: bool = False

    def time(self, shape: int, sides: Sequence[int]) -> list[Call]:
        return [self.timers[shape]() for _ in sides]
