"""Models whose work is known."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def chain(layers: int, width: int, gain: float = 1.0) -> onnx.ModelProto:
    """Products with one identity matrix, each followed by a ReLU. So depth changes the work and not the output."""
    nodes = []
    for index in range(layers):
        source, result = f"h{index}" if index else "x", f"h{index + 1}" if index + 1 < layers else "y"
        nodes.append(helper.make_node("MatMul", [source, "w"], [f"p{index}"], f"/{index}/MatMul"))
        nodes.append(helper.make_node("Relu", [f"p{index}"], [result], f"/{index}/Relu"))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", width]) for name in "xy")
    graph = helper.make_graph(
        nodes, "chain", [x], [y], [numpy_helper.from_array(gain * np.eye(width, dtype=np.float32), "w")]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def seeded_blocks(count: int, width: int) -> onnx.ModelProto:
    """Blocks of two products with weights of their own, named /N/."""
    rng = np.random.default_rng(0)
    names = ["x", *(f"h{index}" for index in range(2 * count - 1)), "y"]
    nodes, weights = [], []
    for index in range(2 * count):
        place = f"/{index // 2}/{index % 2}"
        weights.append(numpy_helper.from_array(rng.normal(0, (2 / width) ** 0.5, (width, width)).astype("f"), place))
        nodes.append(helper.make_node("MatMul", [names[index], place], [f"p{index}"], f"{place}/MatMul"))
        nodes.append(helper.make_node("Relu", [f"p{index}"], [names[index + 1]], f"{place}/Relu"))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", width]) for name in "xy")
    graph = helper.make_graph(nodes, "blocks", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
