"""Low precision as QuantizeLinear and DequantizeLinear around a node, which the runtime fuses into it.

A node gets a pair of its own on each input, so a layer in floating point that reads the same tensor stays exact.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto

from pytest_gpt.core.arrays import Array
from pytest_gpt.models.onnx.precision import grids
from pytest_gpt.models.onnx.precision.dialect import Dialect
from pytest_gpt.models.onnx.precision.grids import Grid
from pytest_gpt.models.onnx.precision.knobs import Recipe
from pytest_gpt.models.onnx.precision.products import Product
from pytest_gpt.models.onnx.precision.writer import Stays, Writer

OPSETS = {"int8": 13, "fp8": 19, "int4": 21}
TYPED_SCALES_OPSET = 19

_LARGEST_BIAS = 2**30


class Pairs:
    def __init__(self, write: Writer, recipe: Recipe, dialect: Dialect) -> None:
        self._write, self._recipe, self._dialect = write, recipe, dialect
        self.grid_of: dict[str, Grid] = {}
        """The tensors that come out of a pair, and so need no other."""

    def grid(self, span: tuple[float, float] | None, precision: str = "int8") -> Grid:
        if span is None:
            raise Stays("calibration does not see its input, as in a Loop or in a branch that no sample of data takes")
        dtype: DTypeLike = {"fp8": grids.FP8, "int8": self._recipe.activations, "uint8": np.uint8}[precision]
        return grids.for_range(*span, dtype, symmetric=self._dialect.compiles)

    def activation(self, name: str, grid: Grid) -> str:
        if name in self.grid_of:
            return name
        return self._write.once((name, grid.zero.dtype), lambda: self._pair(name, grid))

    def result(self, grid: Grid) -> None:
        """Quantise what the last node gives, for all its readers."""
        last = self._write.nodes[-1]
        name, last.output[0] = last.output[0], self._write.new_name("result")
        self._pair(last.output[0], grid)
        self._write.nodes[-1].output[0] = name
        self.grid_of[name] = grid

    def product(self, node: Product, precision: str, data: str, grid: Grid | None, weight: Array, bias: str) -> str:
        """With no grid the activations stay in floating point. `bias` is a convolution's."""
        write, axis = self._write, node.output_axis(weight) if self._recipe.per_channel else None
        if precision == "fp8":
            stored = self._dequantised(*grids.to_fp8(weight, node.output_axis(weight)), node.output_axis(weight))
        elif (
            grid
            and bias
            and self._dialect.integer_operators
            and node.node.op_type == "Conv"
            and node.bias in node.constants
        ):
            stored, bias = self._with_int32_bias(weight, node.constants[node.bias], self.grid_of.get(data, grid), axis)
        else:
            stored = self.int8_weight(weight, axis)
        operands = write.operands(node, self.activation(data, grid) if grid else data, stored)
        if node.is_matrix:
            return write.add_main("MatMul", *operands)
        return write.add_main(node.node.op_type, *operands, *filter(None, [bias]), keeps_attributes=True)

    def int8_weight(self, weight: Array, axis: int | None) -> str:
        values, grid = grids.to_int8(weight, axis, self._recipe.weights, self._recipe.levels)
        if self._dialect.compiles:
            return self._pair(
                self._write.weight("weight", values * grids.along(grid.scale, axis, values.ndim)), grid, axis
            )
        return self._dequantised(values, grid, axis)

    def _with_int32_bias(self, weight: Array, bias: Array, data: Grid, axis: int | None) -> tuple[str, str]:
        least = grids.largest(bias, axis) / data.scale / _LARGEST_BIAS
        values, grid = grids.to_int8(weight, axis, self._recipe.weights, self._recipe.levels, least)
        scale = np.asarray(grid.scale * data.scale)
        whole = np.rint(bias / scale).astype(np.int32)
        return self._dequantised(values, grid, axis), self._dequantised(
            whole, Grid(scale, np.zeros_like(scale, np.int32)), axis
        )

    def int4_product(self, node: Product, data: str, weight: Array, in_fp16: bool) -> str:
        if not node.sums_last_axis or weight.ndim != 2 or len(weight) % grids.BLOCK:
            raise Stays(f"int4 needs a product by a matrix whose rows are a multiple of {grids.BLOCK}")
        write, (values, scale) = self._write, grids.to_int4(weight)
        stored = map(write.weight, ("weight", "scale"), (values, scale.astype(np.float16) if in_fp16 else scale))
        widened = write.add("DequantizeLinear", *stored, axis=0, block_size=grids.BLOCK)
        if not in_fp16:
            return write.add_main("MatMul", data, widened)
        narrow = write.once(("fp16", data), lambda: write.add("Cast", data, to=TensorProto.FLOAT16))
        return write.add("Cast", write.add_main("MatMul", narrow, widened), to=TensorProto.FLOAT)

    def _dequantised(self, values: Array, grid: Grid, axis: int | None) -> str:
        stored = map(self._write.weight, ("weight", "scale", "zero"), (values, grid.scale, grid.zero))
        return self._write.add("DequantizeLinear", *stored, axis=axis)

    def _pair(self, name: str, grid: Grid, axis: int | None = None) -> str:
        scale, zero = self._write.weight("scale", grid.scale), self._write.weight("zero", grid.zero)
        steps = self._write.add("QuantizeLinear", name, scale, zero, axis=axis)
        return self._write.add("DequantizeLinear", steps, scale, zero, axis=axis)
