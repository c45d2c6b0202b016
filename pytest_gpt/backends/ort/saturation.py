"""Whether ONNX Runtime's int8 products saturate.

Without VNNI, x86 adds each pair of uint8 x int8 products in 16 bits. `session.x64quantprecision` avoids that by turning
constant int8 weights into uint8. It does so on a CPU with VNNI too, where a product then takes three times as long.
"""

from __future__ import annotations

import functools
import mmap
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from pytest_gpt.backends.ort import plain_graph, settings
from pytest_gpt.models.onnx import custom_operators

_SAFE_WEIGHT = 64
"""Two products of it with uint8 values still fit in 16 bits."""
_PRODUCT = (
    b'\x08\x07:E\n\x18\n\x01a\n\x01b\x12\x01y"\rMatMulInteger\x12\x08one_node'
    b"Z\t\n\x01a\x12\x04\n\x02\x08\x02Z\t\n\x01b\x12\x04\n\x02\x08\x03b\t\n\x01y\x12\x04\n\x02\x08\x06B\x02\x10\r"
)
"""The model `int32 y = MatMulInteger(uint8 a, int8 b)`, as bytes so that a service need not import ONNX."""

_WEIGHT_SLOTS = {
    "MatMulInteger": {1: 3},
    "MatMulIntegerToFloat": {1: 5},
    "DynamicQuantizeMatMul": {1: 3},
    "DynamicQuantizeLSTM": {1: 9, 2: 11},
    "QAttention": {1: 7},
    "QGemm": {3: 5},
    "QLinearMatMul": {3: 5},
    "QLinearConv": {3: 5},
}
"""The operators that can saturate: which of their inputs are weights, each with the place of its zero point.

ConvInteger and MatMulNBits give the same results without VNNI.
"""
_IN_NAMES_OF_OPERATORS = (b"uantize", b"MatMulInteger", b"QLinear", b"QGemm", b"QAttention")
"""A file without any of these has no such operator, nor one that is fused into it."""


@functools.cache
def happens_here() -> bool:
    """Whether products saturate on this CPU. One is tried, since an emulator lists the instructions of its host."""
    options = settings.session_options({"intra_op_num_threads": "1"})
    session = ort.InferenceSession(_PRODUCT, options, providers=["CPUExecutionProvider"])
    a = np.full((16, 64), 255, np.uint8)
    b = np.full((64, 64), 127, np.int8)
    return bool((session.run(None, {"a": a, "b": b})[0] != 64 * 255 * 127).any())


def session(engine: Path, adjust: Callable[[Any], None] | None, exact: bool) -> Any:
    """Open an engine with its settings, and with whatever `adjust` does to its session options.

    With `exact`, its int8 weights become uint8 where ONNX Runtime can do that.
    """

    def opened(chosen: dict[str, str], quietly: bool) -> Any:
        options = settings.session_options(chosen)
        if adjust:
            adjust(options)
        if quietly:
            options.log_severity_level = settings.FATAL_ONLY
        return ort.InferenceSession(str(engine), options, providers=["CPUExecutionProvider"])

    stored = settings.read(engine)
    if exact and _may_have_int8(engine):
        # That fails if two products share a weight or a zero point. Any other fault comes again below.
        with suppress(Exception):
            return opened({**stored, settings.EXACT_INT8: "on"}, quietly=True)
    return opened(stored, quietly=False)


def _may_have_int8(engine: Path) -> bool:
    with engine.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(name) >= 0 for name in _IN_NAMES_OF_OPERATORS)


def remains_in(engine: Path, exact: bool = True, plugins: Sequence[Path] = ()) -> bool:
    """Whether an engine can saturate when opened with this `exact`. Only the runtime's optimised graph shows that."""
    if not _may_have_int8(engine):
        return False
    with tempfile.TemporaryDirectory(prefix="pytest-gpt-", ignore_cleanup_errors=True) as folder:
        optimised = Path(folder, "optimised.onnx")

        def keep_graph(options: Any) -> None:
            custom_operators.register(options, plugins)
            options.log_severity_level = settings.FATAL_ONLY
            options.optimized_model_filepath = str(optimised)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")

        session(engine, keep_graph, exact)
        return _has_full_range_product(plain_graph.read(optimised))


def _has_full_range_product(graph: plain_graph.Graph) -> bool:
    unsigned = {node.outputs[0] for node in graph.nodes if node.op_type == "DynamicQuantizeLinear"}
    for name, constants in graph.constants.items():
        if all(constant.type == plain_graph.UINT8 for constant in constants):
            unsigned.add(name)
    for node in graph.nodes:
        for slot, zero_slot in _WEIGHT_SLOTS.get(node.op_type, {}).items():
            weight = node.inputs[slot]
            zero_point = node.inputs[zero_slot : zero_slot + 1]  # It is optional.
            if unsigned.intersection([weight, *zero_point]):  # The two have one type.
                continue
            if weight not in graph.constants:
                return True
            if any(map(_is_full_range, graph.constants[weight])):
                return True
    return False


def _is_full_range(weight: plain_graph.Constant) -> bool:
    if weight.type != plain_graph.INT8:
        return False
    values = weight.int8_values()
    return bool(values.min(initial=0) < -_SAFE_WEIGHT or values.max(initial=0) > _SAFE_WEIGHT)
