"""The engine under test, as a test's body calls it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_gpt import backends
from pytest_gpt.backends.protocol import Runner
from pytest_gpt.core.problem import Problem
from pytest_gpt.inputs.signature import Signature


class LocalEngine:
    """Loads in pytest's own process, on the first call. The worker has by then shown that this is safe."""

    def __init__(self, backend: str, path: Path, signature: Signature) -> None:
        self._backend = backend
        self._path = path
        self._signature = signature
        self._runner: Runner | None = None

    def __call__(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        __tracebackhide__ = True
        try:
            bound = self._signature.bind(inputs, "trt_engine")
        except Problem as problem:
            raise ValueError(" ".join([f"{problem.headline}.", *(step.text for step in problem.steps)])) from None
        if self._runner is None:
            self._runner = backends.get(self._backend).load(self._path)
        return self._runner.run(bound)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
            self._runner = None
