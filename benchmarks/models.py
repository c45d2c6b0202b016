"""Models whose work is known."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def chain(layers: int, width: int) -> onnx.ModelProto:
    """Products with one identity matrix, each followed by a ReLU. So depth changes the work and not the output."""
    nodes = []
    for index in range(layers):
        source, result = f"h{index}" if index else "x", f"h{index + 1}" if index + 1 < layers else "y"
        nodes.append(helper.make_node("MatMul", [source, "w"], [f"p{index}"], f"/{index}/MatMul"))
        nodes.append(helper.make_node("Relu", [f"p{index}"], [result], f"/{index}/Relu"))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", width]) for name in "xy")
    graph = helper.make_graph(nodes, "chain", [x], [y], [numpy_helper.from_array(np.eye(width, dtype=np.float32), "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
