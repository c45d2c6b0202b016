"""The nodes that multiply by weights, in each layout that ONNX allows, and the values of those weights."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from pytest_gpt.core.arrays import Array
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import graph as edit

MATRIX = ("MatMul", "Gemm")
CONVOLUTIONS = ("Conv", "ConvTranspose")

_FUSED_MATMUL = "com.microsoft", "FusedMatMul"
_EINSUM = re.compile(r"(?P<rows>[^,]*)(?P<summed>\w),(?P<weight>\w\w)->(?P=rows)(?P<made>\w)")
_OTHER_PRODUCTS = ("Einsum", "FusedMatMul", "FusedGemm", "FusedConv", "DeformConv", "RNN", "GRU", "LSTM", "Attention")
_NOT_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dropout", "DequantizeLinear")


class Constants:
    """The values that do not depend on an input: weights, and what nodes make of weights alone."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.opset = edit.opset(model)
        self._stored = edit.weights(model.graph)
        self._made: dict[str, onnx.NodeProto] = {}
        for node in edit.nodes(model.graph):
            if node.domain not in edit.STANDARD_DOMAINS or node.op_type.startswith(_NOT_FOLDED):
                continue
            if all(name in self for name in node.input if name) and not any(onnx_files.subgraphs(node)):
                self._made.update(dict.fromkeys(edit.outputs_of(node), node))

    def __contains__(self, name: str) -> bool:
        return name in self._stored or name in self._made

    def __getitem__(self, name: str) -> Array:
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        node = self._made[name]
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return numpy_helper.to_array(node.attribute[0].t)
        if node.op_type == "Transpose":  # As of a tied embedding, which is too large to copy without need.
            return self[node.input[0]].transpose(edit.attribute(node, "perm", None))
        from onnx.reference import ReferenceEvaluator  # It takes long to import, and few graphs need it.

        inputs = {source: self[source] for source in node.input if source}
        (value,) = ReferenceEvaluator(node, opsets={"": self.opset}).run([name], inputs)
        return np.asarray(value)


@dataclass(frozen=True)
class Product:
    """A node that multiplies data by a constant weight."""

    node: onnx.NodeProto
    slot: int
    """Which input is the weight."""
    constants: Constants

    @classmethod
    def of(cls, node: onnx.NodeProto, constants: Constants) -> Product | None:
        """The node as a product. None if it is another operator, or has not exactly one constant operand."""
        if _is_matmul_by_another_name(node, constants):
            return cls(node, 1, constants)
        if node.op_type not in (*MATRIX, *CONVOLUTIONS) or node.domain not in edit.STANDARD_DOMAINS:
            return None
        left_is_constant, right_is_constant = (name in constants for name in node.input[:2])
        if right_is_constant and not left_is_constant:
            return cls(node, 1, constants)
        if left_is_constant and not right_is_constant and node.op_type in MATRIX:
            return cls(node, 0, constants)
        return None

    @property
    def weight_is_first(self) -> bool:
        return self.slot == 0

    def in_order(self, for_data: str, for_weight: str) -> tuple[str, str]:
        """The two names, in the order in which the node takes its data and its weight."""
        if self.weight_is_first:
            return for_weight, for_data
        return for_data, for_weight

    @property
    def data(self) -> str:
        return str(self.node.input[1 - self.slot])

    @property
    def bias(self) -> str:
        """The name of the bias. It is empty if there is none."""
        return "".join(self.node.input[2:])

    @property
    def is_matrix(self) -> bool:
        return self.node.op_type not in CONVOLUTIONS

    @property
    def sums_last_axis(self) -> bool:
        """Whether it sums over the last axis of its data, as `x @ weight` does."""
        return self.is_matrix and not self.weight_is_first and not self.transposes(0)

    def transposes(self, slot: int) -> bool:
        """Whether it transposes the input at this place, as a Gemm can."""
        einsum = _einsum(self.node)
        if einsum:
            return slot == 1 and einsum["weight"].endswith(einsum["summed"])
        return bool(edit.attribute(self.node, ("transA", "transB")[slot], 0))

    def weight(self) -> Array:
        """The weight's values. Those of a Gemm are transposed and scaled, so that a MatMul can take them."""
        weight = self.constants[self.node.input[self.slot]]
        if self.transposes(self.slot):
            weight = weight.T
        alpha = edit.attribute(self.node, "alpha", 1)
        if alpha != 1:
            weight = (weight * alpha).astype(weight.dtype)
        return weight

    def output_axis(self, weight: Array) -> int | None:
        """The weight's axis with an entry for each channel of the result. None if runtimes take no scale for each."""
        if self.node.op_type == "Conv":
            return 0
        if self.node.op_type == "ConvTranspose":
            return 1
        if weight.ndim == 2 and not self.weight_is_first:
            return 1
        return None


def multiplies_by_weights(node: onnx.NodeProto, constants: Constants) -> bool:
    """Whether a node that is no `Product` is a layer all the same, whose user would expect it to be quantised."""
    return node.op_type in _OTHER_PRODUCTS and sum(name in constants for name in node.input[:2]) == 1


def _is_matmul_by_another_name(node: onnx.NodeProto, constants: Constants) -> bool:
    """Whether it is an Einsum or a FusedMatMul that multiplies the last axis of its data by a constant matrix."""
    if (node.domain, node.op_type) == _FUSED_MATMUL:
        fits = not any(edit.attribute(node, name, 0) for name in ("transA", "transBatchA", "transBatchB"))
    else:
        fits = _einsum(node) is not None
    return fits and node.input[0] not in constants and node.input[1] in constants and constants[node.input[1]].ndim == 2


def _einsum(node: onnx.NodeProto) -> re.Match[str] | None:
    """The parts of an equation such as `bsi,io->bso` or `...i,oi->...o`. None for any other node."""
    if node.op_type != "Einsum" or node.domain not in edit.STANDARD_DOMAINS:
        return None
    parts = _EINSUM.fullmatch(edit.attribute(node, "equation", b"").decode().replace(" ", ""))
    if parts is None:
        return None
    letters = parts["rows"].replace("...", "") + parts["summed"] + parts["made"]
    all_differ = len(set(letters)) == len(letters)
    if all_differ and set(parts["weight"]) == {parts["summed"], parts["made"]}:
        return parts
    return None
