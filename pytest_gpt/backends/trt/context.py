"""An execution context, and what it works out for the shapes of one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pytest_gpt.backends.trt import cuda
from pytest_gpt.backends.trt.layout import Layout
from pytest_gpt.backends.trt.memory import Pool, size_class
from pytest_gpt.backends.trt.plan import Plan, Values
from pytest_gpt.core.arrays import Array
from pytest_gpt.data.device import DeviceArray

ALIGNMENT = 256
"""Every address that TensorRT is given must be a multiple of this many bytes."""


@dataclass(eq=False)
class Binding:
    """All that follows from the shapes of a call's inputs."""

    profile: int
    inputs: dict[str, tuple[int, ...]]
    in_memory: dict[str, tuple[tuple[int, ...], np.dtype[Any], int]] = field(default_factory=dict)
    """The shape, type and size class of each tensor on the device. One with a layout is a single row there."""
    in_place: set[str] = field(default_factory=set)
    """The inputs that TensorRT can be given as they are."""
    layouts: dict[str, Layout] = field(default_factory=dict)
    host: dict[str, Array] = field(default_factory=dict)
    """The arrays that TensorRT reads or writes on the CPU."""
    late: list[str] = field(default_factory=list)
    """The outputs whose shapes depend on the data. TensorRT asks for their memory as it runs."""


class Context:
    """It is held to one profile, and is told only the shapes that differ from its last call's, since each is dear."""

    def __init__(self, plan: Plan, profile: int, activations: cuda.Buffer, pool: Pool) -> None:
        self._plan = plan
        self._profile = profile
        self._pool = pool
        self.trt_context = plan.new_context()
        with plan.host_turn:
            if profile and not self.trt_context.set_optimization_profile_async(profile, pool.stream.handle):
                raise plan.library.failure(f"TensorRT cannot use the optimisation profile {profile}")
        plan.library.set_activations(self.trt_context, activations.pointer, activations.size)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._is_profiled = False
        self.allocators: dict[str, Any] = {}

    def binding_for(self, inputs: Values) -> Binding:
        """Ask TensorRT for the outputs' shapes, and for how each tensor lies in memory."""
        plan = self._plan
        binding = Binding(self._profile, {name: value.shape for name, value in inputs.items()})
        if not self._set_shapes(binding.inputs):
            raise plan.outside_the_profiles(inputs)
        for name in plan.on_host:
            if name in inputs:
                binding.host[name] = _aligned(np.asarray(inputs[name]))
                self.trt_context.set_tensor_address(name, binding.host[name].ctypes.data)
            else:
                self.trt_context.set_tensor_address(name, 0)  # Or `infer_shapes` would write into another call's array.
        try:
            with plan.host_turn:
                self.trt_context.infer_shapes()
        except RuntimeError:
            raise plan.library.failure("TensorRT cannot work out the outputs' shapes") from None
        for name, shape in binding.inputs.items():
            self._describe(binding, name, shape)
        for name in plan.outputs:
            self._describe(binding, name, tuple(self.trt_context.get_tensor_shape(name)))
        return binding

    def _describe(self, binding: Binding, name: str, shape: tuple[int, ...]) -> None:
        plan = self._plan
        dtype = plan.dtypes[name]
        is_linear = plan.is_linear(name, self._profile)
        if name in plan.on_host:
            binding.host.setdefault(name, _aligned(np.zeros(shape, dtype)))
        elif name not in binding.inputs and _depends_on_data(shape):
            if not is_linear:
                raise ValueError(f'the shape of output "{name}" depends on the data, so build it with a linear format')
            binding.late.append(name)
        elif is_linear:
            binding.in_memory[name] = shape, dtype, size_class(shape, dtype)
            # The engine writes into an input that an output aliases, and that must not be the caller's.
            if name in binding.inputs and name not in plan.aliases.values():
                binding.in_place.add(name)
        else:
            axis = plan.engine.get_tensor_vectorized_dim(name, self._profile)
            width = 1 if axis < 0 else plan.engine.get_tensor_components_per_element(name, self._profile)
            binding.layouts[name] = Layout(shape, tuple(self.trt_context.get_tensor_strides(name)), axis, width)
            row = (binding.layouts[name].scalars,)
            binding.in_memory[name] = row, dtype, size_class(row, dtype)

    def bind(self, binding: Binding, arrays: Mapping[str, DeviceArray]) -> None:
        """Give the context a call's shapes and addresses."""
        plan = self._plan
        if not self._set_shapes(binding.inputs):
            raise plan.library.failure("TensorRT does not take the inputs' shapes")
        set_address = self.trt_context.set_tensor_address
        for name, array in arrays.items():
            if not set_address(name, array.pointer):
                raise plan.library.failure(f'TensorRT does not take the memory of "{name}"')
        for name, on_host in binding.host.items():
            set_address(name, on_host.ctypes.data)
        for name in binding.late:
            if name not in self.allocators:
                self.allocators[name] = _allocator(plan.library.trt, self._pool)
                self.trt_context.set_output_allocator(name, self.allocators[name])
        if plan.profiler is not None and not self._is_profiled:
            self.trt_context.profiler = plan.profiler
            self._is_profiled = True

    def enqueue(self, stream: int) -> None:
        with self._plan.host_turn:
            is_queued = self.trt_context.execute_async_v3(stream)
        if not is_queued:
            raise self._plan.library.failure("TensorRT cannot run the engine")

    def _set_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        for name, shape in shapes.items():
            if self._shapes.get(name) != shape:
                if not self.trt_context.set_input_shape(name, shape):
                    self._shapes.clear()
                    return False
                self._shapes[name] = shape
        return True


def _aligned(array: Array) -> Array:
    """A copy at an address that TensorRT takes."""
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % ALIGNMENT)
    copy[...] = array
    return copy


def _depends_on_data(shape: tuple[int, ...]) -> bool:
    return -1 in shape


def _allocator(trt: Any, pool: Pool) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.memory = pool.array((0,), np.dtype(np.uint8))
            self.shape: tuple[int, ...] = ()

        def reallocate_output(self, name: str, memory: object, size: int, alignment: int) -> int:
            if size > self.memory.nbytes:
                self.memory = pool.array((size,), np.dtype(np.uint8))
            return self.memory.pointer

        def reallocate_output_async(self, name: str, memory: object, size: int, alignment: int, stream: object) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Sequence[int]) -> None:
            self.shape = tuple(shape)

    return Allocator()
