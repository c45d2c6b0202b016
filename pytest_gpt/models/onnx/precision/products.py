"""The nodes that multiply by weights, in each layout that ONNX allows, and the values of those weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from pytest_gpt.core.arrays import Array
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import graph as edit

MATRIX = ("MatMul", "Gemm")
CONVOLUTIONS = ("Conv", "ConvTranspose")

_NOT_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dropout", "DequantizeLinear")


class Constants:
    """The values that do not depend on an input: weights, and what nodes make of weights alone."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.opset = edit.opset(model)
        self._stored = {t.name: t for graph in onnx_files.graphs(model.graph) for t in graph.initializer}
        self._made: dict[str, onnx.NodeProto] = {}
        for node in edit.nodes(model.graph):
            plain = node.domain in ("", "ai.onnx") and not node.op_type.startswith(_NOT_FOLDED)
            if plain and all(name in self for name in node.input if name) and not any(onnx_files.subgraphs(node)):
                self._made.update(dict.fromkeys(filter(None, node.output), node))

    def __contains__(self, name: str) -> bool:
        return name in self._stored or name in self._made

    def __getitem__(self, name: str) -> Array:
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        node = self._made[name]
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return numpy_helper.to_array(node.attribute[0].t)
        from onnx.reference import ReferenceEvaluator  # It takes long to import, and few graphs need it.

        inputs = {source: self[source] for source in node.input if source}
        (value,) = ReferenceEvaluator(node, opsets={"": self.opset}).run([name], inputs)
        return np.asarray(value)


@dataclass(frozen=True)
class Product:
    node: onnx.NodeProto
    slot: int
    """Which input is the weight."""
    constants: Constants

    @classmethod
    def of(cls, node: onnx.NodeProto, constants: Constants) -> Product | None:
        if node.op_type not in (*MATRIX, *CONVOLUTIONS) or node.domain not in ("", "ai.onnx"):
            return None
        left, right = (name in constants for name in node.input[:2])
        if left == right or (left and node.op_type in CONVOLUTIONS):
            return None
        return cls(node, int(right), constants)

    @property
    def data(self) -> str:
        return str(self.node.input[1 - self.slot])

    @property
    def bias(self) -> str:
        return "".join(self.node.input[2:])

    @property
    def is_matrix(self) -> bool:
        return self.node.op_type in MATRIX

    @property
    def sums_last_axis(self) -> bool:
        """Of its data."""
        return self.is_matrix and self.slot == 1 and not self.transposes(0)

    def transposes(self, slot: int) -> bool:
        return bool(edit.attribute(self.node, ("transA", "transB")[slot], 0))

    def weight(self) -> Array:
        """That of a Gemm is as a MatMul would take it."""
        stored = self.constants[self.node.input[self.slot]]
        alpha = edit.attribute(self.node, "alpha", 1)
        weight = stored.T if self.transposes(self.slot) else stored
        return weight if alpha == 1 else (weight * alpha).astype(stored.dtype)

    def output_axis(self, weight: Array) -> int | None:
        """The weight's axis that has an entry for each channel of the result, where runtimes take a scale for each."""
        if not self.is_matrix:
            return CONVOLUTIONS.index(self.node.op_type)
        return 1 if self.slot == 1 and weight.ndim == 2 else None
