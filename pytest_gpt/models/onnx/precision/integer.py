"""int8 as integer operators.

Static products of matrices take this form too: under Q/DQ, ONNX Runtime merges one with its bias into a Gemm, which
then runs in fp32.
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from pytest_gpt.core.arrays import Array
from pytest_gpt.models.onnx.precision import graph as edit
from pytest_gpt.models.onnx.precision import grids
from pytest_gpt.models.onnx.precision.grids import Grid
from pytest_gpt.models.onnx.precision.knobs import Recipe
from pytest_gpt.models.onnx.precision.products import Constants, Product
from pytest_gpt.models.onnx.precision.writer import Stays, Writer

OPSET = 11
DOMAIN = "com.microsoft"


def product(write: Writer, recipe: Recipe, node: Product, data: str, calibrated: Grid | None, weight: Array) -> str:
    """Without the bias. With no grid, the activations are scaled at each call."""
    if node.node.op_type == "ConvTranspose":
        raise Stays("ConvTranspose has no dynamic int8, so it needs -int8:mode=static")
    axis = node.output_axis(weight) if recipe.per_channel else None
    values, grid = grids.to_int8(weight, axis, recipe.weights if node.slot else "uint8", recipe.levels)
    steps, step, zero = _calibrated(write, data, calibrated) if calibrated else _quantised(write, data)
    zeros = zero, write.weight("zero", np.array(grid.zero.flat[0]))
    operands = write.operands(node, steps, write.weight("weight", values))
    operator = "MatMulInteger" if node.is_matrix else "ConvInteger"
    sums = write.add_main(
        operator, *operands, *(zeros if node.slot else zeros[::-1]), keeps_attributes=not node.is_matrix
    )
    scale = grid.scale if node.is_matrix else grids.along(grid.scale, axis, weight.ndim - 1)
    both = write.add("Mul", step, write.weight("scale", scale))
    return write.add("Mul", write.add("Cast", sums, to=TensorProto.FLOAT), both)


def lstm(write: Writer, recipe: Recipe, constants: Constants) -> None:
    node = write.replaced
    if edit.attribute(node, "layout", 0):
        raise Stays("an int8 LSTM cannot have its batch first")
    inputs = [*node.input, *[""] * (8 - len(node.input))]
    for slot, weight in enumerate([_fp32(constants, name) for name in node.input[1:3]], 1):
        sides = [
            grids.to_int8(one.T, 1 if recipe.per_channel else None, recipe.weights, recipe.levels) for one in weight
        ]
        inputs[slot] = write.weight("weight", np.stack([values for values, _ in sides]))
        inputs.append(write.weight("scale", np.stack([grid.scale for _, grid in sides])))
        inputs.append(write.weight("zero", np.stack([grid.zero for _, grid in sides])))
    _replace(write, "DynamicQuantizeLSTM", inputs)
    edit.remove_where(write.nodes[-1].attribute, lambda entry: entry.name == "layout")


def attention(write: Writer, recipe: Recipe, constants: Constants) -> None:
    """ONNX Runtime's own fused operator."""
    node = write.replaced
    inputs: list[str] = [*node.input, *[""] * (5 - len(node.input))]
    data, weight, bias, mask, past, *more = inputs
    if any(more) or not bias or edit.attribute(node, "qkv_hidden_sizes", None):
        raise Stays("an int8 Attention needs a bias, and takes no attention bias and no qkv_hidden_sizes")
    values, grid = grids.to_int8(
        _fp32(constants, weight), 1 if recipe.per_channel else None, recipe.weights, recipe.levels
    )
    steps, step, zero = _quantised(write, data)
    stored, scale, own_zero = map(write.weight, ("weight", "scale", "zero"), (values, grid.scale, grid.zero))
    _replace(write, "QAttention", [steps, stored, bias, step, scale, mask, zero, own_zero, past])


def _quantised(write: Writer, data: str) -> list[str]:
    return write.once(("dynamic", data), lambda: write.add_several("DynamicQuantizeLinear", [data], 3))


def _calibrated(write: Writer, data: str, grid: Grid) -> list[str]:
    def quantise() -> list[str]:
        scale, zero = write.weight("scale", grid.scale), write.weight("zero", grid.zero)
        # As a plain constant it would be folded into the weights' scale, and the product would not be fused.
        step = write.add("DequantizeLinear", write.weight("one", np.array(1, np.uint8)), scale)
        return [write.add("QuantizeLinear", data, scale, zero), step, zero]

    return write.once(("static", data), quantise)


def _fp32(constants: Constants, name: str) -> Array:
    if name not in constants or (weight := constants[name]).dtype != np.float32:
        raise Stays("its weights are not constants in fp32")
    return weight


def _replace(write: Writer, operator: str, inputs: list[str]) -> None:
    write.add_main(operator, *inputs, keeps_attributes=True, domain=DOMAIN)
    write.nodes[-1].output[:] = write.replaced.output
