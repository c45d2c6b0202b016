"""The form of low precision that ONNX Runtime's CPU provider fuses."""

from __future__ import annotations

import functools

import onnxruntime as ort

from pytest_gpt.models.onnx.precision.dialect import Dialect


@functools.lru_cache(maxsize=1024)
def _loads(model: bytes) -> bool:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception:  # Its errors have no common class.
        return False
    return True


DIALECT = Dialect(
    integer_operators=True,
    block_operators=True,
    quantised_outputs=True,
    runs=lambda model: _loads(model.SerializeToString()),
)
