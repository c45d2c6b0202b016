"""A loaded TensorRT engine, run as a server would: inputs resident, one stream, timed by CUDA events."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pytest_gpt.backends.runner import Runner
from pytest_gpt.backends.trt import cuda, run_settings
from pytest_gpt.backends.trt.layout import Layout
from pytest_gpt.backends.trt.library import Library, name_in_model
from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.timing import Call
from pytest_gpt.data.device import DeviceArray
from pytest_gpt.data.signature import Signature, Tensor
from pytest_gpt.store.arrays import dtype_named

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}
_ALIGNMENT = 256
"""Every address that TensorRT is given must be a multiple of this many bytes."""


@dataclass
class _CallMemory:
    """The memory of one call. `host` keeps the arrays that TensorRT reads or writes on the CPU."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    pointers: dict[str, int] = field(default_factory=dict)
    host: dict[str, Array] = field(default_factory=dict)
    buffers: list[cuda.Buffer] = field(default_factory=list)

    def allocate(self, name: str, size: int) -> cuda.Buffer:
        buffer = cuda.Buffer(size)
        self.buffers.append(buffer)
        self.pointers[name] = buffer.pointer
        return buffer

    def keep(self, name: str, array: Array) -> None:
        """Keep an aligned copy of an array on the host."""
        memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        self.host[name] = np.ndarray(array.shape, array.dtype, memory, start)
        self.host[name][...] = array
        self.pointers[name] = memory.ctypes.data + start

    def free(self) -> None:
        while self.buffers:
            self.buffers.pop().free()


class TrtRunner(Runner):
    clock = "gpu"
    takes_device_arrays = True

    def __init__(self, library: Library, engine: Sequence[Path]) -> None:
        cuda.activate()
        library.forget_errors()
        self._library = library
        trt = library.trt
        self.engine, self._runtime = library.load(engine[0])
        self._plan_bytes = engine[0].stat().st_size
        self._stack = ExitStack()
        starting = library.context(self.engine, engine[0].name, run_settings.uses_cuda_graph(engine))
        self.context, self._captures = self._stack.enter_context(starting)
        if self.context is None:
            raise library.failure("TensorRT cannot start the engine")
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        self._inputs = [name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]
        self._on_host = {name for name in names if self.engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        self._formatted = {name for name in names if self.engine.get_tensor_format(name) != trt.TensorFormat.LINEAR}
        aliases = {name: library.aliased_input(self.engine, name) for name in self._outputs}
        self._aliases = {output: overwritten for output, overwritten in aliases.items() if overwritten}
        kinds = {name: self.engine.get_tensor_dtype(name).name for name in names}
        self._dtypes = {name: dtype_named(_DTYPES.get(kind, kind.lower())) for name, kind in kinds.items()}
        self._graph: cuda.Graph | None = None
        self._allocators: dict[str, Any] = {}
        self._timed: list[_CallMemory] = []
        self._current: _CallMemory | None = None
        self.stream = cuda.Stream()

    def __call__(self, inputs: Mapping[str, Array | DeviceArray]) -> dict[str, Array]:
        cuda.activate()
        call = _CallMemory()
        try:
            self._place(call, inputs)
            self._bind(call)
            self._launch()
            self.stream.wait()
            return {name: self._fetch(call, name) for name in self._outputs}
        finally:
            self._current = None
            call.free()

    def signature(self) -> Signature:
        def tensor(name: str) -> Tensor:
            sizes = self.engine.get_tensor_shape(name)
            return Tensor(self._dtypes[name], tuple(None if size < 0 else size for size in tuple(sizes)))

        inputs = {name_in_model(name, self._outputs): tensor(name) for name in self._inputs}
        return Signature(inputs, {name: tensor(name) for name in self._outputs})

    def timer(self, inputs: Arrays) -> Callable[[], Call]:
        cuda.activate()
        call = _CallMemory()
        self._timed.append(call)
        self._place(call, inputs)

        def timed() -> Call:
            cuda.activate()
            if self._current is not call:
                self._bind(call)
                self._launch()
            return Call(self.stream.time_ms(self._launch))

        return timed

    def time_once(self, inputs: Arrays) -> Call:
        try:
            return self.timer(inputs)()
        finally:
            self._current = None
            self._timed.pop().free()

    def device_memory(self) -> int:
        """By TensorRT's own account, since other processes share the device: weights, activations and buffers."""
        buffers = max((sum(buffer.size for buffer in call.buffers) for call in self._timed), default=0)
        growing = sum(allocator.buffer.size for allocator in self._allocators.values())
        return self._plan_bytes + self._library.activation_bytes(self.engine) + buffers + growing

    def close(self) -> None:
        cuda.activate()
        self._drop_graph()
        del self.context
        self._stack.close()
        del self.engine, self._runtime
        for owner in (*self._timed, *self._allocators.values()):
            owner.free()
        self.stream.close()

    def _place(self, call: _CallMemory, inputs: Mapping[str, Array | DeviceArray]) -> None:
        """Put the inputs where TensorRT will read them."""
        if any(isinstance(value, DeviceArray) for value in inputs.values()):
            cuda.call("cuCtxSynchronize")  # Another stream may still be writing them.
        for name in self._inputs:
            given = name
            if given not in inputs:
                given = name_in_model(name, self._outputs)
            if given not in inputs:
                raise ValueError(f'the engine takes an input "{given}" that the sample lacks')
            call.shapes[name] = inputs[given].shape
            self._place_input(call, name, inputs[given])

    def _place_input(self, call: _CallMemory, name: str, value: Array | DeviceArray) -> None:
        dtype = self._dtypes[name]
        if isinstance(value, DeviceArray):
            if value.dtype == dtype and name not in self._on_host and name not in self._formatted:
                # The engine writes into an input that an output aliases, and that must not be the caller's.
                if value.pointer and value.pointer % _ALIGNMENT == 0 and name not in self._aliases.values():
                    call.pointers[name] = value.pointer
                else:
                    size = math.prod(value.shape) * dtype.itemsize
                    self.stream.copy(value.pointer, call.allocate(name, size).pointer, size)
                return
            value = self.stream.download(value.pointer, value.shape, value.dtype)
        array = np.asarray(value, dtype, order="C")
        if name in self._on_host:
            call.keep(name, array)
            return
        if name in self._formatted:
            self._set_shape(name, array.shape)
            array = self._layout(name).packed(array)
        self.stream.upload(array, call.allocate(name, array.nbytes).pointer)

    def _bind(self, call: _CallMemory) -> None:
        """Give the context this call's shapes and addresses, and capture it if it runs as a CUDA graph."""
        context = self.context
        library = self._library
        library.forget_errors()
        self._drop_graph()
        for name in self._inputs:
            self._set_shape(name, call.shapes[name])
            self._set_address(name, call.pointers[name])
        for name in self._on_host.intersection(self._outputs):
            self._set_address(name, 0)  # Or `infer_shapes` would write into the last call's array.
        try:
            context.infer_shapes()
        except RuntimeError:
            raise library.failure("TensorRT cannot work out the outputs' shapes") from None
        for name in self._outputs:
            self._bind_output(call, name)
        if self._captures:
            if self._allocators:
                raise ValueError("-cuda:graph=on cannot hold an output whose shape depends on the data")
            self._enqueue()  # The first call at a shape does work that cannot be captured.
            self.stream.wait()
            self._graph = self.stream.capture(self._enqueue)
        self._current = call

    def _bind_output(self, call: _CallMemory, name: str) -> None:
        shape = tuple(self.context.get_tensor_shape(name))
        dtype = self._dtypes[name]
        if _depends_on_data(shape):  # TensorRT asks for the memory as it runs.
            if name in self._formatted:
                raise ValueError(f'the shape of output "{name}" depends on the data, so build it with a linear format')
            if name not in self._allocators:
                self._allocators[name] = _allocator(self._library.trt)
            self.context.set_output_allocator(name, self._allocators[name])
            return
        call.shapes[name] = shape
        if name in self._aliases:
            call.pointers[name] = call.pointers[self._aliases[name]]
        elif name in self._on_host:
            call.keep(name, np.zeros(shape, dtype))
        elif name not in call.pointers:
            scalars = math.prod(shape)
            if name in self._formatted:
                scalars = self._layout(name).scalars
            self.stream.poison(call.allocate(name, scalars * dtype.itemsize))
        self._set_address(name, call.pointers[name])

    def _set_shape(self, name: str, shape: tuple[int, ...]) -> None:
        self._current = None
        if not self.context.set_input_shape(name, shape):
            self._library.forget_errors()
            low, _, high = self.engine.get_tensor_profile_shape(name, 0)
            raise ValueError(
                f'input "{name_in_model(name, self._outputs)}" has shape {shape}, and the engine was built for '
                f"{tuple(low)} to {tuple(high)}. Widen shapes=."
            )

    def _set_address(self, name: str, pointer: int) -> None:
        if not self.context.set_tensor_address(name, pointer):
            raise self._library.failure(f'TensorRT does not take the memory of "{name}"')

    def _layout(self, name: str) -> Layout:
        """How a tensor lies in memory, at the shapes that were set last."""
        axis = self.engine.get_tensor_vectorized_dim(name)
        width = 1 if axis < 0 else self.engine.get_tensor_components_per_element(name)
        shape = self.context.get_tensor_shape(name)
        strides = self.context.get_tensor_strides(name)
        return Layout(tuple(shape), tuple(strides), axis, width)

    def _launch(self) -> None:
        if self._graph:
            self._graph.launch()
        else:
            self._enqueue()

    def _enqueue(self) -> None:
        if not self.context.execute_async_v3(int(self.stream.handle)):
            raise self._library.failure("TensorRT cannot run the engine")

    def _fetch(self, call: _CallMemory, name: str) -> Array:
        if name in call.host:
            return call.host[name]
        if name in self._formatted:
            layout = self._layout(name)
            return layout.unpacked(self.stream.download(call.pointers[name], (layout.scalars,), self._dtypes[name]))
        if name in call.pointers:
            return self.stream.download(call.pointers[name], call.shapes[name], self._dtypes[name])
        allocator = self._allocators[name]
        return self.stream.download(allocator.buffer.pointer, allocator.shape, self._dtypes[name])

    def _drop_graph(self) -> None:
        if self._graph:
            self._graph.close()
            self._graph = None


def _depends_on_data(shape: tuple[int, ...]) -> bool:
    return -1 in shape


def _allocator(trt: Any) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.buffer = cuda.Buffer(0)
            self.shape: tuple[int, ...] = ()

        def reallocate_output(self, name: str, memory: object, size: int, alignment: int) -> int:
            if size > self.buffer.size:
                old = self.buffer
                self.buffer = cuda.Buffer(size)
                old.free()
            return self.buffer.pointer

        def reallocate_output_async(self, name: str, memory: object, size: int, alignment: int, stream: object) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Sequence[int]) -> None:
            self.shape = tuple(shape)

        def free(self) -> None:
            self.buffer.free()

    return Allocator()
