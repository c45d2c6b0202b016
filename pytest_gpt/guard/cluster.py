"""--trt-scheduler: building routes and running their samples on a Dask cluster. All timing stays on this machine."""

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
from pytest_gpt.core import accuracy
from pytest_gpt.core.findings import Tally
from pytest_gpt.core.problem import Problem, counted, listing, reason
from pytest_gpt.core.record import Record
from pytest_gpt.core.routes import parse_route
from pytest_gpt.guard.bench import Bench
from pytest_gpt.guard.builders import Prebuilt
from pytest_gpt.guard.references import References
from pytest_gpt.guard.worker import remote
from pytest_gpt.guard.worker.client import Fault
from pytest_gpt.inputs import onnx_files
from pytest_gpt.store import files
from pytest_gpt.store.arrays import Archive

_CONNECT_SECONDS = 10
_CHUNK_BYTES = 64 << 20
_ROUTES_A_WORKER = 3
"""In one batch. Nothing is timed until a batch is back, since a worker may share this machine's device."""


@contextmanager
def connect(address: str, bench: Bench, references: References, timeout: float, record: Record) -> Iterator[Cluster]:
    try:
        import distributed
    except ImportError:
        raise Problem("--trt-scheduler needs Dask", "Install it with: pip install distributed") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise Problem(
            f"--trt-scheduler: there is no Dask scheduler at {address}: {reason(error, 200)}",
            "Start one with: dask scheduler. Or leave the flag out to tune on this machine.",
            verdict="unavailable",
        ) from None
    with client:
        cluster = Cluster(client, bench, references, timeout)
        try:
            record.warnings += cluster.enlist()
            yield cluster
        finally:
            record.notes.append(cluster.finish())


class Cluster:
    def __init__(self, client: Any, bench: Bench, references: References, timeout: float) -> None:
        self._client = client
        self._bench = bench
        self._references = references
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
        return [f"{counted(len(refused), 'Dask worker')} left out, for lack of {wanted}: {listing(refused)}"] * bool(
            refused
        )

    def prebuild(self, routes: Sequence[str]) -> dict[str, Prebuilt]:
        """The first few of these routes. Dask runs a lost worker's again on another; with none left, we do."""
        batch = routes[: max(1, _ROUTES_A_WORKER * len(self._workers))]
        results = dict.fromkeys(batch, Prebuilt())
        orders = {text: self._order(text) for text in batch} if self._workers else {}
        futures = {
            text: self._client.submit(remote.build_and_run, order, workers=self._workers, pure=False)
            for text, order in orders.items()
            if self._alive()
        }
        while futures and self._alive():
            for text in [text for text, future in futures.items() if future.done()]:
                try:
                    answer = futures.pop(text).result(timeout=self._timeout)
                except Exception:  # Dask has given up on it, or its result was lost.
                    continue
                results[text] = self._received(answer)
            time.sleep(0.02)
        self._left_to_us += sum(result == Prebuilt() for result in results.values())
        return results

    def finish(self) -> str:
        with suppress(Exception):  # The cluster may be gone.
            self._client.run(remote.forget, self._sweep, workers=self._alive(), on_error="ignore")
        here = f"; {counted(self._left_to_us, 'route')} left to this machine" if self._left_to_us else ""
        lost = self._enlisted - len(self._alive())
        done = f"{counted(sum(self._done.values()), 'route')} built on {counted(len(self._done), 'Dask worker')}"
        return done + (f"; {counted(lost, 'worker')} lost on the way" if lost else "") + here

    def _alive(self) -> list[str]:
        try:
            present = self._client.nthreads() if self._client.status == "running" else {}
        except OSError:
            present = {}
        self._workers = [address for address in self._workers if address in present]
        return self._workers

    def _order(self, text: str) -> remote.Order:
        case = self._bench.case
        job = case.job(parse_route(text), Path())
        if job.model not in self._sent:
            graph = onnx_files.read_graph(job.model, job.model.name)
            for path in onnx_files.weight_files(graph, job.model.parent, job.model.name):
                self._send(path, f"{len(self._sent)}/{path.relative_to(job.model.parent).as_posix()}", remember=False)
        model, samples, plugins = (
            [Path(self._send(path)) for path in paths] for paths in ([job.model], job.samples, job.plugins)
        )
        job = dataclasses.replace(job, model=model[0], samples=samples, plugins=plugins, shared=Path())
        inputs = list(case.signature.inputs)
        return remote.Order(self._sweep, case.matched.platform.backend, self._timeout, job, inputs)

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

    def _received(self, answer: remote.Answer) -> Prebuilt:
        """The outputs are judged here, so that no function of the user's has to travel."""
        self._done[answer.worker] = self._done.get(answer.worker, 0) + 1
        if answer.engine is None:
            return Prebuilt(fault=Fault(answer.message, answer.status), log=answer.log)
        case, paths, tally = self._bench.case, [], Tally()
        folder = Path(tempfile.mkdtemp(dir=case.places.scratch))
        for path, content in zip(answer.engine.files, answer.contents, strict=True):
            (folder / f"part{path.suffix}").write_bytes(content)
            paths.append(files.name_by_content(folder / f"part{path.suffix}", folder))
        (folder / "outputs.zip").write_bytes(answer.outputs)
        with Archive(folder / "outputs.zip") as outputs:
            for sample in case.data.items:
                inputs, reference = case.data.inputs(sample), self._references[sample]
                tally.add(sample.label, accuracy.judge(case.rules, outputs[sample.key], reference, inputs))
        (folder / "outputs.zip").unlink()
        return Prebuilt(dataclasses.replace(answer.engine, files=paths), tally, log=answer.log)
