"""Building, checking and timing the engines of one workload."""

from __future__ import annotations

import functools
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from pytest_gpt.core import routes
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.progress import tracked
from pytest_gpt.core.routes import KnobValues, Route
from pytest_gpt.data.samples import Sample, Samples
from pytest_gpt.data.shapes import by_shape
from pytest_gpt.limits.accuracy.flat_columns import FlatColumns
from pytest_gpt.limits.accuracy.summary import AccuracySummary
from pytest_gpt.limits.bench import DEVICE, Candidate, Judgement, ServeToday, Steadiness, Timed, VersusRace
from pytest_gpt.measure import repeats, versus
from pytest_gpt.measure.mixed_batches import MixedBatch, mixed_batches
from pytest_gpt.store.pin import Pin
from pytest_gpt.worker import locks
from pytest_gpt.worker.client import Worker, WorkerError
from pytest_gpt.worker.server import Server
from pytest_gpt.workloads.judge import Judge, first_failed_challenge
from pytest_gpt.workloads.references import References
from pytest_gpt.workloads.timed_calls import ShapeChoice, TimedCalls
from pytest_gpt.workloads.workload import RunFailed, Workload

_WORTH_SAVING = 0.1
"""In seconds."""
_KEPT_BUILDS = 3
"""Of each part, since a search changes one part at a time."""
_LOAD_TRIES = 3

_Identity = tuple[str, ...]


class Bench:
    """The `Instruments` of limits, and what a search needs beside them. Any method can raise a WorkerError."""

    def __init__(
        self,
        workload: Workload,
        worker: Worker,
        references: References,
        ranked_by: Timed,
        pin: Pin | None = None,
        only_pinned_shapes: bool = False,
    ) -> None:
        """The shapes that `pin` was timed at are timed again, so that its times can be compared."""
        self.workload = workload
        self.worker = worker
        self.references = references
        workload.judge_against(references.archives)
        self.device = worker.describe().device
        self.ranked_by = ranked_by
        if self.has_own_clock and not ranked_by.clients:  # Every route pays the same for copies, which only add noise.
            self.ranked_by = replace(ranked_by, clock=DEVICE)
        self.builds: list[tuple[float, int]] = []
        """The seconds and the engine's bytes, for each build so far."""
        self._pin = pin
        self._only_pinned_shapes = only_pinned_shapes
        self._timers: dict[Timed, TimedCalls] = {}
        self._failed_before: set[str] = set()
        self._built_parts: dict[str, dict[Route, Engine]] = {part: {} for part in workload.parts}
        # A search and then its guard ask these of the same engine.
        self._challenged: dict[_Identity, AccuracySummary | None] = {}
        self._memory: dict[_Identity, int] = {}
        self._steadiness: dict[_Identity, Steadiness] = {}
        self._differences: dict[_Identity, tuple[str, float] | None] = {}
        self._in_batches: dict[_Identity, tuple[AccuracySummary, list[str], int | None]] = {}

    @property
    def platform(self) -> Platform:
        return self.device.platform

    @property
    def recorded_time_slack(self) -> float:
        return self.device.recorded_time_slack

    @property
    def has_own_clock(self) -> bool:
        return self.device.has_own_clock

    @property
    def has_holdout(self) -> bool:
        return self.workload.holdout is not None

    @property
    def has_challenges(self) -> bool:
        return bool(self.workload.next_token_logits)

    # Building

    def build(self, route: KnobValues, engine_dir: Path) -> Engine:
        self.workload.get_ready(route)
        if "" in self.workload.parts:
            return self._build("", route, engine_dir)
        parts = {part: self._part(part, Route(routes.within(part, route))) for part in self.workload.parts}
        return Engine.joined(parts).linked_to(engine_dir)

    def _part(self, part: str, route: Route) -> Engine:
        """A part's engine, from among its latest few builds if it is there."""
        supplied = self.workload.parts[part].supplied
        if supplied:
            return supplied
        known = self._built_parts[part]
        engine = known.pop(route, None)
        if engine is None:
            try:
                engine = self._build(part, route, Path(tempfile.mkdtemp(dir=self.workload.paths.scratch)))
            except WorkerError as fault:
                raise WorkerError(f"{part}: {fault}", fault.status) from None
        known[route] = engine
        if len(known) > _KEPT_BUILDS:
            oldest = known.pop(next(iter(known)))
            shutil.rmtree(oldest.paths[0].parent)
        return engine

    def _build(self, part: str, route: KnobValues, engine_dir: Path) -> Engine:
        """Build in a folder of its own, then move the engine's files to `engine_dir`."""
        with tempfile.TemporaryDirectory(dir=self.workload.paths.scratch) as folder:
            job = self.workload.job(route, Path(folder), part)
            with locks.untimed_use(self.worker):
                start = time.monotonic()
                engine = self.worker.ask(Server.build, job)
            self.builds.append((time.monotonic() - start, engine.size))
            return engine.moved_to(engine_dir)

    # Accuracy

    def judge(self, engine: Engine, holdout_only: bool = False) -> Judgement:
        sets = self.workload.sets[1:] if holdout_only else self.workload.sets
        flat = FlatColumns()
        judge = self._judge(engine, sets, flat, stop_early=False)
        repeats = len(self.workload.repeats_in_holdout())
        return Judgement(judge.summary, judge.scores, judge.unread, flat.warnings(), repeats, judge.equal_first_choices)

    def failed_challenge(self, engine: Engine) -> AccuracySummary | None:
        if engine.identity not in self._challenged:
            with locks.untimed_use(self.worker), self.worker.load(engine, self.workload.plugins, fresh=False) as loaded:
                self._challenged[engine.identity] = first_failed_challenge(self.workload, loaded)
        return self._challenged[engine.identity]

    def accuracy(self, engine: Engine, sets: Sequence[Samples], stop_early: bool = False) -> AccuracySummary:
        """`stop_early` starts with samples that failed before, and ends at a failure if the rest would be slow."""
        return self._judge(engine, sets, None, stop_early).summary

    def _judge(self, engine: Engine, sets: Sequence[Samples], flat: FlatColumns | None, stop_early: bool) -> Judge:
        judge = Judge(self.workload)
        summary = judge.summary
        samples = [sample for one in sets for sample in one.items]
        if stop_early:
            samples.sort(key=lambda sample: sample.key not in self._failed_before)
        unjudged: list[tuple[Sample, Arrays, Arrays]] = []

        def catch_up() -> None:
            """One sample is judged while the worker runs the next."""
            while unjudged:
                sample, inputs, outputs = unjudged.pop()
                failed, reference = summary.failed, self.references[sample]
                judge.add(sample, outputs, reference, inputs)
                if flat:
                    flat.add(outputs, reference)
                if summary.failed > failed:
                    self._failed_before.add(sample.key)

        with locks.untimed_use(self.worker), self.worker.load(engine, self.workload.plugins, fresh=False) as loaded:
            start = time.monotonic()
            for sample in tracked(self.worker.progress, "checking accuracy", samples, len(samples)):
                inputs = self.workload.inputs(sample)
                try:
                    unjudged.append((sample, inputs, self.workload.call(loaded, inputs, sample, catch_up)))
                except RunFailed as fault:
                    judge.fail(sample, "with this engine,", str(fault))
                    return judge
                except WorkerError as fault:
                    raise WorkerError(f"at {sample.label}: {fault}", fault.status) from None
                if stop_early:
                    catch_up()
                    seconds_left = (time.monotonic() - start) * (len(samples) / summary.seen - 1)
                    if summary.failed and seconds_left > _WORTH_SAVING:
                        return judge
            catch_up()
        judge.finish()
        return judge

    # Repeats

    def steadiness(self, engine: Engine) -> Steadiness:
        if engine.identity not in self._steadiness:
            self._steadiness[engine.identity] = self._judge_repeats(engine)
        return self._steadiness[engine.identity]

    def _judge_repeats(self, engine: Engine) -> Steadiness:
        spreads, workload = [], self.workload
        for repeat in self._repeats(engine):
            sample, summary = repeat.sample, AccuracySummary()
            workload.judge(summary, sample, repeat.outputs, self.references[sample], workload.inputs(sample))
            if summary.failed:
                return Steadiness(failure=summary)
            if repeat.spread is not None:
                spreads.append(repeat.spread)
        if not spreads:
            return Steadiness()
        summary = self.accuracy(engine, workload.sets)  # A loss over a whole set does not show in single samples.
        if not summary.passed:
            return Steadiness(failure=summary)
        return Steadiness(spread=max(spreads))

    def first_difference(self, engine: Engine) -> tuple[str, float] | None:
        if engine.identity not in self._differences:
            differing = ((one.sample.label, one.spread) for one in self._repeats(engine) if one.spread is not None)
            self._differences[engine.identity] = next(differing, None)
        return self._differences[engine.identity]

    def alone_against_batched(self, engine: Engine) -> tuple[AccuracySummary, list[str], int | None]:
        if engine.identity not in self._in_batches:
            batches = self._mixed_batches
            with self._running(engine, fresh=False) as run:
                self._in_batches[engine.identity] = repeats.alone_against_batched(self.workload, batches, run)
        return self._in_batches[engine.identity]

    @functools.cached_property
    def _mixed_batches(self) -> list[MixedBatch]:
        return mixed_batches(self.workload)

    def _repeats(self, engine: Engine) -> Iterator[repeats.Repeat]:
        return repeats.repeats(self.workload, functools.partial(self._running, engine))

    @contextmanager
    def _running(self, engine: Engine, fresh: bool) -> Iterator[repeats.RunSample]:
        """Untimed runs of one load."""
        with locks.untimed_use(self.worker), self.worker.load(engine, self.workload.plugins, fresh) as loaded:
            yield functools.partial(self.workload.call, loaded)

    # Time and memory

    def timing(self, timed: Timed) -> TimedCalls:
        if not timed.clients and timed.name not in self.workload.selections:
            timed = Timed(clock=timed.clock)  # A latency that selects no calls is about all.
        if timed not in self._timers:
            pinned = self._pin.times(timed.name) if self._pin else {}
            choice = ShapeChoice(pinned, self._only_pinned_shapes)
            self._timers[timed] = self.workload.timer(self.worker, timed, choice)
        return self._timers[timed]

    @property
    def ranking(self) -> TimedCalls:
        """Times what a search ranks routes by."""
        return self.timing(self.ranked_by)

    def race_versus(self, candidate: Candidate, given: ServeToday | None) -> VersusRace | None:
        samples = self.workload.served_samples(self.timing(Timed()).timed(candidate.engine))
        return versus.race(self.workload, self.worker, candidate, samples, given)

    def memory_bytes(self, engine: Engine) -> int:
        if engine.identity not in self._memory:
            workload, whole = self.workload, self.timing(Timed())
            calls = {**workload.largest_calls(), **whole.timed(engine)}
            # A runtime may keep kernels or buffers for each shape that it has seen.
            of_each_shape = by_shape([sample for _, sample in workload.each_sample()]).values()
            with (
                closing(self.worker.twin()) as worker,
                locks.untimed_use(self.worker),
                worker.load(engine, self.workload.plugins) as loaded,
            ):
                for sample in of_each_shape:
                    workload.call(loaded, workload.inputs(sample))
                for shape, mix in calls.items():
                    whole.prepare(loaded, shape, mix)
                self._memory[engine.identity] = worker.ask(Server.memory, loaded.handle)
        return self._memory[engine.identity]

    def load_ms(self, engine: Engine, limit_ms: float) -> float:
        """In a new process that has started its runtime. Noise only adds time, so a miss gets more tries."""
        times: list[float] = []
        while len(times) < _LOAD_TRIES and not any(ms <= limit_ms for ms in times):
            with closing(self.worker.twin()) as worker:
                worker.describe()
                with locks.timing(self.worker):
                    times.append(worker.ask(Server.time_load, engine, self.workload.plugins))
        return min(times)
