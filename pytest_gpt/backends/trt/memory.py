"""Device memory that is used again, and the arrays in it that a caller can own."""

from __future__ import annotations

import ctypes
import math
from collections import defaultdict
from typing import Any

import numpy as np

from pytest_gpt.backends.trt import cuda
from pytest_gpt.core.arrays import Array
from pytest_gpt.data.device import DEFAULT_STREAM, FIRST_GPU, NO_STREAM, DeviceArray, callers_stream

_LEAST_STEP = 512
_SPARE_BYTES = 64 << 20
"""Idle memory up to this size is never worth a wait for the device."""
_MOST_LENT = 64
_TYPE_CODES = {"bfloat16": 4, "float8_e4m3fn": 10}
"""DLPack's codes for the types that cuda-core does not export. They leave it as unsigned integers."""
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Where that code lies in each of the two structures of `dlpack.h`, by the capsule's name."""


def size_class(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    """An array's bytes, rounded up by at most a quarter, so that a cache can grow for many calls in the same memory."""
    size = math.prod(shape) * dtype.itemsize
    step = max(1 << size.bit_length() >> 3, _LEAST_STEP)
    return max(-(-size // step), 1) * step


class Pool:
    """Memory for work on one stream. That orders the old use of a buffer before the new, so nothing need wait.

    One thread at a time takes arrays from it, and any thread may let go of them.
    """

    def __init__(self, stream: cuda.Stream) -> None:
        self.stream = stream
        self.most_bytes = 0
        """The most that it has held, in use or idle."""
        self._bytes = 0
        self._most_in_use = 0
        self._idle: defaultdict[int, list[cuda.Buffer]] = defaultdict(list)
        self._were_lent: list[cuda.Buffer] = []
        """Idle, but another library may have left work on them, on a stream that we do not know."""
        self._is_closed = False

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int = 0) -> PooledArray:
        """A new array, with whatever values the memory held. `size` is its `size_class`, if that is at hand."""
        size = size or size_class(shape, dtype)
        idle = self._idle[size]
        if not idle:
            self._take_back_lent()
        buffer = idle.pop() if idle else self._allocate(size)
        return PooledArray(buffer, shape, dtype, self)

    def give_back(self, buffer: cuda.Buffer, was_lent: bool) -> None:
        """The garbage collector calls this at any time, so it takes no lock."""
        if self._is_closed:
            return
        if was_lent:
            self._were_lent.append(buffer)
        else:
            self._idle[buffer.size].append(buffer)

    def close(self) -> None:
        """Free the idle memory. An array that is still held stays valid, and frees its own."""
        self._is_closed = True
        self._idle.clear()
        self._were_lent.clear()

    def _take_back_lent(self) -> None:
        """Once enough lent buffers have come back, one wait for the device makes them all safe to use."""
        returned = list(self._were_lent)
        if len(returned) < _MOST_LENT and sum(buffer.size for buffer in returned) < _SPARE_BYTES:
            return
        cuda.wait_for_every_stream()
        del self._were_lent[: len(returned)]
        for buffer in returned:
            self._idle[buffer.size].append(buffer)

    def _allocate(self, size: int) -> cuda.Buffer:
        """First free the idle buffers, which are of other sizes, if they outweigh what was ever in use at once."""
        idle_bytes = sum(own_size * len(buffers) for own_size, buffers in self._idle.items())
        self._most_in_use = max(self._most_in_use, self._bytes - idle_bytes + size)
        if idle_bytes > max(self._most_in_use, _SPARE_BYTES):
            self.stream.wait()
            for buffers in self._idle.values():
                while buffers:
                    self._bytes -= buffers.pop().size
        buffer = cuda.Buffer(size)
        self._bytes += size
        self.most_bytes = max(self.most_bytes, self._bytes)
        return buffer


class PooledArray(DeviceArray):
    """Its memory goes back to the pool with the last reference to it, which may be another library's tensor."""

    def __init__(self, buffer: cuda.Buffer, shape: tuple[int, ...], dtype: np.dtype[Any], pool: Pool) -> None:
        # Not through `super()`, which would double the cost of what a loop does for each output at each step.
        self.pointer = buffer.pointer
        self.shape = shape
        self.dtype = dtype
        self.owner = buffer
        self.stream = pool.stream.handle
        self._pool = pool

    def __del__(self) -> None:
        self._pool.give_back(self.owner, self.is_lent)

    def __reduce__(self) -> Any:
        """A pickle or a copy of it is a plain array. Two of these over one buffer would both give it back."""
        return np.asarray, (self.to_host(),)

    def to_host(self) -> Array:
        cuda.activate()
        stream = self._pool.stream
        if self.is_lent:
            cuda.call("cuStreamSynchronize", callers_stream())
        array = np.empty(self.shape, self.dtype)
        stream.download(self.pointer, array.ctypes.data, self.nbytes)
        stream.wait()
        return array

    def __dlpack__(self, **keywords: Any) -> Any:
        try:
            from cuda.core import Buffer
            from cuda.core.utils import StridedMemoryView
        except ImportError:
            raise BufferError("DLPack needs NVIDIA's cuda-core; pip install cuda-core") from None

        if keywords.get("dl_device") not in (None, FIRST_GPU) or keywords.get("copy"):
            raise BufferError("This array is shared only where it is, on the GPU. np.asarray() gives a copy.")
        cuda.activate()
        consumer = keywords.get("stream") or DEFAULT_STREAM
        if consumer != NO_STREAM and not self.is_ready:
            self._pool.stream.precede(consumer)
        self.is_lent = True
        memory = Buffer.from_handle(self.pointer, self.owner.size, owner=self)
        type_code = _TYPE_CODES.get(self.dtype.name)
        dtype = self.dtype if type_code is None else np.dtype(f"u{self.dtype.itemsize}")
        view = StridedMemoryView.from_buffer(memory, self.shape, dtype=dtype)
        capsule = view.__dlpack__(max_version=keywords.get("max_version"))
        if type_code is not None:
            _set_type_code(capsule, type_code)
        return capsule

    def _finish(self) -> None:
        if not self.is_ready:
            cuda.activate()
            self._pool.stream.wait()


def _set_type_code(capsule: object, code: int) -> None:
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = name_of(capsule)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    ctypes.c_uint8.from_address(address + _TYPE_CODE_OFFSETS[name]).value = code
