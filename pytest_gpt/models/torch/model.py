"""A `torch.nn.Module` as a model: eager is the reference, and the export is what gets built."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_gpt.core.matched import Span
from pytest_gpt.core.metrics import Array, Arrays
from pytest_gpt.core.problem import Problem, listing, nearest, user_code
from pytest_gpt.data.formats import UNNAMED
from pytest_gpt.data.signature import Signature, Tensor, as_array, fit, kind_of
from pytest_gpt.models.source import Graph
from pytest_gpt.models.torch import variation
from pytest_gpt.models.torch.export import EXPORTERS
from pytest_gpt.models.torch.identity import fingerprint
from pytest_gpt.store.arrays import dtype_named


class TorchModel:
    stated = None
    formats = tuple(EXPORTERS)

    def __init__(self, module: Any, folder: Path) -> None:
        self._module = module
        self._folder = folder
        self._name = type(module).__name__
        self._graphs: dict[str, Graph] = {}
        self.weight_files: list[str] = []
        if isinstance(module, torch.jit.ScriptModule):
            raise Problem(
                "model: a TorchScript module cannot be exported by torch.onnx.export(dynamo=True)",
                "Give the module as it was before torch.jit, or export it yourself and give the ONNX file.",
            )
        if any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            raise Problem(f"model: {self._name} has lazy weights without values", "Load its weights, or call it once.")
        with user_code(f"model: reading the parameters of {self._name}.forward()"):
            parameters = inspect.signature(module.forward).parameters.values()
        self._parameters = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        with user_code(f"model: reading the weights of {self._name}"):
            self.fingerprint = fingerprint(module)

    def signature(self, first: Mapping[str, object]) -> Signature:
        lone = next(iter(self._parameters), "input")
        sample = {lone if name == UNNAMED else name: value for name, value in first.items()}
        weight = next((p for p in self._module.parameters() if p.is_floating_point()), None)
        floats = dtype_named(str(weight.dtype).removeprefix("torch.") if weight is not None else "float32")
        inputs, example = {}, {}
        for name in self._input_names(sample):
            where = f'data: input "{name}" of the first sample'
            array = as_array(sample[name], where)
            inputs[name] = Tensor(floats if kind_of(array.dtype) == "float" else array.dtype, (None,) * array.ndim)
            example[name] = fit(array, inputs[name], where)
        return Signature(inputs, {name: Tensor(array.dtype, None) for name, array in self.eager(example).items()})

    def eager(self, inputs: Arrays) -> dict[str, Array]:
        with user_code(f"model: {self._name}.forward()"), self._evaluating(), torch.no_grad():
            outputs = self._call(self._module, self._tensors(inputs))
        return {name: as_array(tensor, f'model: output "{name}"').copy() for name, tensor in outputs.items()}

    def export(self, format: str, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> Graph:
        if format not in self._graphs:
            own = list(self.eager(example))
            # A variant's unnamed outputs take the reference's names.
            unnamed = len(own) == len(outputs) and all(re.fullmatch(r"output(_\d+)?", name) for name in own)
            with self._evaluating():
                self._graphs[format] = EXPORTERS[format](
                    self._module, self._call, self._tensors(example), spans, outputs if unnamed else own, self._folder
                )
        return self._graphs[format]

    def sources_of_variation(self, example: Arrays) -> list[str]:
        return variation.causes(self._module, lambda: self.eager(example))

    def _input_names(self, sample: Mapping[str, object]) -> list[str]:
        required = [name for name, p in self._parameters.items() if p.default is p.empty]
        named = [name for name in self._parameters if name in sample]
        if named and set(required) <= set(named):
            return named
        # A lone input can go by any name: nn.Sequential calls its own "input".
        keys = [key for key in sample if not re.fullmatch(r"output(_\d+)?", key)]
        if len(keys) == 1 and len(required) <= 1:
            return keys
        stray = [key for key in keys if key not in self._parameters]
        raise Problem(
            f"data: the keys {listing(keys)} do not fit {self._name}.forward({', '.join(self._parameters)})",
            "Name each input after its parameter. " + (nearest(stray[0], self._parameters) if stray else ""),
        )

    def _call(self, module: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
        if len(tensors) == 1 and not tensors.keys() & self._parameters.keys():
            result = module(*tensors.values())
        else:
            result = module(**tensors)
        outputs = dict(_named(result, ""))
        if not outputs:
            raise Problem(f"model: {self._name}.forward() returned no tensor", "Return what the engine should compute.")
        return outputs

    def _tensors(self, arrays: Arrays) -> dict[str, Any]:
        device = next((weight.device for weight in self._module.parameters()), "cpu")
        return {
            name: torch.from_numpy(array.astype(np.float32)).to(device, torch.bfloat16)
            if array.dtype.name == "bfloat16"
            else torch.from_numpy(array.copy()).to(device)
            for name, array in arrays.items()
        }

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = [(part, part.training) for part in self._module.modules()]
        with suppress(NotImplementedError):  # The result of torch.export stays in the mode that it was traced in.
            self._module.eval()
        try:
            yield
        finally:
            for part, training in modes:
                part.training = training


def _named(result: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Name each tensor: by its key or field where it has one, else `output` or `output_N`."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, torch.Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping):
        for key, item in result.items():
            yield from _named(item, f"{name}_{key}" if name else str(key))
    elif isinstance(result, list | tuple):
        for index, item in enumerate(result):
            yield from _named(item, f"{name or 'output'}_{index}")
    elif result is not None:
        raise Problem(
            f'model: output "{name or "output"}" is a {type(result).__name__}, and only tensors can be compared',
            "Wrap the module in one that returns tensors, or a tuple or dict of them.",
        )
