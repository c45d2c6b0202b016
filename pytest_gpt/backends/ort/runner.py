"""A loaded ONNX Runtime engine."""

from __future__ import annotations

import ctypes
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from pytest_gpt.backends import cpu
from pytest_gpt.backends.ort import settings
from pytest_gpt.core.metrics import Array, Arrays
from pytest_gpt.core.timing import Call
from pytest_gpt.store.arrays import dtype_named

_BFLOAT16 = "tensor(bfloat16)"
_BFLOAT16_CODE = 16
_FLOATS = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64", _BFLOAT16: "bfloat16"}


class OrtRunner:
    clock = "wall"

    def __init__(self, engine: Path) -> None:
        self._memory_before = 0 if sys.platform == "win32" else cpu.peak_memory()
        chosen = settings.read(engine)
        options = settings.session_options(chosen)
        self.single_threaded = chosen.get("intra_op_num_threads") == "1" and "execution_mode" not in chosen
        self._session = ort.InferenceSession(str(engine), options, providers=["CPUExecutionProvider"])
        self._inputs = {value.name: value.type for value in self._session.get_inputs()}
        self._outputs = {value.name: value.type for value in self._session.get_outputs()}
        # ONNX Runtime exchanges bfloat16 through its own values only, not through NumPy.
        self._through_values = _BFLOAT16 in (*self._inputs.values(), *self._outputs.values())

    def run(self, inputs: Arrays) -> dict[str, Array]:
        results = self._call(inputs)()
        arrays = map(_from_value, results) if self._through_values else map(np.array, results)
        return dict(zip(self._outputs, arrays, strict=True))

    def timer(self, inputs: Arrays) -> Callable[[], Call]:
        call = self._call(inputs)

        def alone() -> Call:
            cpu_start, start = time.thread_time(), time.perf_counter()
            call()
            ms = (time.perf_counter() - start) * 1e3
            cpu_ms = (time.thread_time() - cpu_start) * 1e3
            return Call(ms, cpu_ms, max(0.0, ms - cpu_ms))

        def threaded() -> Call:
            before, start = cpu.queue_wait_ms(), time.perf_counter()
            call()
            ms = (time.perf_counter() - start) * 1e3
            return Call(ms, waited=min(ms, cpu.queue_wait_ms() - before))

        return alone if self.single_threaded else threaded

    def memory_bytes(self) -> int:
        return cpu.peak_memory() - self._memory_before

    def close(self) -> None:
        del self._session

    def _call(self, inputs: Arrays) -> Callable[[], list[Any]]:
        feed = {}
        for name, kind in self._inputs.items():
            if name in inputs:
                # A variant may take its floats in another width than the reference does.
                feed[name] = (
                    inputs[name].astype(dtype_named(_FLOATS[kind]), copy=False) if kind in _FLOATS else inputs[name]
                )
        if not self._through_values:
            return lambda: list(self._session.run(None, feed))
        return lambda: list(self._session.run_with_ort_values(None, {n: _to_value(a) for n, a in feed.items()}))


def _to_value(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16_CODE)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _from_value(value: Any) -> Array:
    if value.data_type() != _BFLOAT16:
        return np.array(value.numpy())
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(content, dtype_named("bfloat16")).reshape(value.shape()).copy()
