"""int8 as integer operators.

Static products of matrices take this form too: under Q/DQ, ONNX Runtime merges one with its bias into a Gemm, which
then runs in fp32.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx.parser
from onnx import TensorProto

from pytest_gpt.core.arrays import Array
from pytest_gpt.models.onnx.precision import graph as edit
from pytest_gpt.models.onnx.precision import grids
from pytest_gpt.models.onnx.precision.dialect import Dialect
from pytest_gpt.models.onnx.precision.grids import Grid
from pytest_gpt.models.onnx.precision.knobs import Recipe
from pytest_gpt.models.onnx.precision.outcome import Stays
from pytest_gpt.models.onnx.precision.products import Constants, Product
from pytest_gpt.models.onnx.precision.writer import Writer

OPSET = 11
DOMAIN = "com.microsoft"

_CONVOLUTION_BY_INT8 = """<ir_version: 8, opset_import: ["": 11]>
    g (uint8[1, 1, 1, 1] x, int8[1, 1, 1, 1] w) => (int32[1, 1, 1, 1] y) { y = ConvInteger (x, w) }"""
"""ONNX Runtime 1.23 has no kernel for it."""


def multiply(
    write: Writer, recipe: Recipe, dialect: Dialect, product: Product, data: str, calibrated: Grid | None, weight: Array
) -> str:
    """Write the product, without its bias, and return the name of its result in fp32.

    With no `calibrated` grid, the activations are scaled at each call.
    """
    if product.node.op_type == "ConvTranspose":
        raise Stays("ConvTranspose has no dynamic int8, so it needs -int8:mode=static")
    axis = recipe.scale_axis(product.output_axis(weight))
    weight_type = recipe.weights
    if product.weight_is_first:  # Integer operators take only uint8 there.
        weight_type = "uint8"
    if not product.is_matrix and not dialect.runs(onnx.parser.parse_model(_CONVOLUTION_BY_INT8)):
        weight_type = "uint8"
    values, grid = grids.to_int8(weight, axis, weight_type, recipe.levels)
    if calibrated:
        steps, step, zero = _calibrated(write, data, calibrated)
    else:
        steps, step, zero = _quantised(write, data)
    zeros = product.in_order(zero, write.weight("zero", np.array(grid.zero.flat[0])))
    stored = write.weight("weight", values)
    operands = write.operands(product, steps, stored)

    def look_up(own: Writer, indices: str) -> str:
        rows = own.add("Cast", own.add("Gather", own.add("Transpose", stored), indices), to=TensorProto.FLOAT)
        return own.add("Mul", rows, own.add("Gather", own.weight("scale", grid.scale[:, None]), indices))

    if product.sums_last_axis and axis == 1 and weight_type == "int8":
        write.columns = look_up
    if product.is_matrix:
        sums = write.add_main("MatMulInteger", *operands, *zeros)
        scale = grid.scale
    else:
        sums = write.add_main("ConvInteger", *operands, *zeros, keeps_attributes=True)
        scale = grids.along(grid.scale, axis, weight.ndim - 1)
    both_scales = write.add("Mul", step, write.weight("scale", scale))
    return write.add("Mul", write.add("Cast", sums, to=TensorProto.FLOAT), both_scales)


def lstm(write: Writer, recipe: Recipe, constants: Constants) -> None:
    """Replace an LSTM by ONNX Runtime's DynamicQuantizeLSTM."""
    node = write.replaced
    if edit.attribute(node, "layout", 0):
        raise Stays("an int8 LSTM cannot have its batch first")
    inputs = _padded(node.input, 8)
    # Both are read before anything is written, since either may make the node stay.
    weights = [_fp32(constants, name) for name in node.input[1:3]]
    for slot, weight in enumerate(weights, 1):
        directions = [grids.to_int8(one.T, recipe.scale_axis(1), recipe.weights, recipe.levels) for one in weight]
        inputs[slot] = write.weight("weight", np.stack([values for values, _ in directions]))
        inputs.append(write.weight("scale", np.stack([grid.scale for _, grid in directions])))
        inputs.append(write.weight("zero", np.stack([grid.zero for _, grid in directions])))
    _replace(write, "DynamicQuantizeLSTM", inputs)
    edit.remove_where(write.nodes[-1].attribute, lambda entry: entry.name == "layout")


def attention(write: Writer, recipe: Recipe, constants: Constants) -> None:
    """Replace ONNX Runtime's fused Attention by its QAttention."""
    node = write.replaced
    data, weight, bias, mask, past, *more = _padded(node.input, 5)
    if any(more) or not bias or edit.attribute(node, "qkv_hidden_sizes", None):
        raise Stays("an int8 Attention needs a bias, and takes no attention bias and no qkv_hidden_sizes")
    values, grid = grids.to_int8(_fp32(constants, weight), recipe.scale_axis(1), recipe.weights, recipe.levels)
    steps, step, zero = _quantised(write, data)
    stored = write.weight("weight", values)
    weight_scale = write.weight("scale", grid.scale)
    weight_zero = write.weight("zero", grid.zero)
    _replace(write, "QAttention", [steps, stored, bias, step, weight_scale, mask, zero, weight_zero, past])


def _padded(inputs: Sequence[str], count: int) -> list[str]:
    """At least `count` inputs, with an empty name for each optional one that the node leaves out."""
    return list(inputs) + [""] * (count - len(inputs))


def _quantised(write: Writer, data: str) -> list[str]:
    """Quantise `data` anew at each call. Return the names of its values in uint8, its scale and its zero point."""
    return write.once(("dynamic", data), lambda: write.add_several("DynamicQuantizeLinear", [data], 3))


def _calibrated(write: Writer, data: str, grid: Grid) -> list[str]:
    """Quantise `data` to a fixed grid. Return the names of its values in uint8, its scale and its zero point."""

    def quantise() -> list[str]:
        scale = write.weight("scale", grid.scale)
        zero = write.weight("zero", grid.zero)
        # As a plain constant it would be folded into the weights' scale, and the product would not be fused.
        step = write.add("DequantizeLinear", write.weight("one", np.array(1, np.uint8)), scale)
        return [write.add("QuantizeLinear", data, scale, zero), step, zero]

    return write.once(("static", data), quantise)


def _fp32(constants: Constants, name: str) -> Array:
    if name in constants:
        weight = constants[name]
        if weight.dtype == np.float32:
            return weight
    raise Stays("its weights are not constants in fp32")


def _replace(write: Writer, operator: str, inputs: list[str]) -> None:
    write.add_main(operator, *inputs, keeps_attributes=True, domain=DOMAIN)
    write.nodes[-1].output[:] = write.replaced.output
