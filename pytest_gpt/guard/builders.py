"""Building a sweep's next routes ahead of it, in several processes at once."""

from __future__ import annotations

import dataclasses
import os
import queue
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pytest_gpt.backends import cpu
from pytest_gpt.backends.protocol import Engine, Job
from pytest_gpt.core.findings import Tally
from pytest_gpt.core.routes import parse_route
from pytest_gpt.guard.bench import Bench, untimed_use
from pytest_gpt.guard.worker.client import Fault, Worker

_MOST_PROCESSES = 8
_SLOW_SECONDS = 0.3
"""Quicker builds do not pay for starting more processes."""
_FEWEST_ROUTES = 4
_PROCESS_BYTES = 1 << 30
_COPIES = 8
"""Of the model, that a build may hold in memory at once."""


@dataclass(frozen=True)
class Prebuilt:
    """What came back for one route. With neither an engine nor a fault, the sweep builds it itself."""

    engine: Engine | None = None
    tally: Tally | None = None
    fault: Fault | None = None
    log: str = ""

    def take(self, shelf: Path) -> Engine | None:
        if self.fault:
            raise self.fault
        return self.engine.moved_to(shelf) if self.engine else None


class Builders(Protocol):
    def prebuild(self, routes: Sequence[str]) -> dict[str, Prebuilt]:
        """The first few of these routes, or none. It returns when all are done, so none is built during a timing."""


class LocalBuilders:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._workers: list[Worker] = []
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        # A worker ends with the thread that started it, so the threads last as long as the sweep.
        self._threads = ThreadPoolExecutor(_MOST_PROCESSES)

    def prebuild(self, routes: Sequence[str]) -> dict[str, Prebuilt]:
        count = min(self._processes(), len(routes))
        if count < 2 or len(routes) < _FEWEST_ROUTES:
            return {}
        while len(self._workers) < count:
            self._workers.append(self._bench.worker.twin())
            self._idle.put(self._workers[-1])
        case, batch = self._bench.case, routes[: 2 * count]
        jobs = [case.job(parse_route(text), Path(tempfile.mkdtemp(dir=case.places.scratch))) for text in batch]
        with untimed_use(self._bench.device):
            return dict(zip(batch, self._threads.map(self._build, jobs), strict=True))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.retire()

    def _processes(self) -> int:
        # The first builds pay for imports and fill the caches.
        builds = self._bench.builds
        if not self._bench.device.parallel_builds or len(builds) < 3 or min(s for s, _ in builds[1:]) < _SLOW_SECONDS:
            return 1
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        each = _PROCESS_BYTES + _COPIES * max(size for _, size in builds)
        return min(_MOST_PROCESSES, cores, cpu.free_memory() // 2 // each)

    def _build(self, job: Job) -> Prebuilt:
        worker = self._idle.get()
        try:
            with tempfile.TemporaryDirectory(dir=job.folder, ignore_cleanup_errors=True) as folder:
                engine = worker.ask("build", dataclasses.replace(job, folder=Path(folder)))
                kept = engine.moved_to(job.folder)
            return Prebuilt(kept, log=worker.take_log())
        except Fault as fault:  # It may have crashed for lack of memory, so it gets another try alone.
            return Prebuilt(fault=fault if fault.status == "timeout" else None, log=worker.take_log())
        finally:
            self._idle.put(worker)
