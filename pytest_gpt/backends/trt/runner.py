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
from pytest_gpt.backends.trt.library import Library
from pytest_gpt.core.metrics import Array, Arrays
from pytest_gpt.core.timing import Call
from pytest_gpt.data.device import DeviceArray
from pytest_gpt.data.signature import Signature, Tensor
from pytest_gpt.store.arrays import dtype_named

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}


@dataclass
class _Call:
    """The memory of one call. `host` keeps the arrays that TensorRT reads or writes on the CPU."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    pointers: dict[str, int] = field(default_factory=dict)
    host: dict[str, Array] = field(default_factory=dict)
    buffers: list[cuda.Buffer] = field(default_factory=list)

    def allocate(self, name: str, size: int) -> cuda.Buffer:
        self.buffers.append(cuda.Buffer(size))
        self.pointers[name] = self.buffers[-1].pointer
        return self.buffers[-1]

    def keep(self, name: str, array: Array) -> None:
        self.host[name], self.pointers[name] = array, array.ctypes.data

    def free(self) -> None:
        while self.buffers:
            self.buffers.pop().free()


class TrtRunner(Runner):
    clock = "gpu"
    takes_device_arrays = True

    def __init__(self, library: Library, engine: Sequence[Path]) -> None:
        cuda.activate()
        library.forget_errors()
        self._library, trt = library, library.trt
        self._runtime = trt.Runtime(library.logger)
        self.engine = self._runtime.deserialize_cuda_engine(engine[0].read_bytes())
        if self.engine is None:
            raise library.failure("TensorRT cannot load the engine")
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
        kinds = {name: self.engine.get_tensor_dtype(name).name for name in names}
        self._dtypes = {name: dtype_named(_DTYPES.get(kind, kind.lower())) for name, kind in kinds.items()}
        self._graph: cuda.Graph | None = None
        self._allocators: dict[str, Any] = {}
        self._timed: list[_Call] = []
        self._current: _Call | None = None
        self.stream = cuda.Stream()

    def __call__(self, inputs: Mapping[str, Array | DeviceArray]) -> dict[str, Array]:
        cuda.activate()
        call = _Call()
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

        return Signature(*({name: tensor(name) for name in side} for side in (self._inputs, self._outputs)))

    def timer(self, inputs: Arrays) -> Callable[[], Call]:
        call = _Call()
        self._timed.append(call)
        self._place(call, inputs)

        def timed() -> Call:
            if self._current is not call:
                self._bind(call)
                self._launch()
            return Call(self.stream.time_ms(self._launch))

        return timed

    def time_once(self, inputs: Arrays) -> float:
        try:
            return self.timer(inputs)().ms
        finally:
            self._current = None
            self._timed.pop().free()

    def device_memory(self) -> int:
        """By TensorRT's own account, since other processes share the device: weights, activations and buffers."""
        buffers = max((sum(buffer.size for buffer in call.buffers) for call in self._timed), default=0)
        growing = sum(allocator.buffer.size for allocator in self._allocators.values())
        return int(self._plan_bytes + self.engine.device_memory_size_v2 + buffers + growing)

    def close(self) -> None:
        cuda.activate()
        self._drop_graph()
        del self.context
        self._stack.close()
        del self.engine, self._runtime
        for owner in (*self._timed, *self._allocators.values()):
            owner.free()
        self.stream.close()

    def _place(self, call: _Call, inputs: Mapping[str, Array | DeviceArray]) -> None:
        if any(isinstance(value, DeviceArray) for value in inputs.values()):
            cuda.call("cuCtxSynchronize")  # Another stream may still be writing them.
        for name in self._inputs:
            if name not in inputs:
                raise ValueError(f'the engine takes an input "{name}" that the sample lacks')
            value, dtype = inputs[name], self._dtypes[name]
            call.shapes[name] = value.shape
            if isinstance(value, DeviceArray):
                if value.dtype == dtype and name not in self._on_host and value.pointer and value.pointer % 16 == 0:
                    call.pointers[name] = value.pointer
                    continue
                value = self.stream.download(value.pointer, value.shape, value.dtype)
            array = np.array(value, dtype, order="C") if name in self._on_host else np.asarray(value, dtype, order="C")
            if name in self._on_host:
                call.keep(name, array)
            else:
                self.stream.upload(array, call.allocate(name, array.nbytes).pointer)

    def _bind(self, call: _Call) -> None:
        context, library = self.context, self._library
        library.forget_errors()
        self._drop_graph()
        for name in self._inputs:
            if not context.set_input_shape(name, call.shapes[name]):
                library.forget_errors()
                low, _, high = self.engine.get_tensor_profile_shape(name, 0)
                raise ValueError(
                    f'input "{name}" has shape {call.shapes[name]}, and the engine was built for {tuple(low)} to '
                    f"{tuple(high)}. Widen shapes=."
                )
            context.set_tensor_address(name, call.pointers[name])
        try:
            context.infer_shapes()
        except RuntimeError:
            raise library.failure("TensorRT cannot work out the outputs' shapes") from None
        for name in self._outputs:
            shape = tuple(context.get_tensor_shape(name))
            if _depends_on_data(shape):  # TensorRT asks for the memory as it runs.
                if name not in self._allocators:
                    self._allocators[name] = _allocator(library.trt)
                context.set_output_allocator(name, self._allocators[name])
                continue
            call.shapes[name] = shape
            if name in self._on_host:
                call.keep(name, np.zeros(shape, self._dtypes[name]))
            elif name not in call.pointers:
                self.stream.poison(call.allocate(name, math.prod(shape) * self._dtypes[name].itemsize))
            context.set_tensor_address(name, call.pointers[name])
        if self._captures:
            if self._allocators:
                raise ValueError("-cuda:graph=on cannot hold an output whose shape depends on the data")
            self._enqueue()  # The first call at a shape does work that cannot be captured.
            self.stream.wait()
            self._graph = self.stream.capture(self._enqueue)
        self._current = call

    def _launch(self) -> None:
        if self._graph:
            self._graph.launch()
        else:
            self._enqueue()

    def _enqueue(self) -> None:
        if not self.context.execute_async_v3(int(self.stream.handle)):
            raise self._library.failure("TensorRT cannot run the engine")

    def _fetch(self, call: _Call, name: str) -> Array:
        if name in call.host:
            return call.host[name]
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
                old, self.buffer = self.buffer, cuda.Buffer(size)
                old.free()
            return self.buffer.pointer

        def reallocate_output_async(self, name: str, memory: object, size: int, alignment: int, stream: object) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Sequence[int]) -> None:
            self.shape = tuple(shape)

        def free(self) -> None:
            self.buffer.free()

    return Allocator()
