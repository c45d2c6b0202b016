"""Timing engines on one kind of traffic: alone, against a budget, or in pairs."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from pytest_gpt.core import budget
from pytest_gpt.core.budget import Budget
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.race import WARM_UP, Loader, PairedTimer, Stopwatch
from pytest_gpt.core.timing import Call
from pytest_gpt.limits.bench import SERVED, CallsByShape, Timed
from pytest_gpt.worker import locks
from pytest_gpt.worker.client import Loaded, Worker
from pytest_gpt.worker.loads import CallToTime, Placement
from pytest_gpt.worker.server import Server
from pytest_gpt.workloads import timed_shapes
from pytest_gpt.workloads.traffic import CallMix, Traffic

_MOST_FIRST_CALLS = 16
"""In one load."""


@dataclass(frozen=True)
class ShapeChoice:
    """What a pin says about which shapes to time."""

    pinned: Collection[str] = ()
    only_pinned: bool = False
    """For the pinned engine itself, whose slowest shape is known."""


@dataclass(frozen=True)
class _Side:
    """One engine of a timing, where it runs, and its calls by shape."""

    worker: Worker
    engine: Engine
    calls: Mapping[str, CallMix]


class CallSource(Protocol):
    """What timing needs of a workload."""

    @property
    def plugins(self) -> Sequence[Path]: ...

    def traffic_for(self, timed: Timed) -> Traffic: ...

    def placement(self, part: str) -> Placement: ...


class TimedCalls:
    """The `Timer` of limits."""

    def __init__(
        self, worker: Worker, source: CallSource, timed: Timed, choice: ShapeChoice, brief: bool = False
    ) -> None:
        """Where models are large and calls dear, `brief` times no more than a verdict needs."""
        self._worker = worker
        self._source = source
        self._plugins = source.plugins
        self._timed = timed
        self._choice = choice
        self._brief = brief
        self._chosen: dict[str, CallMix] | None = None
        self._bursts: dict[str, list[int]] = {}
        self._latest: dict[tuple[str, ...], CallsByShape] = {}
        """By the engine's identity."""
        self._first_calls: dict[tuple[tuple[str, ...], float], Budget] = {}
        self.clock = "wall"

    @cached_property
    def traffic(self) -> Traffic:
        return self._source.traffic_for(self._timed)

    @property
    def shapes(self) -> Collection[str]:
        return self.traffic.by_shape

    def timed(self, engine: Engine) -> dict[str, CallMix]:
        """What is timed, by shape. The first engine that is asked about decides for the whole run."""
        if self._chosen is None:
            self._chosen = {shape: self.traffic.by_shape[shape] for shape in self._shapes_to_time(engine)}
        return self._chosen

    def _shapes_to_time(self, engine: Engine) -> list[str]:
        every, pinned = self.traffic.by_shape, self._choice.pinned
        if self._choice.only_pinned and any(shape in pinned for shape in every):
            return [shape for shape in every if shape in pinned]
        if len(every) <= timed_shapes.MOST_SHAPES:
            return list(every)
        with self._rough_times(engine) as rough_ms:
            return timed_shapes.shapes_to_time(list(every), pinned, lambda shape: rough_ms(every[shape]))

    def paired_timer(
        self,
        candidate: Engine,
        reference: Engine,
        elsewhere: Worker | None = None,
        warm: bool = False,
        its_calls: Mapping[str, CallMix] | None = None,
    ) -> PairedTimer:
        """A race that has not started. The reference may run `elsewhere`, and make `its_calls` in place of ours."""
        calls = self.timed(candidate)
        sides = [_Side(self._worker, candidate, calls), _Side(elsewhere or self._worker, reference, its_calls or calls)]
        return PairedTimer(self._loader(sides, warm), list(calls))

    def alone(self, engine: Engine, calls: Mapping[str, CallMix], worker: Worker | None = None) -> Loader:
        return self._loader([_Side(worker or self._worker, engine, calls)])

    def calls(self, engine: Engine, loads: int = 1, count: int = 16) -> CallsByShape:
        timed = self.timed(engine)
        loader = self._loader([_Side(self._worker, engine, timed)], warm=True)
        warm_up = 1 if self._brief else WARM_UP
        runs = [budget.time_alone(loader, len(timed), count, warm_up) for _ in range(loads)]
        pooled = [list(itertools.chain(*at_one_shape)) for at_one_shape in zip(*runs, strict=True)]
        self._latest = {engine.identity: dict(zip(timed, pooled, strict=True))}
        return self._latest[engine.identity]

    def served_ms(self, engine: Engine, thorough: bool) -> float:
        """The mean over the timed shapes. Calls that have just been timed are not timed again."""
        calls = self._latest.get(engine.identity) or self.calls(engine, count=48 if thorough else 5)
        return statistics.fmean(map(budget.median_ms, calls.values()))

    def first_calls(self, engine: Engine, limit_ms: float, percentile: float) -> Budget | None:
        """A runtime may compile kernels or capture a graph at each new shape. Their median is held to the limit."""
        shapes = list(self.traffic.by_shape)
        if len(shapes) < 2 or self.traffic.new_shape_share <= 1 - percentile / 100:
            return None
        key = engine.identity, limit_ms
        if key not in self._first_calls:  # A search and then its guard ask this of the same engine.
            self._first_calls[key] = self._time_first_calls(engine, shapes, limit_ms)
        return self._first_calls[key]

    def _time_first_calls(self, engine: Engine, shapes: list[str], limit_ms: float) -> Budget:
        calls = {shape: self.traffic.by_shape[shape] for shape in shapes[:: math.ceil(len(shapes) / _MOST_FIRST_CALLS)]}

        @contextmanager
        def load(order: Sequence[int]) -> Iterator[_FirstCalls]:
            # Runtimes keep their kernels for the whole process, so only a new one has seen no shape.
            with closing(self._worker.twin()) as worker, self.alone(engine, calls, worker)(order) as stopwatch:
                yield _FirstCalls(stopwatch, len(calls))

        result, _ = budget.gate(load, {"a new shape": limit_ms}, 50, brief=True)
        return result

    def against_budget(self, engine: Engine, limit_ms: float, percentile: float) -> tuple[Budget, CallsByShape]:
        """At the timed shapes, and at the slowest of all calls: time can depend on the values too."""
        usual, every = self.timed(engine), self.traffic.every
        timed = dict(usual)
        if len(every) > len(usual) and not (self._brief and self._choice.only_pinned):
            with self._rough_times(engine) as rough_ms:
                slowest, _ = timed_shapes.slowest(list(every), lambda label: rough_ms(every[label]))
            if every[slowest] not in usual.values():
                timed[slowest] = every[slowest]
        loader = self._loader([_Side(self._worker, engine, timed)], warm=self._brief)
        result, pooled = budget.gate(loader, dict.fromkeys(timed, limit_ms), percentile, brief=self._brief)
        self._latest = {engine.identity: dict(zip(usual, pooled, strict=False))}
        return result, self._latest[engine.identity]

    def against_record(self, engine: Engine, limits_ms: Mapping[str, float], slack: float) -> Budget:
        calls = {shape: self.timed(engine)[shape] for shape in limits_ms}
        result, _ = budget.gate(self.alone(engine, calls), dict(limits_ms), 50, slack)
        return result

    def prepare(self, loaded: Loaded, shape: str, mix: CallMix) -> None:
        """Send a shape's inputs to the worker, so that timing it sends none."""
        calls = [CallToTime(one.part, one.inputs(), one.weight, self._source.placement(one.part)) for one in mix]
        if self._timed.clients:
            # Both sides of a race get bursts of the same length.
            self._bursts[shape] = loaded.worker.ask(
                Server.prepare_bursts,
                loaded.handle,
                self._key(shape),
                calls,
                self._timed.clients,
                self._bursts.get(shape),
            )
        else:
            loaded.worker.ask(Server.prepare, loaded.handle, self._key(shape), calls, self._timed.clock == SERVED)

    def _key(self, shape: str) -> str:
        """A load that stays warm keeps its timers, and another kind of traffic may have the same shape."""
        return f"{self._timed.name} {self._timed.clients} {self._timed.clock} {shape}"

    @contextmanager
    def _rough_times(self, engine: Engine) -> Iterator[Callable[[CallMix], float]]:
        """Gives a function that times calls once, without the device's lock."""
        worker = self._worker
        with locks.untimed_use(worker), worker.load(engine, self._plugins, fresh=False) as loaded:
            yield lambda mix: sum(
                call.weight * worker.ask(Server.time_once, loaded.handle, call.part, call.inputs()).unhindered_ms
                for call in mix
            )

    def _loader(self, sides: Sequence[_Side], warm: bool = False) -> Loader:
        """With `warm`, the first load takes an engine that is still loaded. No race's verdict rests on such a load."""
        count, shapes = itertools.count(), list(sides[0].calls)

        @contextmanager
        def load(order: Sequence[int]) -> Iterator[_LoadedSides]:
            fresh = next(count) > 0 or not warm
            with ExitStack() as stack:
                stack.enter_context(locks.timing(self._worker))
                loaded = {}
                for number in order:
                    side = sides[number]
                    loaded[number] = stack.enter_context(side.worker.load(side.engine, self._plugins, fresh))
                for shape, number in itertools.product(shapes, order):
                    self.prepare(loaded[number], shape, sides[number].calls[shape])
                stopwatch = _LoadedSides(loaded, list(map(self._key, shapes)), self._timed)
                self.clock = stopwatch.clock
                yield stopwatch

        return load


class _LoadedSides:
    """The `Stopwatch` of a race or a budget."""

    def __init__(self, loaded: dict[int, Loaded], shapes: Sequence[str], timed: Timed) -> None:
        self._shapes = shapes
        self._loaded = loaded
        self.clock = "wall" if timed.clients or timed.clock == SERVED else loaded[0].clock
        self.single_threaded = not timed.clients and all(one.single_threaded for one in loaded.values())

    def time(self, shape: int, sides: Sequence[int]) -> list[Call]:
        order = [self._loaded[side] for side in sides]
        if len({one.worker for one in self._loaded.values()}) == 1:
            return list(order[0].worker.ask(Server.time, self._shapes[shape], [one.handle for one in order]))
        # A process that has just woken is cold, so across two workers each timed call follows an untimed one.
        return [one.worker.ask(Server.time, self._shapes[shape], [one.handle] * 2)[1] for one in order]


@dataclass(frozen=True)
class _FirstCalls:
    """A `Stopwatch` that calls each shape once. The first of these pays for the load too, and is the warm-up."""

    stopwatch: Stopwatch
    shapes: int
    clock: str = "wall"
    single_threaded: bool = False

    def time(self, shape: int, sides: Sequence[int]) -> list[Call]:
        return [call for number in range(self.shapes) for call in self.stopwatch.time(number, [0])]
