"""A model of Triton's Python backend, which serves the export in this folder through `pytest_gpt.load`.

pytest-gpt copies this file into a repository as it is. All that it knows of an engine is in the export and the config.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

import pytest_gpt

Arrays = dict[str, Any]


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        self._joins_requests = config["max_batch_size"] > 0
        self._scalars = json.loads(config["parameters"]["scalar_inputs"]["string_value"])
        self._types = {one["name"]: triton.triton_string_to_numpy(one["data_type"]) for one in config["output"]}
        folder = Path(__file__).parent
        self._engine = pytest_gpt.load(folder, plugins=sorted(folder.glob("plugins/*")))
        if self._engine.has_state and json.loads(config["parameters"]["called_in_a_loop"]["string_value"]):
            raise ValueError(
                "This engine's loop needs its state, which all clients would share. Serve it through load()."
            )

    def execute(self, requests: list[Any]) -> list[Any]:
        """One response for each request. A request that fails spoils no other."""
        if self._joins_requests and len(requests) > 1:
            try:
                return self._answer_together(requests)
            except ValueError:
                pass  # One of them is at fault, or the engine does not take this batch. Alone, each gets its due.
        return [self._answer_alone(request) for request in requests]

    def finalize(self) -> None:
        self._engine.close()

    def _answer_together(self, requests: list[Any]) -> list[Any]:
        each = [self._inputs(request) for request in requests]
        joined = {name: np.concatenate([inputs[name] for inputs in each]) for name in each[0]}
        ends = np.cumsum([len(next(iter(inputs.values()))) for inputs in each])
        outputs = self._call(joined)
        if any(array.shape[:1] != (ends[-1],) for array in outputs.values()):
            raise ValueError("an output does not have one entry for each row")
        starts = [0, *ends[:-1]]
        return [
            self._response({name: array[start:end] for name, array in outputs.items()})
            for start, end in zip(starts, ends, strict=True)
        ]

    def _answer_alone(self, request: Any) -> Any:
        try:
            return self._response(self._call(self._inputs(request)))
        except ValueError as error:
            return triton.InferenceResponse(error=triton.TritonError(str(error), triton.TritonError.INVALID_ARG))

    def _inputs(self, request: Any) -> Arrays:
        inputs = {}
        for tensor in request.inputs():
            name = tensor.name()
            if name not in self._engine.inputs:  # An engine that the user built may lack an input of its model.
                continue
            array = tensor.as_numpy()
            if array.dtype.hasobject:
                array = _decoded(array, name)
            if name in self._scalars:
                array = array.reshape(())
            inputs[name] = array
        return inputs

    def _call(self, inputs: Arrays) -> Arrays:
        self._engine.reset()  # The last request may have been another client's.
        outputs = self._engine(inputs)
        return {name: np.asarray(outputs[name]) for name in self._types if name in outputs}

    def _response(self, outputs: Arrays) -> Any:
        # Triton has no scalars, and this gives one an axis of size 1.
        tensors = [
            triton.Tensor(name, np.ascontiguousarray(array, self._types[name])) for name, array in outputs.items()
        ]
        return triton.InferenceResponse(tensors)


def _decoded(array: Any, name: str) -> Any:
    try:
        texts = [item.decode() for item in array.flat]
    except UnicodeDecodeError:
        raise ValueError(f'input "{name}" has a string that is not UTF-8. Encode it so.') from None
    return np.array(texts, object).reshape(array.shape)
