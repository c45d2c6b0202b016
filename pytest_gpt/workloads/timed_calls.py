"""Timing engines on one kind of traffic: alone, against a budget, or in pairs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

from pytest_gpt.core import budget, timing
from pytest_gpt.core.budget import Budget
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.race import WARM_UP, Loader, PairedTimer
from pytest_gpt.core.timing import Call
from pytest_gpt.data.samples import Sample
from pytest_gpt.worker import locks
from pytest_gpt.worker.client import Loaded, Worker
from pytest_gpt.workloads import timed_shapes
from pytest_gpt.workloads.loop.loop import Loop
from pytest_gpt.workloads.traffic import Replay, Traffic
from pytest_gpt.workloads.workload import Workload

CallsByShape = dict[str, list[Call]]


class TimedCalls:
    def __init__(
        self, workload: Workload, worker: Worker, pinned_shapes: Collection[str], selection: str = "", clients: int = 0
    ) -> None:
        """With `clients`, a call's time is that of a burst from so many threads, over the number of its calls."""
        self._workload = workload
        self._worker = worker
        self._pinned_shapes = pinned_shapes
        self._selection = selection
        self._clients = clients
        self._brief = isinstance(workload, Loop)
        """A loop's models are large and its calls dear, so no more is timed than a verdict needs."""
        self._timed: dict[str, Replay] | None = None
        self._bursts: dict[str, list[int]] = {}
        self.only_pinned_shapes = False
        """For the pinned engine itself, whose slowest shape is known."""
        self.clock = "wall"
        """Of the latest timing."""

    @cached_property
    def traffic(self) -> Traffic:
        return self._workload.traffic(self._selection)

    def timed(self, engine: Engine) -> dict[str, Replay]:
        """What is timed, by shape. The first engine that is asked about decides for the whole run."""
        if self._timed is None:
            every = self.traffic.by_shape
            labels = [label for label in every if label in self._pinned_shapes] if self.only_pinned_shapes else []
            if not labels and len(labels := list(every)) > timed_shapes.MOST_SHAPES:
                with self._rough_times(engine) as rough_ms:
                    labels = timed_shapes.shapes_to_time(
                        labels, self._pinned_shapes, lambda label: rough_ms(every[label])
                    )
            self._timed = {label: every[label] for label in labels}
        return self._timed

    def paired_timer(
        self, candidate: Engine, reference: Engine, elsewhere: Worker | None = None, warm: bool = False
    ) -> PairedTimer:
        """A race that has not started. With `elsewhere`, the reference runs in that worker."""
        sides, timed = [(self._worker, candidate), (elsewhere or self._worker, reference)], self.timed(candidate)
        return PairedTimer(self._loader(sides, timed, warm), list(timed))

    def race_of_runs(
        self, candidate: Engine, reference: Engine, its_calls: Replay, elsewhere: Worker | None
    ) -> PairedTimer:
        """A race that has not started, in which the reference makes calls of its own."""
        timed = self.timed(candidate)
        sides = [(self._worker, candidate), (elsewhere or self._worker, reference)]
        return PairedTimer(self._loader(sides, timed, reference_calls=its_calls), list(timed))

    def alone(self, engine: Engine, timed: Mapping[str, Replay], worker: Worker | None = None) -> Loader:
        return self._loader([(worker or self._worker, engine)], timed)

    def calls(self, engine: Engine, loads: int = 1, count: int = 16) -> CallsByShape:
        """Timed calls at each shape."""
        timed = self.timed(engine)
        loader = self._loader([(self._worker, engine)], timed, warm=True)
        runs = [budget.time_alone(loader, len(timed), count, 1 if self._brief else WARM_UP) for _ in range(loads)]
        pooled = [list(itertools.chain(*parts)) for parts in zip(*runs, strict=True)]
        return dict(zip(timed, pooled, strict=True))

    def against_budget(self, engine: Engine, limit_ms: float, percentile: float) -> tuple[Budget, CallsByShape]:
        """At the timed shapes, and at the slowest of all calls: time can depend on the values too."""
        usual, every = self.timed(engine), self.traffic.every
        timed = dict(usual)
        if len(every) > len(usual) and not (self._brief and self.only_pinned_shapes):
            with self._rough_times(engine) as rough_ms:
                slowest, _ = timed_shapes.slowest(list(every), lambda label: rough_ms(every[label]))
            timed |= {} if every[slowest] in usual.values() else {slowest: every[slowest]}
        loader = self._loader([(self._worker, engine)], timed, warm=self._brief)
        result, pooled = budget.gate(loader, dict.fromkeys(timed, limit_ms), percentile, brief=self._brief)
        return result, dict(zip(usual, pooled, strict=False))

    def prepare(self, loaded: Loaded, label: str, replay: Replay) -> None:
        """Both sides of a race get bursts of the same length."""
        steps = [(step.part, step.inputs(), step.weight) for step in replay]
        if self._clients:
            bursts = self._bursts.get(label)
            self._bursts[label] = loaded.worker.ask(
                "prepare_bursts", loaded.handle, self._key(label), steps, self._clients, bursts
            )
        else:
            loaded.worker.ask("prepare", loaded.handle, self._key(label), steps)

    def _key(self, label: str) -> str:
        """A load that stays warm keeps its timers, and another kind of traffic may have the same shape."""
        return f"{self._selection} {self._clients} {label}"

    @contextmanager
    def _rough_times(self, engine: Engine) -> Iterator[Callable[[Replay], float]]:
        worker = self._worker
        with locks.untimed_use(worker), worker.load(engine, self._workload.plugins, fresh=False) as loaded:
            yield lambda replay: sum(
                step.weight * worker.ask("time_once", loaded.handle, step.part, step.inputs()).unhindered_ms
                for step in replay
            )

    def _loader(
        self,
        sides: Sequence[tuple[Worker, Engine]],
        timed: Mapping[str, Replay],
        warm: bool = False,
        reference_calls: Replay = (),
    ) -> Loader:
        """With `warm`, the first load takes an engine that is still loaded. No race's verdict rests on such a load."""
        count = itertools.count()

        @contextmanager
        def load(order: Sequence[int]) -> Iterator[_Stopwatch]:
            fresh = next(count) > 0 or not warm
            with ExitStack() as stack:
                stack.enter_context(locks.timing(self._worker))
                loaded = {
                    side: stack.enter_context(sides[side][0].load(sides[side][1], self._workload.plugins, fresh))
                    for side in order
                }
                for (shape, replay), (side, one) in itertools.product(timed.items(), loaded.items()):
                    self.prepare(one, shape, reference_calls if side and reference_calls else replay)
                stopwatch = _Stopwatch(loaded, list(map(self._key, timed)), bool(self._clients))
                self.clock = stopwatch.clock
                yield stopwatch

        return load


class TimedRuns(TimedCalls):
    """A race replays recorded calls. A budget is for the real thing: `run` itself, with these engines."""

    _workload: Loop

    def against_budget(self, engine: Engine, limit_ms: float, percentile: float) -> tuple[Budget, CallsByShape]:
        loop, worker = self._workload, self._worker
        # The first run of a load is slow by itself, so the slowest may be the second.
        slowest = sorted((one for _, one in loop.each_sample()), key=lambda one: loop.latest_ms.get(one.key, 0))[-2:]

        @contextmanager
        def load(order: Sequence[int]) -> Iterator[_RunStopwatch]:
            with locks.timing(worker), worker.load(engine, loop.plugins) as loaded:
                yield _RunStopwatch(loop, loaded, slowest)

        limits = {sample.label: limit_ms for sample in slowest}
        result, _ = budget.gate(load, limits, percentile, brief=True)
        return result, self.calls(engine, count=timing.calls_needed(0.5))


class _Stopwatch:
    def __init__(self, loaded: dict[int, Loaded], shapes: Sequence[str], bursts: bool) -> None:
        self._shapes = shapes
        self._loaded = loaded
        self.clock = "wall" if bursts else loaded[0].clock
        self.single_threaded = not bursts and all(one.single_threaded for one in loaded.values())

    def time(self, shape: int, sides: Sequence[int]) -> list[Call]:
        order = [self._loaded[side] for side in sides]
        if len({one.worker for one in self._loaded.values()}) == 1:
            return list(order[0].worker.ask("time", self._shapes[shape], [one.handle for one in order]))
        # A process that has just woken is cold, so across two workers each timed call follows an untimed one.
        return [one.worker.ask("time", self._shapes[shape], [one.handle] * 2)[1] for one in order]


class _RunStopwatch:
    clock = "wall"
    single_threaded = False

    def __init__(self, loop: Loop, loaded: Loaded, samples: Sequence[Sample]) -> None:
        self._loop, self._loaded, self._samples = loop, loaded, samples

    def time(self, shape: int, sides: Sequence[int]) -> list[Call]:
        inputs = self._loop.inputs(self._samples[shape])
        return [self._loop.timed_run(self._loaded, inputs, warm=True)[1] for _ in sides]
