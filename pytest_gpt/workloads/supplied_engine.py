"""An engine that the user built, and whether it fits the workload."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.data.signature import Signature, kind_of
from pytest_gpt.worker.client import Worker, WorkerError
from pytest_gpt.worker.locks import untimed_use
from pytest_gpt.worker.server import Server
from pytest_gpt.workloads.workload import Usage, Workload

_SAME_MODEL = "Build it from the model that the samples are for."


@dataclass(frozen=True)
class SuppliedEngine:
    name: str
    engine: Engine
    """A copy, so that what is pinned is what was checked."""
    builder: str = ""
    """The source of the function that has just written it, if one has."""

    @classmethod
    def joined(cls, parts: Mapping[str, SuppliedEngine]) -> SuppliedEngine:
        engine = Engine.joined({part: own.engine for part, own in parts.items()})
        return cls(" and ".join(own.name for own in parts.values()), engine)

    def check_fit(self, workload: Workload, worker: Worker, part: str) -> None:
        """Refuse an engine that does not load, or that does not take the samples and give the model's outputs."""
        usage = workload.usage(part)
        try:
            with untimed_use(worker), worker.load(self.engine, workload.plugins, fresh=False) as loaded:
                stated = worker.ask(Server.signature, loaded.handle)
                if stated:
                    self._check_inputs(stated, usage)
                first = workload.first_call(part)
                outputs = worker.ask(Server.run, loaded.handle, {name: first[name] for name in usage.signature.inputs})
        except WorkerError as fault:
            raise self.does_not_run(worker, fault) from None
        if missing := [name for name in usage.signature.outputs if name not in outputs]:
            headline = f'engine: {self.name} has no output "{missing[0]}"; it gives {listing(list(outputs))}'
            raise Problem(headline, _SAME_MODEL)

    def does_not_run(self, worker: Worker, fault: WorkerError) -> Problem:
        platform = worker.describe().device.platform
        return fault.problem(
            f"engine: {self.name} does not load or run with {platform.runtime}",
            f"Build it with that runtime, for these samples. "
            f"For another runtime, name that with {Placeholder.BACKEND}.",
        )

    def _check_inputs(self, stated: Signature, usage: Usage) -> None:
        given = usage.signature.inputs
        for name, tensor in stated.inputs.items():
            if name not in given:
                headline = f'engine: {self.name} takes an input "{name}"; the model takes {listing(list(given))}'
                raise Problem(headline, _SAME_MODEL)
            if kind_of(tensor.dtype) != kind_of(given[name].dtype):
                headline = f'engine: {self.name} takes "{name}" as {tensor.dtype}, and the model as {given[name].dtype}'
                raise Problem(headline, _SAME_MODEL)
            for label, shapes in usage.shapes.items():
                if not tensor.takes(shape := shapes[name]):
                    headline = f'engine: {self.name} takes "{name}" as {tensor}, and {label} has {shape}'
                    raise Problem(headline, "Build it for every sample's shape.")
