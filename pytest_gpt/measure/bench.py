"""Building, checking and timing the engines of one workload."""

from __future__ import annotations

import itertools
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from pytest_gpt.core import accuracy, budget
from pytest_gpt.core.findings import AccuracySummary
from pytest_gpt.core.flat_columns import FlatColumns
from pytest_gpt.core.matched import Platform
from pytest_gpt.core.metrics import Arrays
from pytest_gpt.core.race import Loader, PairedTimer
from pytest_gpt.core.routes import Route
from pytest_gpt.core.timing import Call
from pytest_gpt.data.samples import Sample, Samples
from pytest_gpt.measure import survey
from pytest_gpt.measure.locks import timing, untimed_use
from pytest_gpt.measure.references import References
from pytest_gpt.measure.worker.client import Loaded, Worker, WorkerError
from pytest_gpt.measure.workload import Workload
from pytest_gpt.store.engine import Engine

_WORTH_SAVING = 0.1
"""In seconds."""


class Bench:
    """Any method can raise the worker's WorkerError."""

    def __init__(self, workload: Workload, worker: Worker, pinned_shapes: Collection[str] = ()) -> None:
        self._pinned_shapes = pinned_shapes
        self._timed: dict[str, Sample] | None = None
        self.workload = workload
        self.worker = worker
        self.device = worker.describe().device
        self.builds: list[tuple[float, int]] = []
        """The seconds and the engine's bytes, for each build so far."""
        self._memory: dict[tuple[str, ...], int] = {}
        self._hard: set[str] = set()
        self.clock = "wall"
        """Of the latest timing."""

    @property
    def platform(self) -> Platform:
        return self.device.platform

    def build(self, route: Route, engine_dir: Path) -> Engine:
        """Build in a folder of its own, then move the engine's files to `engine_dir`."""
        with tempfile.TemporaryDirectory(dir=self.workload.paths.scratch) as folder:
            job = self.workload.job(route, Path(folder))
            with untimed_use(self.worker):
                start = time.monotonic()
                engine: Engine = self.worker.ask("build", job)
            self.builds.append((time.monotonic() - start, engine.size))
            return engine.moved_to(engine_dir)

    def accuracy(
        self,
        engine: Engine,
        references: References,
        sets: Sequence[Samples],
        flat: FlatColumns | None = None,
        stop_early: bool = False,
    ) -> AccuracySummary:
        """`stop_early` starts with samples that failed before, and ends at a failure if the rest would be slow."""
        summary = AccuracySummary()
        samples = [(part, sample) for part in sets for sample in part.items]
        if stop_early:
            samples.sort(key=lambda entry: entry[1].key not in self._hard)
        unjudged: list[tuple[Sample, Arrays, Arrays]] = []

        def judge() -> None:
            while unjudged:
                sample, inputs, outputs = unjudged.pop()
                failed, reference = summary.failed, references[sample]
                summary.add(sample.label, accuracy.judge(self.workload.rules, outputs, reference, inputs), sample.part)
                if flat:
                    flat.add(outputs, reference)
                if summary.failed > failed:
                    self._hard.add(sample.key)

        with untimed_use(self.worker), self.worker.load(engine, self.workload.plugins, fresh=False) as loaded:
            start = time.monotonic()
            for part, sample in samples:
                inputs = part.inputs(sample)
                try:
                    outputs = self.worker.ask("run", loaded.handle, inputs, meanwhile=judge)
                except WorkerError as fault:
                    raise WorkerError(f"at {sample.label}: {fault}", fault.status) from None
                unjudged.append((sample, inputs, outputs))
                if stop_early:
                    judge()
                    rest = (time.monotonic() - start) * (len(samples) / summary.seen - 1)
                    if summary.failed and rest > _WORTH_SAVING:
                        break
            judge()
        return summary

    @contextmanager
    def running(self, engine: Engine, fresh: bool = False) -> Iterator[Callable[[Arrays], Arrays]]:
        """Untimed calls of one load."""
        with untimed_use(self.worker), self.worker.load(engine, self.workload.plugins, fresh) as loaded:
            yield lambda inputs: self.worker.ask("run", loaded.handle, inputs)

    def timed(self, engine: Engine) -> dict[str, Sample]:
        """The samples that are timed, by shape. The first engine that is asked about decides for the whole run."""
        if self._timed is None:
            every = self.workload.by_shape
            labels = list(every)
            if len(every) > survey.MOST_SHAPES:
                with self._rough_times(engine) as rough_ms:
                    labels = survey.shapes_to_time(labels, self._pinned_shapes, lambda label: rough_ms(every[label]))
            self._timed = {label: every[label] for label in labels}
        return self._timed

    def time_only_pinned_shapes(self) -> None:
        """For the pinned engine itself, whose slowest shape is known."""
        every = self.workload.by_shape
        self._timed = {label: every[label] for label in every if label in self._pinned_shapes} or None

    def slowest_sample(self, engine: Engine) -> Sample:
        """Of all, holdout included: time can depend on a sample's values too."""
        samples = {sample.key: sample for _, sample in self.workload.each_sample()}
        with self._rough_times(engine) as rough_ms:
            return samples[survey.slowest(list(samples), lambda key: rough_ms(samples[key]))[0]]

    def paired_timer(
        self, candidate: Engine, reference: Engine, elsewhere: Worker | None = None, warm: bool = False
    ) -> PairedTimer:
        """A race that has not started. With `elsewhere`, the reference runs in that worker."""
        sides, timed = [(self.worker, candidate), (elsewhere or self.worker, reference)], self.timed(candidate)
        return PairedTimer(self._loader(sides, timed, warm), list(timed))

    def alone(self, engine: Engine, timed: Mapping[str, Sample], worker: Worker | None = None) -> Loader:
        return self._loader([(worker or self.worker, engine)], timed)

    def calls(self, engine: Engine, loads: int = 1, count: int = 16) -> dict[str, list[Call]]:
        """Timed calls at each shape."""
        timed = self.timed(engine)
        loader = self._loader([(self.worker, engine)], timed, warm=True)
        runs = [budget.time_alone(loader, len(timed), count) for _ in range(loads)]
        pooled = [list(itertools.chain(*parts)) for parts in zip(*runs, strict=True)]
        return dict(zip(timed, pooled, strict=True))

    def memory_bytes(self, engine: Engine) -> int:
        """This takes a process of its own."""
        if engine.identity not in self._memory:
            worker, samples = self.worker.twin(), {**self.workload.by_size, **self.timed(engine)}
            with closing(worker), untimed_use(self.worker), worker.load(engine, self.workload.plugins) as loaded:
                for shape, sample in samples.items():
                    worker.ask("prepare", loaded.handle, shape, self.workload.inputs(sample))
                self._memory[engine.identity] = worker.ask("memory", loaded.handle)
        return self._memory[engine.identity]

    @contextmanager
    def _rough_times(self, engine: Engine) -> Iterator[Callable[[Sample], float]]:
        with untimed_use(self.worker), self.worker.load(engine, self.workload.plugins, fresh=False) as loaded:
            yield lambda sample: self.worker.ask("time_once", loaded.handle, self.workload.inputs(sample))

    def _loader(
        self, sides: Sequence[tuple[Worker, Engine]], timed: Mapping[str, Sample], warm: bool = False
    ) -> Loader:
        """With `warm`, the first load takes an engine that is still loaded. No gate's verdict rests on such a load."""
        count = itertools.count()

        @contextmanager
        def load(order: Sequence[int]) -> Iterator[_Stopwatch]:
            fresh = next(count) > 0 or not warm
            with ExitStack() as stack:
                stack.enter_context(timing(self.worker))
                loaded = {
                    side: stack.enter_context(sides[side][0].load(sides[side][1], self.workload.plugins, fresh))
                    for side in order
                }
                for shape, sample in timed.items():
                    inputs = self.workload.inputs(sample)
                    for one in loaded.values():
                        one.worker.ask("prepare", one.handle, shape, inputs)
                self.clock = loaded[0].clock
                yield _Stopwatch(loaded, list(timed))

        return load


class _Stopwatch:
    def __init__(self, loaded: dict[int, Loaded], shapes: Sequence[str]) -> None:
        self._shapes = shapes
        self._loaded = loaded
        self.clock = loaded[0].clock
        self.single_threaded = all(one.single_threaded for one in loaded.values())

    def time(self, shape: int, sides: Sequence[int]) -> list[Call]:
        order = [self._loaded[side] for side in sides]
        if len({one.worker for one in self._loaded.values()}) == 1:
            return list(order[0].worker.ask("time", self._shapes[shape], [one.handle for one in order]))
        # A process that has just woken is cold, so across two workers each timed call follows an untimed one.
        return [one.worker.ask("time", self._shapes[shape], [one.handle] * 2)[1] for one in order]
