"""Writing the nodes that take the place of a quantised one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import TensorProto, helper

from pytest_gpt.core.arrays import Array
from pytest_gpt.models.onnx.precision import graph as edit
from pytest_gpt.models.onnx.precision.products import Product

T = TypeVar("T")

LookUp = Callable[["Writer", str], str]
"""Writes the nodes that read a table at the named indices, and returns the name of their result in fp32."""


class Writer:
    """The new nodes of one graph. Each is named after the node that it stands for, and has that one's knob."""

    def __init__(self, names: edit.Names, weights_in: onnx.GraphProto | None) -> None:
        """New weights go into the graph `weights_in`, or else into the outermost."""
        self._weights_in = weights_in
        self.nodes: list[onnx.NodeProto] = []
        self.replaced = onnx.NodeProto()
        """The node that is being rewritten."""
        self.columns: LookUp | None = None
        """Set by the writer of a product, if the columns of its stored weight can be read as an embedding's rows."""
        self._names = names
        self._shared: dict[Hashable, Any] = {}

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        return self.add_several(operator, inputs, 1, **attributes)[0]

    def add_several(self, operator: str, inputs: Sequence[str], outputs: int, **attributes: Any) -> list[str]:
        name = self.new_name(operator)
        made = [self._names.new(f"{name}:{index}") for index in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, made, name, self.replaced.doc_string, **attributes))
        return made

    def add_main(self, operator: str, *inputs: str, keeps_attributes: bool = False, **attributes: Any) -> str:
        """Add the node that does the replaced one's work. It keeps that one's name, for profilers."""
        result = self.add(operator, *inputs, **attributes)
        self.nodes[-1].name = self.replaced.name
        if keeps_attributes:
            self.nodes[-1].attribute.extend(self.replaced.attribute)
        return result

    def new_name(self, role: str) -> str:
        return self._names.new(f"{self.replaced.name}/{role}")

    def weight(self, role: str, array: Array) -> str:
        """Add a weight, and return its name."""
        return self._names.weight(f"{self.replaced.name}/{role}", array, self._weights_in)

    def once(self, key: Hashable, write: Callable[[], T]) -> T:
        """Call `write` only the first time for each key. Nodes thus share, say, their quantised input."""
        if key not in self._shared:
            self._shared[key] = write()
        return self._shared[key]  # type: ignore[no-any-return]

    def in_fp32(self, name: str, dtype: np.dtype[Any]) -> str:
        """The name of this value in fp32. `dtype` is its type now."""
        if dtype == np.float32:
            return name
        return self.once(name, lambda: self.add("Cast", name, to=TensorProto.FLOAT))

    def operands(self, product: Product, data: str, weight: str) -> tuple[str, str]:
        """The two inputs of the new node, in order. A Gemm becomes a MatMul, so its data may need a Transpose."""
        if product.transposes(1 - product.slot):
            data = self.add("Transpose", data)
        return product.in_order(data, weight)

    def finish(self, result: str, dtype: np.dtype[Any]) -> None:
        """Make the last node's `result`, which is in fp32, the replaced node's output, which is in `dtype`."""
        if dtype != np.float32:
            self.add("Cast", result, to=helper.np_dtype_to_tensor_dtype(dtype))
        self.nodes[-1].output[0] = self.replaced.output[0]
