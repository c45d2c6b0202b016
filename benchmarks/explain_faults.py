"""Faults that are planted in one layer of an ONNX model. In fp32 none of them changes its outputs."""

from __future__ import annotations

import copy
from collections import defaultdict

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pytest_gpt.models import layers


class Planting:
    """A copy of a model, and the node that multiplies by weights in one of its layers."""

    def __init__(self, model: onnx.ModelProto, layer: str) -> None:
        self.model = copy.deepcopy(model)
        self._graph, self._layer = self.model.graph, layer
        self._node = next(node for node in self._graph.node if node.name == layer)
        self._weights = {tensor.name: tensor for tensor in self._graph.initializer}
        self._weight = numpy_helper.to_array(self._weights[self._node.input[1]])
        self._convolves = self._node.op_type == "Conv"

    def outlier(self, factor: float, rng: np.random.Generator) -> onnx.ModelProto:
        """Two channels of the input grow, and the weights undo it. One int8 scale must then cover all channels."""
        scale = np.ones(self._weight.shape[1 if self._convolves else 0], np.float32)
        scale[rng.choice(len(scale), 2, replace=False)] = factor
        scale = scale[:, None, None] if self._convolves else scale
        self._set(1, self._weight / (scale if self._convolves else scale[:, None]))
        grown = self._new("Mul", [self._node.input[0], self._constant("scale", scale)])
        self._graph.node.insert(self._place(self._node), grown)
        self._node.input[0] = grown.output[0]
        return self.model

    def large_product(self, factor: float) -> onnx.ModelProto:
        """The product grows, and the next node scales it back."""
        for slot, name in list(enumerate(self._node.input))[1:]:
            self._set(slot, numpy_helper.to_array(self._weights[name]) * np.float32(factor))
        return self._then("Mul", self._constant("back", np.float32(1 / factor)))

    def wider(self) -> onnx.ModelProto:
        """Twice the output channels, of which the first half is kept."""
        axis = 0 if self._convolves else -1
        for slot, name in list(enumerate(self._node.input))[1:]:
            self._set(slot, np.concatenate([numpy_helper.to_array(self._weights[name])] * 2, axis))
        bounds = {"start": 0, "end": self._weight.shape[axis], "axis": 1 if self._convolves else -1}
        return self._then("Slice", *(self._constant(name, np.array([value])) for name, value in bounds.items()))

    def lost_fusion(self) -> onnx.ModelProto:
        """A node is spelled in a way that no fusion's pattern knows: a ReLU as a Max, and x / y as x * (1 / y)."""
        node = unfusable(self._graph)[self._layer]
        if node.op_type == "Relu":
            node.op_type = "Max"
            node.input.append(self._constant("zero", np.float32(0)))
        else:
            inverse = self._new("Reciprocal", [node.input[1]])
            self._graph.node.insert(self._place(node), inverse)
            node.op_type, node.input[1] = "Mul", inverse.output[0]
        return self.model

    def _then(self, operator: str, *others: str) -> onnx.ModelProto:
        result, self._node.output[0] = self._node.output[0], f"{self._layer}/planted"
        node = self._new(operator, [self._node.output[0], *others])
        node.output[0] = result
        self._graph.node.insert(self._place(self._node) + 1, node)
        del self._graph.value_info[:]
        return self.model

    def _new(self, operator: str, inputs: list[str]) -> onnx.NodeProto:
        """Its name says nothing of the layer."""
        return helper.make_node(operator, inputs, [f"planted {operator} result"], f"planted {operator}")

    def _place(self, node: onnx.NodeProto) -> int:
        return next(index for index, other in enumerate(self._graph.node) if other.name == node.name)

    def _constant(self, name: str, array: np.ndarray | np.float32) -> str:
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(array), f"planted {name}"))
        return f"planted {name}"

    def _set(self, slot: int, array: np.ndarray) -> None:
        name = self._node.input[slot]
        self._weights[name].CopyFrom(numpy_helper.from_array(array.astype(np.float32), name))


def products(model: onnx.ModelProto) -> list[str]:
    """The layers that a fault can be planted in."""
    heads = set(layers.names(model.graph))
    return [node.name for node in model.graph.node if node.name in heads and node.op_type in ("MatMul", "Conv")]


def unfusable(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    """By layer: its ReLU, or the division of its layer norm."""
    makers = defaultdict(str, {name: node.op_type for node in graph.node for name in node.output})
    return {
        layer: node
        for node, layer in zip(graph.node, layers.owners(graph), strict=True)
        if layer and (node.op_type == "Relu" or (node.op_type == "Div" and makers[node.input[1]] == "Sqrt"))
    }


def stored_in_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Each layer's product passes through fp16. ONNX Runtime's own fp16 runs in fp32 on a CPU, and cannot overflow."""
    model, heads = copy.deepcopy(model), set(products(model))
    for index, node in reversed(list(enumerate(model.graph.node))):
        if node.name in heads:
            result, node.output[0] = node.output[0], f"{node.output[0]}/wide"
            narrow = helper.make_node("Cast", [node.output[0]], [f"{result}/narrow"], to=TensorProto.FLOAT16)
            model.graph.node.insert(index + 1, narrow)
            model.graph.node.insert(index + 2, helper.make_node("Cast", narrow.output, [result], to=TensorProto.FLOAT))
    return model
