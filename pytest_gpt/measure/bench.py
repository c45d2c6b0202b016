"""Building, checking and timing the engines of one workload."""

from __future__ import annotations

import functools
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from pytest_gpt.core import routes
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.routes import Route
from pytest_gpt.core.specs import ThroughputSpec
from pytest_gpt.data.samples import Sample, Samples
from pytest_gpt.limits.accuracy.flat_columns import FlatColumns
from pytest_gpt.worker.client import Worker, WorkerError
from pytest_gpt.worker.locks import timing, untimed_use
from pytest_gpt.workloads.judge import Judge
from pytest_gpt.workloads.loop.loop import Loop, RunFailed
from pytest_gpt.workloads.references import References
from pytest_gpt.workloads.timed_calls import TimedCalls, TimedRuns
from pytest_gpt.workloads.workload import Workload

THROUGHPUT = "throughput"
"""Its name among those of the latencies."""

_WORTH_SAVING = 0.1
"""In seconds."""
_KEPT_BUILDS = 3
"""Of each part, since a search changes one part at a time."""
_LOAD_TRIES = 3


class Bench:
    """Any method can raise the worker's WorkerError."""

    def __init__(
        self,
        workload: Workload,
        worker: Worker,
        pinned_shapes: Mapping[str, Collection[str]],
        throughput: ThroughputSpec | None = None,
    ) -> None:
        """`pinned_shapes` are by the latency's name. With a `throughput`, engines are ranked by that."""
        self.workload = workload
        self.worker = worker
        self.device = worker.describe().device
        self.builds: list[tuple[float, int]] = []
        """The seconds and the engine's bytes, for each build so far."""
        self._memory: dict[tuple[str, ...], int] = {}
        self._hard: set[str] = set()
        self._parts: dict[str, dict[str, Engine]] = {part: {} for part in workload.parts}
        whole = TimedRuns if isinstance(workload, Loop) else TimedCalls
        self.timings: dict[str, TimedCalls] = {"": whole(workload, worker, pinned_shapes.get("", ()))}
        for name in workload.selections:
            self.timings[name] = TimedCalls(workload, worker, pinned_shapes.get(name, ()), name)
        if clients := throughput.clients if throughput else 0:
            self.timings[THROUGHPUT] = TimedCalls(workload, worker, pinned_shapes.get(THROUGHPUT, ()), clients=clients)
        self.ranking = self.timings[THROUGHPUT if clients else ""]

    @property
    def platform(self) -> Platform:
        return self.device.platform

    def timing(self, latency: str) -> TimedCalls:
        """A latency that selects no calls is about all."""
        return self.timings.get(latency) or self.timings[""]

    def build(self, route: Route, engine_dir: Path) -> Engine:
        if "" in self.workload.parts:
            return self._build("", route, engine_dir)
        parts = {part: self._part(part, routes.within(part, route)) for part in self.workload.parts}
        return Engine.joined(parts).linked_to(engine_dir)

    def accuracy(
        self,
        engine: Engine,
        references: References,
        sets: Sequence[Samples],
        flat: FlatColumns | None = None,
        stop_early: bool = False,
    ) -> Judge:
        """`stop_early` starts with samples that failed before, and ends at a failure if the rest would be slow."""
        judge = Judge(self.workload)
        summary = judge.summary
        samples = [sample for part in sets for sample in part.items]
        if stop_early:
            samples.sort(key=lambda sample: sample.key not in self._hard)
        unjudged: list[tuple[Sample, Arrays, Arrays]] = []

        def catch_up() -> None:
            while unjudged:
                sample, inputs, outputs = unjudged.pop()
                failed, reference = summary.failed, references[sample]
                judge.add(sample, outputs, reference, inputs)
                if flat:
                    flat.add(outputs, reference)
                if summary.failed > failed:
                    self._hard.add(sample.key)

        with untimed_use(self.worker), self.worker.load(engine, self.workload.plugins, fresh=False) as loaded:
            start = time.monotonic()
            for sample in samples:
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
                    rest = (time.monotonic() - start) * (len(samples) / summary.seen - 1)
                    if summary.failed and rest > _WORTH_SAVING:
                        return judge
            catch_up()
        judge.finish()
        return judge

    @contextmanager
    def running(self, engine: Engine, fresh: bool = False) -> Iterator[Callable[[Arrays], Arrays]]:
        """Untimed runs of one load."""
        with untimed_use(self.worker), self.worker.load(engine, self.workload.plugins, fresh) as loaded:
            yield functools.partial(self.workload.call, loaded)

    def memory_bytes(self, engine: Engine) -> int:
        """This takes a process of its own."""
        if engine.identity not in self._memory:
            worker, whole = self.worker.twin(), self.timings[""]
            replays = {**self.workload.largest_calls(), **whole.timed(engine)}
            with closing(worker), untimed_use(self.worker), worker.load(engine, self.workload.plugins) as loaded:
                for shape, replay in replays.items():
                    whole.prepare(loaded, shape, replay)
                self._memory[engine.identity] = worker.ask("memory", loaded.handle)
        return self._memory[engine.identity]

    def load_ms(self, engine: Engine, limit_ms: float) -> float:
        """In a new process that has started its runtime. Noise only adds time, so a miss gets more tries."""
        times: list[float] = []
        while len(times) < _LOAD_TRIES and not any(ms <= limit_ms for ms in times):
            with closing(self.worker.twin()) as worker:
                worker.describe()
                with timing(self.worker):
                    times.append(worker.ask("time_load", engine, self.workload.plugins))
        return min(times)

    def _part(self, part: str, route: Route) -> Engine:
        if supplied := self.workload.parts[part].supplied:
            return supplied
        known, text = self._parts[part], routes.text_of(route)
        if text not in known:
            folder = Path(tempfile.mkdtemp(dir=self.workload.paths.scratch))
            try:
                known[text] = self._build(part, route, folder)
            except WorkerError as fault:
                raise WorkerError(f"{part}: {fault}", fault.status) from None
        known[text] = known.pop(text)
        if len(known) > _KEPT_BUILDS:
            shutil.rmtree(known.pop(next(iter(known))).files[0].parent)
        return known[text]

    def _build(self, part: str, route: Route, engine_dir: Path) -> Engine:
        """Build in a folder of its own, then move the engine's files to `engine_dir`."""
        with tempfile.TemporaryDirectory(dir=self.workload.paths.scratch) as folder:
            job = self.workload.job(route, Path(folder), part)
            with untimed_use(self.worker):
                start = time.monotonic()
                engine: Engine = self.worker.ask("build", job)
            self.builds.append((time.monotonic() - start, engine.size))
            return engine.moved_to(engine_dir)
