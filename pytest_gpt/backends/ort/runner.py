"""A loaded ONNX Runtime engine."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Collection, Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from pytest_gpt.backends.ort import saturation
from pytest_gpt.backends.ort.in_place import InPlaceCalls
from pytest_gpt.backends.runner import Runner
from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.data.signature import Signature, Tensor
from pytest_gpt.models.onnx.precision.knobs import IN_PLACE_KEY
from pytest_gpt.store.arrays import dtype_named

_BFLOAT16 = "tensor(bfloat16)"
_BFLOAT16_CODE = 16
_FLOATS = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64", _BFLOAT16: "bfloat16"}


class OrtRunner(Runner):
    thread_safe = True

    def __init__(self, engine: Path, adjust: Callable[[Any], None] | None = None) -> None:
        """`adjust` may change the session's options."""
        self._session = saturation.session(engine, adjust, exact=saturation.happens_here())
        options = self._session.get_session_options()
        is_sequential = options.execution_mode == ort.ExecutionMode.ORT_SEQUENTIAL
        self.single_threaded = options.intra_op_num_threads == 1 and is_sequential
        inputs = self._session.get_inputs()
        outputs = self._session.get_outputs()
        self._float_types = {value.name: _float_type(value) for value in inputs}
        self._outputs = [value.name for value in outputs]
        # ONNX Runtime exchanges bfloat16 through its own values only, not through NumPy.
        self._through_values = any(value.type == _BFLOAT16 for value in (*inputs, *outputs))
        self._in_place = None
        description = self._session.get_modelmeta().custom_metadata_map.get(IN_PLACE_KEY)
        if description:
            self._in_place = InPlaceCalls(self._session, description)
            self.keeps_caches = True
            inputs = [value for value in inputs if value.name != self._in_place.filled_input]
        self._inputs = inputs

    def call(self, inputs: Mapping[str, Any], resident: Container[str] = (), poison: bool = False) -> dict[str, Any]:
        if self._in_place:
            return self._in_place(inputs, resident)
        return self(inputs)

    def placed(self, inputs: Arrays, names: Collection[str]) -> dict[str, Any]:
        return self._in_place.placed(inputs) if self._in_place and names else dict(inputs)

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        if self._in_place:
            return self._in_place(inputs, ())
        results = self.bare_call(inputs)()
        if self._through_values:
            results = map(_from_value, results)
        return dict(zip(self._outputs, results, strict=True))

    def signature(self) -> Signature:
        inputs = {value.name: _tensor(value) for value in self._inputs}
        outputs = {value.name: _tensor(value) for value in self._session.get_outputs()}
        return Signature(inputs, outputs)

    def bare_call(self, inputs: Arrays) -> Callable[[], Any]:
        if self._in_place:
            return functools.partial(self._in_place, self._in_place.placed(inputs), self._outputs)
        feed = {}
        for name, float_type in self._float_types.items():
            if name not in inputs:
                continue
            if float_type is None:
                feed[name] = inputs[name]
            else:  # A variant may take its floats in another width than the reference does.
                feed[name] = inputs[name].astype(float_type, copy=False)
        if not self._through_values:
            return lambda: self._session.run(None, feed)
        return functools.partial(self._run_through_values, feed)

    def _run_through_values(self, feed: Arrays) -> list[Any]:
        values = {name: _to_value(array) for name, array in feed.items()}
        return list(self._session.run_with_ort_values(None, values))

    def close(self) -> None:
        del self._session, self._in_place, self._inputs


def _float_type(value: Any) -> np.dtype[np.generic] | None:
    """The dtype of an input in floating point, and None for any other."""
    if value.type not in _FLOATS:
        return None
    return dtype_named(_FLOATS[value.type])


def _tensor(value: Any) -> Tensor:
    if not value.type.startswith("tensor("):
        raise ValueError(f'"{value.name}" is a {value.type}, and only tensors can be compared')
    kind = _FLOATS.get(value.type) or value.type.removeprefix("tensor(").removesuffix(")")
    if kind == "string":
        kind = "object"
    dtype = dtype_named(kind.replace("float8e", "float8_e"))
    if not value.shape:  # A scalar and an unknown rank both read as no axes.
        return Tensor(dtype, None)
    return Tensor(dtype, tuple(size if isinstance(size, int) and size > 0 else None for size in value.shape))


def _to_value(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16_CODE)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _from_value(value: Any) -> Array:
    if value.data_type() != _BFLOAT16:
        return np.array(value.numpy())
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(content, dtype_named("bfloat16")).reshape(value.shape()).copy()
