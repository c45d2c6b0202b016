"""The signature of a model that states none, as an engine shows it."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pytest_gpt.core.arrays import Span
from pytest_gpt.core.job import Job
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.data.paths import Paths
from pytest_gpt.data.signature import Signature, Tensor, as_array
from pytest_gpt.models.opaque import OpaqueFile
from pytest_gpt.models.source import ModelSource
from pytest_gpt.worker.client import Worker, WorkerError
from pytest_gpt.worker.locks import untimed_use
from pytest_gpt.worker.server import Server
from pytest_gpt.workloads.supplied_engine import SuppliedEngine


def signature(
    model: ModelSource,
    supplied: SuppliedEngine | None,
    first: Mapping[str, object],
    worker: Worker,
    plugins: list[Path],
    paths: Paths,
) -> Signature:
    """An engine that cannot state it is given the whole `first` sample. What it does not return are its inputs."""
    with untimed_use(worker):
        try:
            if isinstance(model, OpaqueFile):
                folder = Path(tempfile.mkdtemp(dir=paths.scratch))
                shapes = {name: list(as_array(value, f'data: "{name}"').shape) for name, value in first.items()}
                spans = {name: Span(shape, shape, shape) for name, shape in shapes.items()}
                engine = worker.ask(Server.build, Job(model.path, {}, {}, spans, [], folder, paths.scratch))
            else:
                assert supplied is not None
                engine = supplied.engine
            with worker.load(engine, plugins, fresh=False) as loaded:
                stated = worker.ask(Server.signature, loaded.handle)
                if stated:
                    return stated
                arrays = {name: as_array(value, f'data: "{name}" of the first sample') for name, value in first.items()}
                outputs = worker.ask(Server.run, loaded.handle, arrays)
        except WorkerError as fault:
            if supplied and not isinstance(model, OpaqueFile):
                raise supplied.does_not_run(worker, fault) from None
            raise fault.problem(
                f"model: {model.fingerprint.name} does not run on the first sample, by the default route",
                "Correct the sample or the model. Give each input by name, in the type that the model takes.",
            ) from None
        inputs = {name: array for name, array in arrays.items() if name not in outputs}
        for name in inputs if len(inputs) > 1 else ():
            with suppress(WorkerError), worker.load(engine, plugins, fresh=False) as loaded:
                worker.ask(
                    Server.run, loaded.handle, {other: array for other, array in inputs.items() if other != name}
                )
                raise Problem(
                    f'data: the samples have "{name}", which the engine neither needs nor returns',
                    f"Remove it. If it is a reference, the engine lacks that output: it has {listing(list(outputs))}.",
                )
    return Signature(
        {name: Tensor(array.dtype, (None,) * array.ndim) for name, array in inputs.items()},
        {name: Tensor(array.dtype, None) for name, array in outputs.items()},
    )
