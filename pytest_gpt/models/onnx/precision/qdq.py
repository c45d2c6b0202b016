"""Low precision as QuantizeLinear and DequantizeLinear around a node, which the runtime fuses into it.

A node gets a pair of its own on each input, so a layer in floating point that reads the same tensor stays exact.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto

from pytest_gpt.core.arrays import Array
from pytest_gpt.models.onnx.precision import grids
from pytest_gpt.models.onnx.precision.blocks import Blocks
from pytest_gpt.models.onnx.precision.dialect import Dialect
from pytest_gpt.models.onnx.precision.grids import Grid
from pytest_gpt.models.onnx.precision.knobs import Recipe
from pytest_gpt.models.onnx.precision.outcome import Stays
from pytest_gpt.models.onnx.precision.products import Product
from pytest_gpt.models.onnx.precision.writer import Writer

OPSETS = {"int8": 13, "fp8": 19, "int4": 21, "block8": 21}
TYPED_SCALES_OPSET = 19

_LARGEST_BIAS = 2**30


class Pairs:
    """Writes the Q/DQ pairs of one graph."""

    def __init__(self, write: Writer, recipe: Recipe, dialect: Dialect) -> None:
        self._write = write
        self._recipe = recipe
        self._dialect = dialect
        self.grid_of: dict[str, Grid] = {}
        """The tensors that come out of a pair, and so need no other."""

    def grid(self, span: tuple[float, float] | None, precision: str = "int8") -> Grid:
        """The grid for activations whose calibrated range is `span`."""
        if span is None:
            raise Stays("calibration does not see its input, as in a Loop or in a branch that no sample of data takes")
        dtype: DTypeLike = {"fp8": grids.FP8, "int8": self._recipe.activations, "uint8": np.uint8}[precision]
        return grids.for_range(*span, dtype, symmetric=self._dialect.compiles)

    def activation(self, name: str, grid: Grid) -> str:
        """The name of this tensor after a pair. One is added unless it has come out of one already."""
        if name in self.grid_of:
            return name
        return self._write.once((name, grid.zero.dtype), lambda: self._pair(name, grid))

    def result(self, grid: Grid) -> None:
        """Quantise what the last node gives, for all its readers."""
        last = self._write.nodes[-1]
        name = last.output[0]
        last.output[0] = self._write.new_name("result")
        self._pair(last.output[0], grid)
        self._write.nodes[-1].output[0] = name
        self.grid_of[name] = grid

    def multiply(self, product: Product, precision: str, data: str, grid: Grid | None, weight: Array, bias: str) -> str:
        """Write the product in int8 or fp8, and return its result's name. Only a convolution's includes the `bias`.

        With no grid the activations stay in floating point.
        """
        channels = product.output_axis(weight)
        axis = self._recipe.scale_axis(channels)
        if precision == "fp8":
            values, weight_grid = grids.to_fp8(weight, channels)
            stored = self._dequantised(values, weight_grid, channels)
        elif grid and bias and self._takes_int32_bias(product):
            data_grid = self.grid_of.get(data, grid)
            stored, bias = self._with_int32_bias(weight, product.constants[product.bias], data_grid, axis)
        else:
            stored = self.int8_weight(weight, axis)
        if grid:
            data = self.activation(data, grid)
        inputs = list(self._write.operands(product, data, stored))
        if product.is_matrix:
            return self._write.add_main("MatMul", *inputs)
        if bias:
            inputs.append(bias)
        return self._write.add_main(product.node.op_type, *inputs, keeps_attributes=True)

    def int8_weight(self, weight: Array, axis: int | None) -> str:
        """Store a weight in int8, and return the name of its values in fp32."""
        values, grid = grids.to_int8(weight, axis, self._recipe.weights, self._recipe.levels)
        if not self._dialect.compiles:
            return self._dequantised(values, grid, axis)
        rounded = values * grids.along(grid.scale, axis, values.ndim)
        return self._pair(self._write.weight("weight", rounded), grid, axis)

    def _takes_int32_bias(self, product: Product) -> bool:
        return self._dialect.integer_operators and product.node.op_type == "Conv" and product.bias in product.constants

    def _with_int32_bias(self, weight: Array, bias: Array, data: Grid, axis: int | None) -> tuple[str, str]:
        """Store a weight in int8 and its bias in int32, and return the names of both in fp32."""
        # The bias has the product of both scales, so tiny weights would make it overflow.
        least = grids.largest(bias, axis) / data.scale / _LARGEST_BIAS
        values, grid = grids.to_int8(weight, axis, self._recipe.weights, self._recipe.levels, least)
        bias_scale = np.asarray(grid.scale * data.scale)
        bias_grid = Grid(bias_scale, np.zeros_like(bias_scale, np.int32))
        bias_values = np.rint(bias / bias_scale).astype(np.int32)
        return self._dequantised(values, grid, axis), self._dequantised(bias_values, bias_grid, axis)

    def multiply_blocks(self, data: str, weight: Blocks, in_fp16: bool) -> str:
        """Write the product by a weight whose zero points are in the middle. Returns its result's name, in fp32."""
        write = self._write
        _, size, outputs = weight.values.shape
        signed = (weight.values.reshape(-1, outputs) - weight.zero.flat[0]).view(np.int8)
        stored = write.weight("weight", signed.astype(ml_dtypes.int4) if weight.bits == 4 else signed)
        scale = weight.scale.astype(np.float16 if in_fp16 else np.float32)
        widened = write.add("DequantizeLinear", stored, write.weight("scale", scale), axis=0, block_size=size)
        if not in_fp16:
            return write.add_main("MatMul", data, widened)
        narrow = write.once(("fp16", data), lambda: write.add("Cast", data, to=TensorProto.FLOAT16))
        return write.add("Cast", write.add_main("MatMul", narrow, widened), to=TensorProto.FLOAT)

    def _dequantised(self, values: Array, grid: Grid, axis: int | None) -> str:
        stored = self._write.weight("weight", values)
        scale = self._write.weight("scale", grid.scale)
        zero = self._write.weight("zero", grid.zero)
        return self._write.add("DequantizeLinear", stored, scale, zero, axis=axis)

    def _pair(self, name: str, grid: Grid, axis: int | None = None) -> str:
        scale = self._write.weight("scale", grid.scale)
        zero = self._write.weight("zero", grid.zero)
        steps = self._write.add("QuantizeLinear", name, scale, zero, axis=axis)
        return self._write.add("DequantizeLinear", steps, scale, zero, axis=axis)
