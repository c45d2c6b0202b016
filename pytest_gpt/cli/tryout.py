"""One route on a tiny model: built, compared with ONNX's own evaluator, and timed."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx.reference import ReferenceEvaluator

from pytest_gpt.cli.tiny_models import TinyModel
from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.job import Job
from pytest_gpt.core.routes import KnobValues
from pytest_gpt.core.text import rounded
from pytest_gpt.store.arrays import write_archive
from pytest_gpt.store.scratch import Scratch
from pytest_gpt.worker import locks
from pytest_gpt.worker.client import Worker, WorkerError
from pytest_gpt.worker.server import Server

_MOST_ERROR = {"fp32": 0.01, "fp16": 0.01, "bf16": 0.03}
"""As a share of the reference's norm. On a GPU, fp32 may round as fp16 does."""
_MOST_QUANTISED_ERROR = 0.2
_TIMED_CALLS = 5


@dataclass(frozen=True)
class Check:
    status: str
    """`ok`, `note`, `warn` or `fail`."""
    subject: str
    message: str


class Tryout:
    """Its builds share their caches, as those of a search do."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._scratch = Scratch()

    def close(self) -> None:
        self._scratch.close()

    def check(self, subject: str, model: TinyModel, route: KnobValues, must_build: bool = True) -> Check:
        try:
            engine = self._build(model, route)
        except WorkerError as fault:
            return Check("fail" if must_build else "note", subject, f"it does not build: {fault}")
        try:
            outputs, ms = self._run(engine, model)
        except WorkerError as fault:
            return Check("fail", subject, f"it does not run: {fault}")
        evaluator = ReferenceEvaluator(model.proto())
        errors = []
        for sample, found in zip(model.samples, outputs, strict=True):
            references = evaluator.run(None, dict(sample))
            for name, reference in zip(evaluator.output_names, references, strict=True):
                errors.append(_error(found.get(name), np.asarray(reference)))
        worst = float(np.max(errors))
        limit = _MOST_ERROR.get(route.get("-precision", "fp32"), _MOST_QUANTISED_ERROR)
        if not worst <= limit:  # So that a NaN fails.
            return Check("fail", subject, f"its outputs are wrong: the error is {worst:.2g}, limit {limit:g}")
        return Check("ok", subject, "; ".join([f"error {worst:.2g}, {rounded(ms)} ms", *engine.notes]))

    def _build(self, model: TinyModel, route: KnobValues) -> Engine:
        shared = self._scratch.path
        source, folder = (Path(tempfile.mkdtemp(dir=shared)) for _ in range(2))
        (source / "model.onnx").write_bytes(model.proto().SerializeToString())
        write_archive(source / "data.zip", ((str(index), one) for index, one in enumerate(model.samples)))
        job = Job(source / "model.onnx", route, {}, model.spans(), [source / "data.zip"], folder, shared)
        with locks.untimed_use(self._worker):
            return self._worker.ask(Server.build, job)

    def _run(self, engine: Engine, model: TinyModel) -> tuple[list[Arrays], float]:
        """The engine's outputs for each sample, and its time for the first."""
        worker = self._worker
        with locks.untimed_use(worker), worker.load(engine) as loaded:
            outputs = [worker.ask(Server.run, loaded.handle, sample) for sample in model.samples]
            calls = [worker.ask(Server.time_once, loaded.handle, "", model.samples[0]) for _ in range(_TIMED_CALLS)]
        return outputs, min(call.ms for call in calls)


def _error(found: Array | None, reference: Array) -> float:
    """The norm of the difference over that of the reference. All but floats must be equal."""
    if found is None or found.shape != reference.shape:
        return np.inf
    if reference.dtype.kind != "f":
        return 0 if np.array_equal(found, reference) else np.inf
    return float(np.linalg.norm(found - reference) / np.linalg.norm(reference))
