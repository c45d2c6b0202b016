"""What runs on a Dask worker. Routes run in a process of ours there, so a crash costs the cluster nothing."""

from __future__ import annotations

import dataclasses
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_gpt import __version__
from pytest_gpt.backends import registry
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.job import Job
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.store.arrays import Archive, write_archive
from pytest_gpt.worker.client import Worker, WorkerError
from pytest_gpt.worker.locks import untimed_use
from pytest_gpt.worker.server import Server


@dataclass(frozen=True)
class BuildRequest:
    """One route to build and run on `data`. The job's paths start at the sweep's folder on the Dask worker."""

    sweep: str
    backend: str
    timeout: float
    job: Job
    inputs: list[str]


@dataclass(frozen=True)
class BuildReply:
    """An engine with the `contents` of its files and an archive of its `outputs`; or else a fault."""

    worker: str
    log: str
    engine: Engine | None = None
    contents: list[bytes] = field(default_factory=list)
    outputs: bytes = b""
    status: Verdict = Verdict.OK
    message: str = ""


def describe(backend: str, timeout: float) -> str:
    """The versions and the target of this machine, to compare with those of the one that runs the guard."""
    with closing(Worker(registry.find(backend), timeout)) as worker:
        try:
            platform = worker.describe().device.platform
        except WorkerError as fault:
            return f"no {backend}: {fault}"
    return f"pytest-gpt {__version__} and {platform.runtime} on {platform.target}"


def append(sweep: str, name: str, chunk: bytes, dask_worker: Any) -> None:
    """Receive the next chunk of one of a sweep's files."""
    path = _folder(dask_worker, sweep) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(chunk)


def forget(sweep: str, dask_worker: Any) -> None:
    """End a sweep's processes and delete its files."""
    for key in [key for key in _processes(dask_worker) if key[0] == sweep]:
        _processes(dask_worker).pop(key).close()
    shutil.rmtree(_folder(dask_worker, sweep), ignore_errors=True)


def build_and_run(request: BuildRequest) -> BuildReply:
    """Build a route and run it on `data`. The outputs are judged where the guard runs."""
    from distributed import get_worker

    host = get_worker()
    home = _folder(host, request.sweep)
    worker = _processes(host).setdefault(
        (request.sweep, threading.get_ident()), Worker(registry.find(request.backend), request.timeout)
    )
    with tempfile.TemporaryDirectory(dir=home) as name:
        job = dataclasses.replace(
            request.job,
            model=home / request.job.model,
            samples=[home / path for path in request.job.samples],
            plugins=[home / path for path in request.job.plugins],
            folder=Path(name),
            shared=home,
        )
        try:
            with untimed_use(worker), worker.one_timeout():
                engine = worker.ask(Server.build, job)
                write_archive(job.folder / "outputs.zip", _outputs(worker, engine, job, request.inputs))
        except WorkerError as fault:
            return BuildReply(host.address, worker.take_log(), status=fault.status, message=str(fault))
        contents = [path.read_bytes() for path in engine.paths]
        return BuildReply(host.address, worker.take_log(), engine, contents, (job.folder / "outputs.zip").read_bytes())


def _outputs(worker: Worker, engine: Engine, job: Job, inputs: list[str]) -> Iterator[tuple[str, Arrays]]:
    with Archive(job.samples[0]) as data, worker.load(engine, job.plugins) as loaded:
        for key in data.entries:
            arrays = {name: array for name, array in data[key].items() if name in inputs}
            yield key, worker.ask(Server.run, loaded.handle, arrays)


def _folder(host: Any, sweep: str) -> Path:
    return Path(host.local_directory) / f"pytest-gpt-{sweep}"


def _processes(host: Any) -> dict[tuple[str, int], Worker]:
    """Our processes on this Dask worker, by sweep and thread."""
    processes: dict[tuple[str, int], Worker] = vars(host).setdefault("pytest_gpt_workers", {})
    return processes
