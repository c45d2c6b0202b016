"""Whether Triton's backend for TensorRT runs a plan as we do. The pin must tell, since an export needs no GPU."""

from __future__ import annotations

from pathlib import Path

from pytest_gpt.backends.triton_form import TritonForm
from pytest_gpt.backends.trt import run_settings
from pytest_gpt.data.signature import Signature
from pytest_gpt.store.pin import Pin

_KEPT_TYPES = ("float32", "float16", "int64", "int32", "int8", "uint8", "bool")
"""A plan takes and gives these just as its ONNX model does."""


def form(files: list[Path], pin: Pin, stated: Signature) -> TritonForm:
    obstacle = _obstacle(pin, stated)
    if obstacle:
        return TritonForm(obstacle=obstacle)
    if not run_settings.uses_cuda_graph(files):
        return TritonForm("tensorrt", on_gpu=True)
    spans = pin.matched.shapes
    if not all(name in spans and spans[name].min == spans[name].max for name in stated.inputs):
        return TritonForm(obstacle="Triton captures CUDA graphs for only a few shapes, and this engine takes a range")
    return TritonForm("tensorrt", optimization="cuda { graphs: true }", on_gpu=True)


def _obstacle(pin: Pin, stated: Signature) -> str:
    route = pin.built_route
    if pin.matched.platform.runtime.partition(" ")[0] != "tensorrt":
        return "Triton cannot load the plans of TensorRT-RTX"
    if route is None:
        return "the pin does not say which profiles and formats a plan of your own has"
    if route.get("-shapes:busy", "0") != "0":
        return "Triton's config must list the profiles of its busy shapes, and only the plan knows how many it has"
    interfaces = {(*outline.inputs, *outline.outputs) for outline in pin.outlines.values()}
    if len(interfaces) > 1 and "-model" in route:
        return "its model's variants differ in their inputs or outputs, and load() converts between them"
    for name, tensor in (*stated.inputs.items(), *stated.outputs.items()):
        if tensor.dtype.name not in _KEPT_TYPES:
            return f'the plan may have another type for "{name}" than its model has'
        if name in stated.inputs and name in stated.outputs:
            return f'"{name}" is both an input and an output, so the plan has another name for it'
    return ""
