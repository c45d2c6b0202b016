"""A `torch.nn.Module` as a model: eager is the reference, and the export is what gets built."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_gpt.core.matched import Span
from pytest_gpt.core.metrics import Array, Arrays
from pytest_gpt.core.problem import Problem, user_code
from pytest_gpt.data.formats import UNNAMED
from pytest_gpt.data.signature import Signature, Tensor, as_array, fit, kind_of
from pytest_gpt.models.source import Graph
from pytest_gpt.models.torch import variation
from pytest_gpt.models.torch.export import EXPORTERS
from pytest_gpt.models.torch.forward import UNNAMED_OUTPUT, Forward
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
        self._forward = Forward(module)
        with user_code(f"model: reading the weights of {self._name}"):
            self.fingerprint = fingerprint(module)

    def signature(self, first: Mapping[str, object]) -> Signature:
        sample = {self._forward.lone_input if name == UNNAMED else name: value for name, value in first.items()}
        names = self._forward.input_names(sample, lambda some: self._signature_for(some, sample).outputs)
        return self._signature_for(names, sample)

    def _signature_for(self, names: list[str], sample: Mapping[str, object]) -> Signature:
        weight = next((p for p in self._module.parameters() if p.is_floating_point()), None)
        floats = dtype_named(str(weight.dtype).removeprefix("torch.") if weight is not None else "float32")
        inputs, example = {}, {}
        for name in names:
            where = f'data: input "{name}" of the first sample'
            if sample[name] is None:
                raise Problem(
                    f"{where} is None, and an engine takes only tensors",
                    f"Leave it out of the samples, and give the parameter a default: {name}=None.",
                )
            array = as_array(sample[name], where)
            inputs[name] = Tensor(floats if kind_of(array.dtype) == "float" else array.dtype, (None,) * array.ndim)
            example[name] = fit(array, inputs[name], where)
        return Signature(inputs, {name: Tensor(array.dtype, None) for name, array in self.eager(example).items()})

    def eager(self, inputs: Arrays) -> dict[str, Array]:
        with user_code(f"model: {self._name}.forward()"), self._evaluating(), torch.no_grad():
            outputs = self._forward(self._module, self._tensors(inputs))
        return {name: as_array(tensor, f'model: output "{name}"').copy() for name, tensor in outputs.items()}

    def export(self, format: str, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> Graph:
        if format not in self._graphs:
            own = list(self.eager(example))
            # A variant's unnamed outputs take the reference's names.
            unnamed = len(own) == len(outputs) and all(map(UNNAMED_OUTPUT.fullmatch, own))
            with self._evaluating():
                self._graphs[format] = EXPORTERS[format](
                    self._module,
                    self._forward,
                    self._tensors(example),
                    spans,
                    outputs if unnamed else own,
                    self._folder,
                )
        return self._graphs[format]

    def sources_of_variation(self, example: Arrays) -> list[str]:
        return variation.causes(self._module, lambda: self.eager(example))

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
