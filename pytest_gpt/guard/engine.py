"""The engine under test, as a test's body calls it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pytest_gpt import backends
from pytest_gpt.backends.protocol import Device, Engine, Runner
from pytest_gpt.core.problem import Problem
from pytest_gpt.guard.bench import untimed_use
from pytest_gpt.guard.case import Case
from pytest_gpt.inputs.device import on_device
from pytest_gpt.inputs.signature import fit


class LocalEngine:
    """Loads in pytest's own process, on the first call. The worker has by then shown that this is safe."""

    def __init__(self, device: Device, engine: Engine, case: Case) -> None:
        self._device = device
        self._engine = engine
        self._case = case
        self._runner: Runner | None = None

    def __call__(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        __tracebackhide__ = True
        try:
            bound = self._bind(inputs)
        except Problem as problem:
            raise ValueError(" ".join([f"{problem.headline}.", *(step.text for step in problem.steps)])) from None
        with untimed_use(self._device):
            if self._runner is None:
                self._runner = backends.get(self._device.platform.backend).load(self._engine.files, self._case.plugins)
            return self._runner.run(bound)

    def _bind(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        """A CUDA tensor that fits stays where it is. Any other goes the way of a host array, checks included."""
        self._case.signature.check_names(inputs, "trt_engine")
        bound: dict[str, Any] = {}
        for name, tensor in self._case.signature.inputs.items():
            resident = on_device(inputs[name]) if self._device.platform.backend == "tensorrt" else None
            fits = resident and resident.dtype == tensor.dtype and tensor.takes(resident.shape)
            bound[name] = resident if fits else fit(inputs[name], tensor, f'trt_engine: input "{name}"')
        return bound

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
            self._runner = None
