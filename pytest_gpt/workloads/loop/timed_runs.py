"""Timing a whole loop. A race replays recorded calls, and a budget is for the real thing: `run` itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pytest_gpt.core import budget, timing
from pytest_gpt.core.budget import Budget
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.timing import Call
from pytest_gpt.data.samples import Sample
from pytest_gpt.limits.bench import CallsByShape, Timed
from pytest_gpt.worker import locks
from pytest_gpt.worker.client import Loaded, Worker
from pytest_gpt.workloads.timed_calls import ShapeChoice, TimedCalls
from pytest_gpt.workloads.traffic import Traffic

TimeRun = Callable[[Loaded, Sample], Call]


class TimedRuns(TimedCalls):
    def __init__(
        self,
        worker: Worker,
        plugins: Sequence[Path],
        traffic: Callable[[], Traffic],
        choice: ShapeChoice,
        slowest_samples: Callable[[], list[Sample]],
        time_run: TimeRun,
    ) -> None:
        super().__init__(worker, plugins, traffic, Timed(), choice, brief=True)
        self._slowest_samples = slowest_samples
        self._time_run = time_run

    def against_budget(self, engine: Engine, limit_ms: float, percentile: float) -> tuple[Budget, CallsByShape]:
        samples = self._slowest_samples()

        @contextmanager
        def load(order: Sequence[int]) -> Iterator[_LoadedLoop]:
            with locks.timing(self._worker), self._worker.load(engine, self._plugins) as loaded:
                yield _LoadedLoop(loaded, samples, self._time_run)

        result, _ = budget.gate(load, {sample.label: limit_ms for sample in samples}, percentile, brief=True)
        return result, self.calls(engine, count=timing.calls_needed(0.5))


@dataclass(frozen=True)
class _LoadedLoop:
    """The `Stopwatch` of a budget. Each sample counts as a shape."""

    loaded: Loaded
    samples: Sequence[Sample]
    time_run: TimeRun
    clock: str = "wall"
    single_threaded: bool = False

    def time(self, shape: int, sides: Sequence[int]) -> list[Call]:
        return [self.time_run(self.loaded, self.samples[shape]) for _ in sides]
