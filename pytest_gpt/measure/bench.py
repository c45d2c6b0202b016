"""Building, checking and timing the engines of one workload."""

from __future__ import annotations

import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

from pytest_gpt.backends.protocol import Device
from pytest_gpt.core import accuracy, budget
from pytest_gpt.core.findings import AccuracySummary
from pytest_gpt.core.flat_columns import FlatColumns
from pytest_gpt.core.matched import Platform
from pytest_gpt.core.metrics import Arrays
from pytest_gpt.core.race import Loader, PairedTimer
from pytest_gpt.core.routes import Route
from pytest_gpt.core.timing import Call
from pytest_gpt.data.samples import Sample, Samples
from pytest_gpt.measure.references import References
from pytest_gpt.measure.worker.client import Loaded, Worker, WorkerError
from pytest_gpt.measure.workload import Workload
from pytest_gpt.store import files
from pytest_gpt.store.engine import Engine

_WORTH_SAVING = 0.1
"""In seconds."""


def untimed_use(device: Device) -> AbstractContextManager[object]:
    """On a GPU, any work would spoil another process's timing."""
    return _lock(device) if device.exclusive else nullcontext()


def _lock(device: Device) -> AbstractContextManager[object]:
    return files.machine_lock(f"timing on {device.lock}")


class Bench:
    """Any method can raise the worker's WorkerError."""

    def __init__(self, workload: Workload, worker: Worker) -> None:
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
            with untimed_use(self.device):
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

        with untimed_use(self.device), self.worker.load(engine, self.workload.plugins, fresh=False) as loaded:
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

    def paired_timer(
        self, candidate: Engine, reference: Engine, elsewhere: Worker | None = None, warm: bool = False
    ) -> PairedTimer:
        """A race that has not started. With `elsewhere`, the reference runs in that worker."""
        sides = [(self.worker, candidate), (elsewhere or self.worker, reference)]
        return PairedTimer(self._loader(sides, list(self.workload.timed), warm), list(self.workload.timed))

    def alone(self, engine: Engine, shapes: Sequence[str] | None = None, worker: Worker | None = None) -> Loader:
        return self._loader([(worker or self.worker, engine)], shapes or list(self.workload.timed))

    def calls(self, engine: Engine, loads: int = 1, count: int = 16) -> dict[str, list[Call]]:
        """Timed calls at each shape."""
        loader = self._loader([(self.worker, engine)], list(self.workload.timed), warm=True)
        runs = [budget.time_alone(loader, len(self.workload.timed), count) for _ in range(loads)]
        pooled = [list(itertools.chain(*parts)) for parts in zip(*runs, strict=True)]
        return dict(zip(self.workload.timed, pooled, strict=True))

    def memory_bytes(self, engine: Engine) -> int:
        """This takes a process of its own."""
        if engine.identity not in self._memory:
            self._memory[engine.identity] = self._memory_bytes(engine)
        return self._memory[engine.identity]

    def _memory_bytes(self, engine: Engine) -> int:
        worker = self.worker.twin()
        with closing(worker), untimed_use(self.device), worker.load(engine, self.workload.plugins) as loaded:
            for shape, sample in self.workload.timed.items():
                worker.ask("prepare", loaded.handle, shape, self.workload.data.inputs(sample))
            return int(worker.ask("memory", loaded.handle))

    def _loader(self, sides: Sequence[tuple[Worker, Engine]], shapes: Sequence[str], warm: bool = False) -> Loader:
        """With `warm`, the first load takes an engine that is still loaded. No gate's verdict rests on such a load."""
        count = itertools.count()

        @contextmanager
        def load(order: Sequence[int]) -> Iterator[_Stopwatch]:
            fresh = next(count) > 0 or not warm
            with ExitStack() as stack:
                stack.enter_context(_lock(self.device))
                loaded = {
                    side: stack.enter_context(sides[side][0].load(sides[side][1], self.workload.plugins, fresh))
                    for side in order
                }
                for shape in shapes:
                    inputs = self.workload.data.inputs(self.workload.timed[shape])
                    for one in loaded.values():
                        one.worker.ask("prepare", one.handle, shape, inputs)
                self.clock = loaded[0].clock
                yield _Stopwatch(loaded, shapes)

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
