"""Building routes and running their samples on a Dask cluster. All timing stays on this machine."""

from __future__ import annotations

import dataclasses
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pytest_gpt import __version__
from pytest_gpt.core import files
from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.problem import Problem, counted, listing, reason
from pytest_gpt.core.routes import Route
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.measure.bench import Bench
from pytest_gpt.measure.builders import Prebuilt
from pytest_gpt.models.source import ONNX
from pytest_gpt.store.arrays import Archive
from pytest_gpt.worker import remote
from pytest_gpt.worker.client import WorkerError
from pytest_gpt.workloads.judge import Judge

_CONNECT_SECONDS = 10
_CHUNK_BYTES = 64 << 20
_ROUTES_A_WORKER = 3
"""In one batch. Nothing is timed until a batch is back, since a worker may share this machine's device."""


@contextmanager
def connect(address: str, bench: Bench, timeout: float) -> Iterator[Cluster]:
    try:
        import distributed
    except ImportError:
        raise Problem(f"{Placeholder.SCHEDULER} needs Dask", "Install it with: pip install distributed") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise Problem(
            f"{Placeholder.SCHEDULER}: there is no Dask scheduler at {address}: {reason(error, 200)}",
            "Start one with: dask scheduler. Or leave the flag out to tune on this machine.",
            verdict=Verdict.UNAVAILABLE,
        ) from None
    with client:
        cluster = Cluster(client, bench, timeout)
        try:
            cluster.warnings += cluster.enlist()
            yield cluster
        finally:
            cluster.notes.append(cluster.finish())


class Cluster:
    def __init__(self, client: Any, bench: Bench, timeout: float) -> None:
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._client = client
        self._bench = bench
        self._timeout = timeout
        self._sweep = uuid.uuid4().hex
        self._workers: list[str] = []
        self._sent: dict[Path, str] = {}
        self._done: dict[str, int] = {}
        self._enlisted = 0
        self._left_to_us = 0

    def enlist(self) -> list[str]:
        """Choose the workers that would build what this machine builds. Returns warnings for the others."""
        ours = self._bench.device.platform
        wanted = f"pytest-gpt {__version__} and {ours.runtime} on {ours.target}"
        refused = []
        # One at a time, since a worker without this package cannot even read the request.
        for address in self._client.nthreads():
            try:
                found = self._client.run(remote.describe, ours.backend, self._timeout, workers=[address])[address]
            except Exception as error:
                found = reason(error, 200)
            if found == wanted:
                self._workers.append(address)
            else:
                refused.append(f"{address} has {found}")
        self._enlisted = len(self._workers)
        if not refused and not self._workers:
            return ["the Dask scheduler has no workers, so every route was built here; start some with: dask worker"]
        if not self._workers:
            return [f"no Dask worker has {wanted}, so every route was built here; {listing(refused)}"]
        if not refused:
            return []
        return [f"{counted(len(refused), 'Dask worker')} left out, for lack of {wanted}: {listing(refused)}"]

    def prebuild(self, routes: Sequence[Route]) -> dict[Route, Prebuilt]:
        """The first few of these routes. Dask runs a lost worker's again on another; with none left, we do."""
        batch = routes[: max(1, _ROUTES_A_WORKER * len(self._workers))]
        results = dict.fromkeys(batch, Prebuilt())
        requests = {}
        if self._workers:
            requests = {route: self._request(route) for route in batch}
        futures = {
            route: self._client.submit(remote.build_and_run, request, workers=self._workers, pure=False)
            for route, request in requests.items()
            if self._alive()
        }
        while futures and self._alive():
            for route in [route for route, future in futures.items() if future.done()]:
                try:
                    reply = futures.pop(route).result(timeout=self._timeout)
                except Exception:  # Dask has given up on it, or its result was lost.
                    continue
                results[route] = self._received(reply)
            time.sleep(0.02)
        self._left_to_us += sum(result == Prebuilt() for result in results.values())
        return results

    def finish(self) -> str:
        with suppress(Exception):  # The cluster may be gone.
            self._client.run(remote.forget, self._sweep, workers=self._alive(), on_error="ignore")
        lost = self._enlisted - len(self._alive())
        done = f"{counted(sum(self._done.values()), 'route')} built on {counted(len(self._done), 'Dask worker')}"
        if lost:
            done += f"; {counted(lost, 'worker')} lost on the way"
        if self._left_to_us:
            done += f"; {counted(self._left_to_us, 'route')} left to this machine"
        return done

    def _alive(self) -> list[str]:
        try:
            present = self._client.nthreads() if self._client.status == "running" else {}
        except OSError:
            present = {}
        self._workers = [address for address in self._workers if address in present]
        return self._workers

    def _request(self, route: Route) -> remote.BuildRequest:
        workload = self._bench.workload
        job = workload.job(route, Path())
        if job.model not in self._sent and workload.format(workload.parts[""].variant(route)) == ONNX:
            from pytest_gpt.models.onnx import onnx_files

            graph = onnx_files.read_graph(job.model, job.model.name)
            for path in onnx_files.weight_files(graph, job.model.parent, job.model.name):
                self._send(path, f"{len(self._sent)}/{path.relative_to(job.model.parent).as_posix()}", remember=False)
        model, samples, plugins = (
            [Path(self._send(path)) for path in paths] for paths in ([job.model], job.samples, job.plugins)
        )
        job = dataclasses.replace(job, model=model[0], samples=samples, plugins=plugins, shared=Path())
        inputs = list(workload.signature("").inputs)
        return remote.BuildRequest(self._sweep, self._bench.platform.backend, self._timeout, job, inputs)

    def _send(self, path: Path, name: str | None = None, remember: bool = True) -> str:
        """Copy a file to every worker, once. Returns its path there, from the sweep's folder."""
        if path in self._sent:
            return self._sent[path]
        name = name or f"{len(self._sent)}/{path.name}"
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                for address in list(self._workers):
                    try:
                        self._client.run(remote.append, self._sweep, name, chunk, workers=[address])
                    except Exception:  # Lost, or out of disk.
                        self._workers.remove(address)
        if remember:
            self._sent[path] = name
        return name

    def _received(self, reply: remote.BuildReply) -> Prebuilt:
        """The outputs are judged here, so that no function of the user's has to travel."""
        self._done[reply.worker] = self._done.get(reply.worker, 0) + 1
        if reply.engine is None:
            return Prebuilt(fault=WorkerError(reply.message, reply.status), log=reply.log)
        workload = self._bench.workload
        judge = Judge(workload)
        received = []
        folder = Path(tempfile.mkdtemp(dir=workload.paths.scratch))
        for file, content in zip(reply.engine.files, reply.contents, strict=True):
            copy = folder / f"part{file.path.suffix}"
            copy.write_bytes(content)
            received.append(dataclasses.replace(file, path=files.name_by_content(copy, folder)))
        (folder / "outputs.zip").write_bytes(reply.outputs)
        with Archive(folder / "outputs.zip") as outputs:
            for sample in workload.data.items:
                judge.add(sample, outputs[sample.key], self._bench.references[sample], workload.inputs(sample))
        (folder / "outputs.zip").unlink()
        return Prebuilt(dataclasses.replace(reply.engine, files=received), judge.finish(), log=reply.log)
