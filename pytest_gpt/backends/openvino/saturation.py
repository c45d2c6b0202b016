"""Whether OpenVINO's int8 products saturate. On x86 without VNNI they do, and only 7-bit weights prevent it."""

from __future__ import annotations

from typing import Any

import numpy as np

_SAFE_WEIGHT = 64
"""Two products of it with uint8 values still fit the 16 bits in which they are added."""
_PRODUCTS = ("MatMul", "Convolution", "GroupConvolution", "ConvolutionBackpropData", "GroupConvolutionBackpropData")
_RECURRENT = ("LSTMCell", "LSTMSequence", "GRUCell", "GRUSequence")
_KEEP_THE_GRID = (
    *("Convert", "Subtract", "Multiply"),
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Gather", "Slice", "StridedSlice", "Split", "VariadicSplit"),
    *("Concat", "Broadcast"),
)
"""What may stand between 8-bit values and the product that takes them as integers."""


def happens_in(core: Any) -> bool:
    """Whether products saturate here. One is tried, since an emulator or ONEDNN_MAX_CPU_ISA can hide instructions."""
    import openvino
    import openvino.opset13 as ops

    data = ops.parameter([16, 64], np.float32)
    low, high = np.float32(0), np.float32(255)
    steps = ops.fake_quantize(data, low, high, low, high, 256)
    weights = ops.multiply(ops.convert(ops.constant(np.full((64, 64), 127, np.int8)), np.float32), np.float32(0.5))
    model = openvino.Model([ops.matmul(steps, weights, False, False)], [data])
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": "1"})
    sums = compiled(np.full((16, 64), 255, np.float32))[0]
    return not np.allclose(sums, 64 * 255 * 127 * 0.5, rtol=0.01)


def is_possible_in(model: Any) -> bool:
    """Whether a model has a product of 8-bit values in which neither side is a 7-bit weight."""
    nodes = _nodes(model)
    if not any(node.get_type_name() == "FakeQuantize" for node in nodes):  # Then every product is in floating point.
        return False
    for node in nodes:
        sources = [_source(value.get_node()) for value in node.input_values()]
        if node.get_type_name() in _RECURRENT and any(map(_is_full_range, sources[1:])):
            return True
        if node.get_type_name() in _PRODUCTS:
            left, right = sources[:2]
            has_safe_weight = any(
                one.get_type_name() == "Constant" and not _is_full_range(one) for one in (left, right)
            )
            if _is_full_range(right) and not has_safe_weight:
                return True
    return False


def _nodes(model: Any) -> list[Any]:
    """A model's nodes, including those in the bodies of loops and branches."""
    found = list(model.get_ops())
    for node in list(found):
        if node.get_type_name() == "If":
            found += [*_nodes(node.get_then_body()), *_nodes(node.get_else_body())]
        elif node.get_type_name() in ("Loop", "TensorIterator"):
            found += _nodes(node.get_function())
    return found


def _source(node: Any) -> Any:
    """The node that a value comes from, looking back through those that only move or scale it."""
    while node.get_type_name() in _KEEP_THE_GRID:
        node = node.input_value(0).get_node()
    return node


def _is_full_range(node: Any) -> bool:
    """Whether a node gives 8-bit values that may use more than 7 bits."""
    if node.get_type_name() == "FakeQuantize":
        return int(node.get_attributes()["levels"]) > 128
    kind = node.get_output_element_type(0).get_type_name()
    if kind not in ("i8", "u8"):
        return False
    if node.get_type_name() != "Constant":
        return True
    middle = {"i8": 0, "u8": 128}[kind]  # OpenVINO shifts unsigned weights into int8.
    return int(node.data.min()) < middle - _SAFE_WEIGHT or int(node.data.max()) > middle + _SAFE_WEIGHT
