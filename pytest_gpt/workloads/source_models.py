"""Running the source models, whose outputs are the references."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pytest_gpt.backends import registry
from pytest_gpt.core.arrays import Arrays, Span
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.job import Job
from pytest_gpt.data.paths import Paths
from pytest_gpt.models.source import ONNX, ModelSource
from pytest_gpt.worker.client import Loaded, Worker, WorkerError
from pytest_gpt.worker.server import Server

BRING_REFERENCES = "give each sample its references, under the names of the outputs"

RunSource = Callable[[ModelSource, Arrays, str], Arrays]
"""The text says which sample or call the inputs are of."""


@dataclass(frozen=True)
class SourceModels:
    """A module runs here, and ONNX unoptimised on the reference runtime. Any other runs by its backend's default."""

    worker: Worker
    start_worker: Callable[[str], Worker]
    """Gives that of the named backend."""
    paths: Paths
    plugins: list[Path]
    _built: dict[int, Engine] = field(default_factory=dict)

    @contextmanager
    def running(self, spans: Mapping[str, Span] | None = None) -> Iterator[RunSource]:
        """Each is loaded when it is first called. Without `spans`, it is built for that call's shapes."""
        loads: dict[int, Loaded] = {}
        with ExitStack() as stack:

            def run(model: ModelSource, inputs: Arrays, label: str) -> Arrays:
                if model.eager:
                    return model.eager(inputs)
                if id(model) not in loads:
                    own = {name: Span(*[list(array.shape)] * 3) for name, array in inputs.items()}
                    loads[id(model)] = self._load(model, dict(spans or own), stack)
                return _run(loads[id(model)], inputs, label)

            yield run

    def _load(self, model: ModelSource, spans: dict[str, Span], stack: ExitStack) -> Loaded:
        worker, route, format = self.worker, {}, model.formats[0]
        if ONNX in model.formats:
            worker, route, format = self.start_worker(registry.REFERENCE), registry.REFERENCE_ROUTE, ONNX
        try:
            if id(model) not in self._built:
                path, scratch = model.export(format, {}, spans, []).path, self.paths.scratch
                job = Job(path, route, {}, spans, [], Path(tempfile.mkdtemp(dir=scratch)), scratch, self.plugins)
                self._built[id(model)] = worker.ask(Server.build, job)
            return stack.enter_context(worker.load(self._built[id(model)], self.plugins))
        except WorkerError as fault:
            raise fault.problem(
                f"model: {worker.backend.name} cannot load {model.fingerprint.name} to compute the references",
                f"Repair the model, give the library of its custom operators in plugins=, or {BRING_REFERENCES}.",
            ) from None


def _run(loaded: Loaded, inputs: Arrays, label: str) -> Arrays:
    try:
        outputs = loaded.worker.ask(Server.run, loaded.handle, inputs)
    except WorkerError as fault:
        raise fault.problem(f"the source model fails on {label}", "Correct the sample or the model.") from None
    return outputs
