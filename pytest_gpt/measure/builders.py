"""Building a sweep's next routes ahead of it, in several processes at once."""

from __future__ import annotations

import dataclasses
import itertools
import queue
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pytest_gpt.backends import cpu
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.job import Job
from pytest_gpt.core.routes import Route
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.limits.accuracy.summary import AccuracySummary
from pytest_gpt.measure.bench import Bench
from pytest_gpt.worker.client import Worker, WorkerError
from pytest_gpt.worker.locks import untimed_use
from pytest_gpt.worker.server import Server

_MOST_PROCESSES = 8
_SLOW_SECONDS = 0.3
"""Quicker builds do not pay for starting more processes."""
_LARGE_BYTES = 20_000_000
"""No engine of this size builds that quickly."""
_FEWEST_ROUTES = 4
_ROUTES_A_PROCESS = 4
_PROCESS_BYTES = 1 << 30
_COPIES = 8
"""Of the model, that a build may hold in memory at once."""


@dataclass(frozen=True)
class Prebuilt:
    """What came back for one route. With neither an engine nor a fault, the sweep builds it itself."""

    engine: Engine | None = None
    summary: AccuracySummary | None = None
    fault: WorkerError | None = None
    log: str = ""
    kernels: bytes = b""
    """What the engine's first load would compile."""

    def take(self, worker: Worker, engine_dir: Path) -> Engine | None:
        if self.fault:
            raise self.fault
        if self.engine and self.kernels:
            worker.ask(Server.adopt, self.engine, self.kernels)
        if not self.engine:
            return None
        return self.engine.moved_to(engine_dir)


class Builders(Protocol):
    notes: list[str]
    """For the guard's record, once the builders are closed."""
    warnings: list[str]

    def prebuild(self, routes: Sequence[Route]) -> dict[Route, Prebuilt]:
        """The first few of these routes, or none. It returns when all are done, so none is built during a timing."""


class LocalBuilders:
    def __init__(self, bench: Bench, hurried: bool) -> None:
        """A `hurried` sweep has a budget, which it checks only between batches."""
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._bench = bench
        self._routes_a_process = 1 if hurried else _ROUTES_A_PROCESS
        self._workers: list[Worker] = []
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        # A worker ends with the thread that started it, so the threads last as long as the sweep.
        self._threads = ThreadPoolExecutor(_MOST_PROCESSES)

    def prebuild(self, routes: Sequence[Route]) -> dict[Route, Prebuilt]:
        if "" not in self._bench.workload.parts:  # Most routes of several parts share all builds but one.
            return {}
        routes = list(itertools.takewhile(self._times_no_kernels, routes))
        count = 0
        if len(routes) >= _FEWEST_ROUTES:
            count = min(self._processes(), len(routes))
        if count > 1:
            while len(self._workers) < count:
                self._workers.append(self._bench.worker.twin(untimed=True))
                self._idle.put(self._workers[-1])
        workload = self._bench.workload
        device = self._bench.device
        batch = routes[: self._routes_a_process * len(self._workers)]
        if not batch:
            return {}
        jobs = [workload.job(route, Path(tempfile.mkdtemp(dir=workload.paths.scratch))) for route in batch]
        samples = []
        if device.compiles_on_load:
            for mix in workload.traffic().by_size.values():
                samples += [call.inputs() for call in mix]
        with untimed_use(self._bench.worker):
            return dict(zip(batch, self._threads.map(lambda job: self._build(job, samples), jobs), strict=True))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.retire()

    def _times_no_kernels(self, route: Route) -> bool:
        knobs = self._bench.worker.describe().knobs
        switches = [name for name in self._bench.device.timing_knobs if name in knobs]
        return all(knobs[name].meaning(route.get(name, knobs[name].default)) == "off" for name in switches)

    def _processes(self) -> int:
        builds = self._bench.builds
        device = self._bench.device
        if not builds or not device.parallel_builds:
            return 1
        # The first builds pay for imports and fill the caches.
        slow = len(builds) >= 3 and min(seconds for seconds, _ in builds[1:]) >= _SLOW_SECONDS
        if not (slow or any(size >= _LARGE_BYTES for _, size in builds) or device.compiles_on_load):
            return 1
        return min(_MOST_PROCESSES, cpu.usable_cores(), cpu.free_memory() // 2 // self._bytes_a_process())

    def _bytes_a_process(self) -> int:
        return _PROCESS_BYTES + _COPIES * max(size for _, size in self._bench.builds)

    def _build(self, job: Job, samples: Sequence[Arrays]) -> Prebuilt:
        worker = self._idle.get()
        kept = None
        try:
            with (
                worker.one_timeout(),
                tempfile.TemporaryDirectory(dir=job.folder, ignore_cleanup_errors=True) as folder,
            ):
                kept = worker.ask(Server.build, dataclasses.replace(job, folder=Path(folder))).moved_to(job.folder)
                kernels = b""
                if samples:
                    kernels = worker.ask(Server.precompile, kept, job.plugins, samples)
            if worker.ask(Server.peak_memory) > self._bytes_a_process():  # It keeps all that it has used.
                worker.close()
            return Prebuilt(kept, log=worker.take_log(), kernels=kernels)
        except WorkerError as fault:
            if fault.status is Verdict.TIMEOUT:
                return Prebuilt(kept, fault=fault, log=worker.take_log())
            # It may have crashed for lack of memory, so it gets another try alone.
            return Prebuilt(kept, log=worker.take_log())
        finally:
            self._idle.put(worker)
