"""Calling a graph whose caches grow in place, as if it took each cache and returned a longer one.

A cache is the start of a buffer that has room to spare. A call appends to that buffer unless a longer cache of it is
still in use, so every cache stays as it was for as long as anyone holds it.
"""

from __future__ import annotations

import json
import threading
import weakref
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from pytest_gpt.core.arrays import Array
from pytest_gpt.data.device import Resident, on_host

_LEAST_SPARE, _SPARE_SHARE = 32, 1 / 16
"""Attention also reads the spare room, so there is little of it."""


class _Buffers:
    """One for each cache of a graph, all with the same capacity, and bound to a session's inputs and outputs."""

    def __init__(self, owner: InPlaceCalls, arrays: dict[str, Array], binding: Any) -> None:
        self.owner = weakref.ref(owner)
        self.arrays = arrays
        self.binding = binding
        self.in_use: weakref.WeakSet[_Filled] = weakref.WeakSet()

    @property
    def capacity(self) -> int:
        return int(next(iter(self.arrays.values())).shape[2])


@dataclass(eq=False)
class _Filled:
    """So much of the buffers must not change while this lives."""

    buffers: _Buffers
    length: int


class Cache(Resident):
    def __init__(self, filled: _Filled, name: str) -> None:
        self.filled = filled
        self.name = name
        array = filled.buffers.arrays[name]
        rows, heads, _, width = array.shape
        self.shape = rows, heads, filled.length, width
        self.dtype = array.dtype

    def view(self) -> Array:
        return self.filled.buffers.arrays[self.name][:, :, : self.filled.length]

    def to_host(self) -> Array:
        return self.view().copy()


class InPlaceCalls:
    def __init__(self, session: Any, description: str) -> None:
        """`description` is from the graph's metadata."""
        how = json.loads(description)
        self._session = session
        self.caches: dict[str, str] = how["caches"]
        """The name of each cache's output, by that of its input."""
        self.filled_input: str = how["filled"]
        self._new_input, self._new_axis = how["new"]
        self._other_inputs = [one.name for one in session.get_inputs() if one.name not in self.caches]
        self._other_inputs.remove(self.filled_input)
        self._other_outputs = [one.name for one in session.get_outputs() if one.name not in self.caches.values()]
        self._claiming = threading.Lock()

    def __call__(self, inputs: Mapping[str, Any], resident: Container[str]) -> dict[str, Any]:
        """The caches that are named `resident` stay in their buffers."""
        rows, _, past, _ = inputs[next(iter(self.caches))].shape
        length = past + inputs[self._new_input].shape[self._new_axis]
        filled = self._appending(inputs, length) or self._copied(inputs, length)
        binding = filled.buffers.binding
        # ONNX Runtime reads these where they lie, so they must live until it has run.
        given = {name: np.ascontiguousarray(on_host(inputs[name])) for name in self._other_inputs}
        given[self.filled_input] = np.full(rows, past, np.int64)
        for name, array in given.items():
            binding.bind_cpu_input(name, array)
        for name in self._other_outputs:
            binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        results = binding.get_outputs_as_ortvaluevector()  # The caches were bound first.
        outputs: dict[str, Any] = {}
        for index, name in enumerate(self._other_outputs, len(self.caches)):
            outputs[name] = np.array(ort.OrtValue(results[index]).numpy())
        for name, output in self.caches.items():
            cache = Cache(filled, name)
            outputs[output] = cache if output in resident else cache.to_host()
        return outputs

    def placed(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs, with the caches in buffers, as an earlier call would have left them."""
        past = inputs[next(iter(self.caches))].shape[2]
        filled = self._copied(inputs, past + inputs[self._new_input].shape[self._new_axis])
        filled.length = past
        return {**inputs, **{name: Cache(filled, name) for name in self.caches}}

    def _appending(self, inputs: Mapping[str, Any], length: int) -> _Filled | None:
        """Claim the caches' own buffers up to `length`. None if they have no room, or another cache needs it."""
        before = getattr(inputs[next(iter(self.caches))], "filled", None)
        if before is None or before.buffers.owner() is not self or before.buffers.capacity < length:
            return None
        for name in self.caches:
            cache = inputs[name]
            if type(cache) is not Cache or cache.filled is not before or cache.name != name:
                return None
        buffers = before.buffers
        with self._claiming:
            if length <= before.length or any(other.length > before.length for other in buffers.in_use):
                return None
            filled = _Filled(buffers, length)
            buffers.in_use.add(filled)
        return filled

    def _copied(self, inputs: Mapping[str, Any], length: int) -> _Filled:
        """New buffers that start with the caches."""
        capacity = length + _LEAST_SPARE + int(length * _SPARE_SHARE)
        binding = self._session.io_binding()
        arrays = {}
        lengths = {inputs[name].shape[2] for name in self.caches}
        if len(lengths) > 1:
            raise ValueError(f"its caches must be of one length, and have {sorted(lengths)}")
        for name, output in self.caches.items():
            cache = inputs[name]
            rows, heads, past, width = cache.shape
            arrays[name] = np.zeros((rows, heads, capacity, width), cache.dtype)
            arrays[name][:, :, :past] = cache.view() if type(cache) is Cache else on_host(cache)
            value = ort.OrtValue.ortvalue_from_numpy(arrays[name])
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(output, value)
        filled = _Filled(_Buffers(self, arrays, binding), length)
        filled.buffers.in_use.add(filled)
        return filled
