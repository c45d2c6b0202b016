"""The form of low precision that TensorRT's parser takes."""

from __future__ import annotations

import functools

import onnx

from pytest_gpt.models.onnx.precision import graph
from pytest_gpt.models.onnx.precision.dialect import Dialect

_NO_FP16 = {"Celu", "MeanVarianceNormalization", "TensorScatter"}
_NO_BF16 = {"ConvTranspose", "GlobalLpPool", "GRU", "HardSwish", "LpNormalization", "LpPool", "Mish", "Shrink"}
"""These build in fp32 and not in that type, as `benchmarks/operator_cases.py` finds. What lacks fp16 lacks bf16."""


def _runs(takes_fp16_scales: bool, model: onnx.ModelProto) -> bool:
    """Whether TensorRT builds this model of one node in the low precision that its inputs have."""
    (node,) = model.graph.node
    if node.op_type in _NO_FP16:
        return False
    in_bf16 = any(value.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16 for value in model.graph.input)
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        # Weights in blocks are widened before their product, so no sum of 8-bit products comes of them.
        return takes_fp16_scales or in_bf16 or graph.attribute(node, "block_size", 0) != 0
    if in_bf16 and node.op_type in _NO_BF16:
        return False
    has_sequence_lengths = node.op_type in ("RNN", "GRU", "LSTM") and any(node.input[4:5])
    return not has_sequence_lengths


def dialect(takes_fp16_scales: bool) -> Dialect:
    return Dialect(compiles=True, runs=functools.partial(_runs, takes_fp16_scales), fp32_bodies=("Scan",))
