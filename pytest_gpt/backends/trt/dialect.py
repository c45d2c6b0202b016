"""The form of low precision that TensorRT's parser takes."""

from __future__ import annotations

import onnx

from pytest_gpt.models.onnx.precision.dialect import Dialect

_LACKING: dict[int, set[str]] = {onnx.TensorProto.FLOAT16: set(), onnx.TensorProto.BFLOAT16: set()}
"""The operators that build in fp32 and not in that type, as `benchmarks/operator_cases.py` finds them."""


def _runs(model: onnx.ModelProto) -> bool:
    operator = model.graph.node[0].op_type
    return not any(operator in _LACKING.get(value.type.tensor_type.elem_type, ()) for value in model.graph.input)


DIALECT = Dialect(compiles=True, runs=_runs)
