"""The one path that every call takes, whether it is served, checked or timed."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_gpt.backends.lanes import Graphs
from pytest_gpt.backends.trt import cuda
from pytest_gpt.backends.trt.context import ALIGNMENT, Binding, Context
from pytest_gpt.backends.trt.library import name_in_model
from pytest_gpt.backends.trt.memory import Pool, PooledArray
from pytest_gpt.backends.trt.plan import Plan, Values
from pytest_gpt.core.arrays import Array
from pytest_gpt.data.device import DeviceArray, callers_stream, on_host, require_first_gpu

_MOST_BINDINGS = 4096
_STAGING_BYTES = 2 << 20
"""Outputs come to the host through so much pinned memory. For larger ones, a second copy costs more than a wait."""
_BYTE = np.dtype(np.uint8)


@dataclass
class _Captured:
    """A graph with what it was captured on. TensorRT forbids a change to that context while the graph lives."""

    context: Context
    binding: Binding
    arrays: dict[str, DeviceArray]
    stream: cuda.Stream
    graph: cuda.Graph | None = None
    """None for an engine that cannot be captured, such as one with a loop."""

    def launch(self) -> None:
        if self.graph:
            self.stream.launch(self.graph)
        else:
            self.context.enqueue(self.stream.handle)

    def close(self) -> None:
        self.stream.wait()
        del self.graph, self.context, self.arrays


class Lane:
    """A stream with its own contexts and memory. It makes one call at a time."""

    def __init__(self, plan: Plan, as_graph: bool) -> None:
        cuda.activate()
        self._plan = plan
        self._as_graph = as_graph
        self.stream = cuda.Stream()
        self._pool = Pool(self.stream)
        # The stream runs one context at a time, so they can all have the same.
        self._activations = cuda.Buffer(plan.library.activation_bytes(plan.engine))
        self._contexts = {0: self._new_context(0)}
        """By profile."""
        self._bindings: dict[Hashable, Binding] = {}
        self._last: Binding | None = None
        self.graphs: Graphs[_Captured] = Graphs()
        self._graph_memory: weakref.WeakValueDictionary[tuple[str, int], PooledArray] = weakref.WeakValueDictionary()
        self._staging: cuda.PinnedMemory | None = None

    def call(
        self, given: Values, resident: Container[str], poison: bool, times_ms: list[float] | None = None
    ) -> dict[str, Any]:
        """As `Runner.call`. With `times_ms`, the device's time for the engine alone is added to that list."""
        inputs = self._fitted(given)
        key = self._key(inputs)
        binding = self._bindings.get(key) or self._new_binding(key, inputs)
        self._follow_writers(inputs.values())
        captured = None
        if self._as_graph:
            captured = self.graphs.get(key, lambda: self._capture(binding, inputs))
        launch: Callable[[], None]
        if captured:
            binding, context, arrays = captured.binding, captured.context, captured.arrays
            self._fill(binding, inputs, arrays)
            launch = captured.launch
        else:
            context = self._contexts[binding.profile]
            arrays = self._placed(binding, inputs)
            context.bind(binding, arrays)
            launch = functools.partial(context.enqueue, self.stream.handle)
        if poison:
            self._poison(arrays)
        if times_ms is None:
            launch()
        else:
            if binding is not self._last:  # A change of shape costs time on the host, which events would count.
                launch()
            times_ms.append(self.stream.time_ms(launch))
        self._last = binding
        if binding.late:
            self.stream.wait()
            for name in binding.late:
                allocator = context.allocators[name]
                arrays[name] = _view(allocator.memory, allocator.shape, self._plan.dtypes[name])
        return self._outputs(binding, inputs, arrays, resident)

    def upload(self, array: Array) -> PooledArray:
        array = np.asarray(array, order="C")
        uploaded = self._pool.array(array.shape, array.dtype)
        self.stream.upload(array, uploaded.pointer)
        self.stream.wait()
        uploaded.is_ready = True
        return uploaded

    def device_memory(self) -> int:
        return self._activations.size + self._pool.most_bytes

    def close(self) -> None:
        try:
            self.stream.wait()
            self.graphs.close()
        finally:
            self._contexts.clear()
            self._pool.close()
            del self._activations
            if self._staging:
                self._staging.close()

    # Before the launch

    def _fitted(self, given: Values) -> dict[str, Array | DeviceArray]:
        """The inputs under the engine's names, in its order and types."""
        plan = self._plan
        inputs: dict[str, Array | DeviceArray] = {}
        for name in plan.inputs:
            value = given[name] if name in given else self._renamed(given, name)
            dtype = plan.dtypes[name]
            if type(value) is DeviceArray and value.pointer:  # Its library may not have said where it is.
                require_first_gpu(cuda.device_of(value.pointer))
            if not isinstance(value, DeviceArray) or value.dtype != dtype or name in plan.on_host:
                value = np.asarray(on_host(value), dtype, order="C")
            inputs[name] = value
        return inputs

    def _renamed(self, given: Values, name: str) -> Array | DeviceArray:
        in_model = name_in_model(name, self._plan.outputs)
        if in_model not in given:
            raise ValueError(f'the engine takes an input "{in_model}" that the sample lacks')
        return given[in_model]

    def _key(self, inputs: Values) -> Hashable:
        """Calls with the same key have the same binding."""
        key: list[object] = [value.shape for value in inputs.values()]
        for name in self._plan.on_host:
            if name in inputs:
                key.append(np.asarray(inputs[name]).tobytes())
        return tuple(key)

    def _new_binding(self, key: Hashable, inputs: Values) -> Binding:
        profile = self._plan.profile_for(inputs)
        if profile not in self._contexts:
            self._contexts[profile] = self._new_context(profile)
        binding = self._contexts[profile].binding_for(inputs)
        if len(self._bindings) >= _MOST_BINDINGS:
            self._bindings.clear()
        self._bindings[key] = binding
        return binding

    def _new_context(self, profile: int) -> Context:
        return Context(self._plan, profile, self._activations, self._pool)

    def _follow_writers(self, inputs: Iterable[Array | DeviceArray]) -> None:
        """Queue this call behind the work that may still be writing its inputs."""
        streams = set()
        for value in inputs:
            if isinstance(value, DeviceArray):
                if not value.is_ready:
                    streams.add(value.stream)
                if value.is_lent:
                    streams.add(callers_stream())
        streams.discard(self.stream.handle)
        for stream in streams:
            self.stream.follow(stream)

    def _placed(self, binding: Binding, inputs: Values) -> dict[str, DeviceArray]:
        """The memory of a plain call. An input that is on the device is read where it lies, if it can be."""
        aliases = self._plan.aliases
        arrays: dict[str, DeviceArray] = {}
        for name, (shape, dtype, size) in binding.in_memory.items():
            if name in aliases:
                arrays[name] = arrays[aliases[name]]
            elif name not in inputs:
                arrays[name] = self._pool.array(shape, dtype, size)
            else:
                value: Any = inputs[name]
                pointer = value.pointer if isinstance(value, DeviceArray) else 0
                if pointer and pointer % ALIGNMENT == 0 and name in binding.in_place:
                    arrays[name] = value
                else:
                    arrays[name] = self._pool.array(shape, dtype, size)
                    self._write(binding, name, value, arrays[name])
        return arrays

    def _fill(self, binding: Binding, inputs: Values, arrays: Mapping[str, DeviceArray]) -> None:
        for name, value in inputs.items():
            if name in arrays:
                self._write(binding, name, value, arrays[name])

    def _write(self, binding: Binding, name: str, value: Array | DeviceArray, target: DeviceArray) -> None:
        if name in binding.layouts:
            self.stream.upload(binding.layouts[name].packed(on_host(value)), target.pointer)
        elif isinstance(value, DeviceArray):
            self.stream.copy(value.pointer, target.pointer, value.nbytes)
        else:
            self.stream.upload(value, target.pointer)

    def _poison(self, arrays: Mapping[str, DeviceArray]) -> None:
        for name in self._plan.outputs:
            if name in arrays and name not in self._plan.aliases:
                self.stream.poison(arrays[name].pointer, arrays[name].nbytes)

    def _capture(self, binding: Binding, inputs: Values) -> _Captured:
        if binding.late:
            raise ValueError("-cuda:graph=on cannot hold an output whose shape depends on the data")
        plan = self._plan
        arrays: dict[str, DeviceArray] = {}
        for name, (shape, dtype, size) in binding.in_memory.items():
            if name in plan.aliases:
                arrays[name] = arrays[plan.aliases[name]]
            else:
                arrays[name] = _view(self._memory_for_graphs(name, size), shape, dtype)
        captured = _Captured(self._new_context(binding.profile), binding, arrays, self.stream)
        captured.context.bind(binding, arrays)
        self._fill(binding, inputs, arrays)
        captured.launch()  # The first call at a shape does work that cannot be captured.
        self.stream.wait()
        private = cuda.Stream()  # Other threads order their work by the lane's, which a capture would swallow.
        try:
            captured.graph = private.capture(functools.partial(captured.context.enqueue, private.handle))
        except RuntimeError as error:
            plan.library.log(f"This shape runs without a CUDA graph: {error}")
        return captured

    def _memory_for_graphs(self, name: str, size: int) -> PooledArray:
        """A graph's addresses are fixed, so calls are copied in and out. Graphs of like sizes use the same memory."""
        memory = self._graph_memory.get((name, size))
        if memory is None:
            memory = self._pool.array((size,), _BYTE)
            self._graph_memory[name, size] = memory
        return memory

    # After the launch

    def _outputs(
        self, binding: Binding, inputs: Values, arrays: Mapping[str, DeviceArray], resident: Container[str]
    ) -> dict[str, Any]:
        """Hand over the outputs, with one wait for all. A call that leaves everything on the device has none."""
        outputs: dict[str, Any] = {}
        for_host = []
        for name in self._plan.outputs:
            if name in resident and name in arrays and name not in binding.layouts:
                outputs[name] = self._owned(arrays[name])
            else:
                outputs[name] = None
                for_host.append(name)
        # A caller may change a host array as soon as the call returns, so its copy must have ended.
        if not for_host:
            on_device = [value for value in inputs.values() if isinstance(value, DeviceArray)]
            if len(on_device) == len(inputs):
                self._precede_writers(on_device)
                return outputs

        fetched = self._fetch({name: arrays[name] for name in for_host if name in arrays})
        for output in outputs.values():
            if output is not None:
                output.is_ready = True
        for name in for_host:
            if name in binding.host:
                array = binding.host[name].copy()
            elif name in binding.layouts:
                array = binding.layouts[name].unpacked(fetched[name])
            else:
                array = fetched[name]
            outputs[name] = self.upload(array) if name in resident else array
        return outputs

    def _precede_writers(self, inputs: Iterable[DeviceArray]) -> None:
        """Keep the inputs' own streams from writing to their memory until this call has read it."""
        streams = set()
        for value in inputs:
            streams.add(value.stream)
            if value.is_lent:
                streams.add(callers_stream())
        streams.discard(self.stream.handle)
        for stream in streams:
            self.stream.precede(stream)

    def _owned(self, array: DeviceArray) -> PooledArray:
        """The array itself if it was made for this call, or else a copy that no later call writes to."""
        if isinstance(array, PooledArray):
            return array
        copy = self._pool.array(array.shape, array.dtype)
        self.stream.copy(array.pointer, copy.pointer, copy.nbytes)
        return copy

    def _fetch(self, arrays: Mapping[str, DeviceArray]) -> dict[str, Array]:
        """Copy the arrays to the host, and wait for the stream."""
        if self._staging is None:
            self._staging = cuda.PinnedMemory(_STAGING_BYTES)
        fetched: dict[str, Array] = {}
        staged = []
        start = 0
        for name, array in arrays.items():
            size = array.nbytes
            if start + size <= _STAGING_BYTES:
                self.stream.download(array.pointer, self._staging.pointer + start, size)
                fetched[name] = np.ndarray(array.shape, array.dtype, self._staging.bytes, start)
                staged.append(name)
                start += math.ceil(size / ALIGNMENT) * ALIGNMENT
            else:
                fetched[name] = np.empty(array.shape, array.dtype)
                self.stream.download(array.pointer, fetched[name].ctypes.data, size)
        self.stream.wait()
        for name in staged:
            fetched[name] = fetched[name].copy()
        return fetched


def _view(memory: PooledArray, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
    return DeviceArray(memory.pointer, shape, dtype, memory, memory.stream)
