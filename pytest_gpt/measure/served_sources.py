"""The source models as a team would serve them untuned, on an engine's device and threads: the default of `versus=`.

A module runs in this process, and ONNX on the reference runtime's defaults. Any other file runs on its backend's.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pytest_gpt.backends import registry
from pytest_gpt.core import routes
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.job import Job
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.core.routes import SUPPLIED_ROUTE, Route
from pytest_gpt.core.timing import Call
from pytest_gpt.data.samples import Sample
from pytest_gpt.limits.bench import Candidate, SourceFailed
from pytest_gpt.models.source import ONNX, Servable
from pytest_gpt.worker import locks
from pytest_gpt.worker.client import Worker, WorkerError
from pytest_gpt.worker.server import Server
from pytest_gpt.workloads.workload import Workload


@dataclass(frozen=True)
class _BuiltFiles:
    """The parts whose models are files, as one engine."""

    worker: Worker
    engine: Engine
    name: str


@dataclass(frozen=True)
class ServedSources:
    workload: Workload
    modules: Mapping[str, Servable]
    """By part."""
    files: _BuiltFiles | None
    on_gpu: bool
    threads: int | None
    is_the_engine: bool
    """Whether they come to the very engine that is under test."""

    @contextmanager
    def timers(self, samples: Sequence[Sample]) -> Iterator[tuple[str, list[Callable[[], Call]]]]:
        """What runs, in words; and for each sample a function that times it."""
        with ExitStack() as stack:
            with _failing_as_the_source():
                names, timers = self._start(samples, stack)
            yield " and ".join(dict.fromkeys(names)), [_failing_as_the_source()(timer) for timer in timers]

    def _start(self, samples: Sequence[Sample], stack: ExitStack) -> tuple[list[str], list[Callable[[], Call]]]:
        workload = self.workload
        served = {
            part: stack.enter_context(one.served(self.on_gpu, self.threads)) for part, one in self.modules.items()
        }
        names = [one.name for one in served.values()]
        loaded = None
        if self.files:
            worker = self.files.worker
            loaded = stack.enter_context(worker.load(self.files.engine, _plugins(workload, worker)))
            names.append(self.files.name)
        if loaded and not served:
            return names, [workload.served_timer(loaded, sample) for sample in samples]
        return names, [partial(workload.time_modules, served, loaded, sample) for sample in samples]


def prepare(workload: Workload, worker: Worker, candidate: Candidate) -> ServedSources | None:
    """Build those that are files. None for a guard without a model."""
    models = {part: source.reference for part, source in workload.parts.items()}
    if not all(model.formats for model in models.values()):
        return None
    modules = {part: model for part, model in models.items() if isinstance(model, Servable)}
    on_gpu = worker.describe().device.exclusive
    threads = _threads_of(candidate.route, list(models), worker)
    files = None
    if len(modules) < len(models):
        with _failing_as_the_source():
            files = _built(workload, [part for part in models if part not in modules], worker, threads)
    is_the_engine = files is not None and files.worker is worker and files.engine.identity == candidate.engine.identity
    return ServedSources(workload, modules, files, on_gpu, threads, is_the_engine)


def _threads_of(route: str, parts: Sequence[str], worker: Worker) -> int | None:
    """The most threads that the route gives a part. None if it leaves any part's to the runtime."""
    knob = worker.describe().threads_knob
    if not knob or route == SUPPLIED_ROUTE:
        return None
    counts = [int(routes.within(part, Route.parse(route)).get(knob, 0)) for part in parts]
    return max(counts) if min(counts) > 0 else None


def _built(workload: Workload, parts: Sequence[str], engines_worker: Worker, threads: int | None) -> _BuiltFiles:
    models = {part: workload.parts[part].reference for part in parts}
    worker = engines_worker
    if all(ONNX in model.formats for model in models.values()):
        worker = workload.source_models.start_worker(registry.REFERENCE)
    name = f"the source model on {worker.backend.name}"
    if engines_worker.describe().device.exclusive and not worker.describe().device.exclusive:
        name += " on the CPU, not the GPU"
    route, knob = {}, worker.describe().threads_knob
    if threads and knob:
        route[knob] = str(threads)
        name += f" with {counted(threads, 'thread')}"
    engines, scratch = {}, workload.paths.scratch
    for part, model in models.items():
        spans = workload.usage(part).spans
        path = model.export(model.formats[0], {}, spans, []).path
        job = Job(path, route, {}, spans, [], Path(tempfile.mkdtemp(dir=scratch)), scratch, _plugins(workload, worker))
        with locks.untimed_use(worker):
            engines[part] = worker.ask(Server.build, job)
    return _BuiltFiles(worker, Engine.joined(engines), name)


def _plugins(workload: Workload, worker: Worker) -> list[Path]:
    """Only the guard's own backend can load them."""
    return workload.plugins if worker is workload.source_models.worker else []


@contextmanager
def _failing_as_the_source() -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        raise SourceFailed(problem.headline) from None
    except WorkerError as fault:
        raise SourceFailed(str(fault)) from None
