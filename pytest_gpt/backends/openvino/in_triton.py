"""An engine's properties, as the config of Triton's backend for OpenVINO spells them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_HINT = "INFERENCE_PRECISION_HINT"
_SAME_IN_TRITON = ("INFERENCE_NUM_THREADS", "NUM_STREAMS", "PERFORMANCE_HINT")
_QUANTISED_TYPES = ("i8", "u8", "i4", "u4")


def obstacle(model: Any, properties: Mapping[str, str], stated: Any) -> str:
    """Why Triton would not run the model as `load()` does, or nothing. `stated` is its source's signature."""
    if properties.get(_HINT) != "bf16":
        return "Triton's config cannot keep OpenVINO from computing in bf16 on a CPU that has it"
    for name, value in properties.items():
        if name not in (_HINT, *_SAME_IN_TRITON):
            return f"Triton's config cannot hold -openvino:{name}={value}"
    if any(map(_is_quantised, model.get_ops())):
        return "it is quantised, and only load() keeps its results the same on a CPU with or without VNNI"
    for ports, tensors in ((model.inputs, stated.inputs), (model.outputs, stated.outputs)):
        # Of the names that a port has, Triton knows only this one.
        shapes = {port.get_any_name(): _shape(port) for port in ports}
        if shapes != {name: tensor.shape for name, tensor in tensors.items()}:
            return "OpenVINO states other names or shapes than its model does"
        if any(tensor.dtype.hasobject for tensor in tensors.values()):
            return "Triton's backend for OpenVINO takes no strings"
    return ""


def parameters(properties: Mapping[str, str]) -> dict[str, str]:
    return {"HINT_BF16": "YES", **{name: value for name, value in properties.items() if name in _SAME_IN_TRITON}}


def _is_quantised(node: Any) -> bool:
    if node.get_type_name() == "Constant":
        return node.get_output_element_type(0).get_type_name() in _QUANTISED_TYPES
    return bool(node.get_type_name() == "FakeQuantize")


def _shape(port: Any) -> tuple[int | None, ...] | None:
    shape = port.get_partial_shape()
    if shape.rank.is_dynamic:
        return None
    return tuple(size.get_length() if size.is_static else None for size in shape)
