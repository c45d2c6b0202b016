"""Arrays that are on a CUDA device: a caller's inputs, and an engine's outputs."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array
from pytest_gpt.store.arrays import dtype_named

DEFAULT_STREAM = 1
"""CUDA's legacy default stream, as the driver, DLPack and the array interface all number it."""
FIRST_GPU = (2, 0)
"""DLPack's name for the device that engines run on."""
NO_STREAM = -1
"""With this, a consumer of DLPack says that it orders its work by itself."""

_TORCH_STREAMS: dict[int, Any] = {}


class Resident:
    """An array that lies where an engine wants it, and is no NumPy array there."""

    __slots__ = ()
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def to_host(self) -> Array:
        """A copy of it."""
        raise NotImplementedError


class DeviceArray(Resident):
    """Contiguous memory on the first GPU. `owner` keeps it alive.

    Work on `stream` may still be writing it, and may write it again once it is let go. So a reader on another stream
    waits for that one first, and has it wait in turn.
    """

    is_ready = False
    """Whether the work that wrote it is known to have ended."""
    is_lent = False
    """Whether another library has been given its memory, and may use that on any stream."""

    def __init__(
        self, pointer: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: Any, stream: int = DEFAULT_STREAM
    ) -> None:
        self.pointer = pointer
        self.shape = shape
        self.dtype = dtype
        self.owner = owner
        self.stream = stream

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to_host(self) -> Array:
        """A NumPy copy."""
        if hasattr(self.owner, "get"):  # CuPy refuses to be converted in passing.
            return np.asarray(self.owner.get())
        return np.array(self.owner)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("An array on a GPU cannot be read by NumPy without a copy.")
        return np.asarray(self.to_host(), dtype)

    def __dlpack__(self, **keywords: Any) -> Any:
        if not hasattr(self.owner, "__dlpack__"):
            raise BufferError(f"a {type(self.owner).__name__} has no DLPack")
        return self.owner.__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return FIRST_GPU

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # PyTorch ignores the interface's stream, so the values must be there already.
        self._finish()
        self.is_lent = True
        pointer = 0 if 0 in self.shape else self.pointer
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": (pointer, False), "strides": None}

    def _finish(self) -> None:
        """Return once an engine has written this output."""

    def __repr__(self) -> str:
        return f"<array on the GPU of shape {self.shape}, {self.dtype}>"


class TensorArray(DeviceArray):
    """A contiguous PyTorch tensor, which is its `owner`."""

    def __init__(self, tensor: Any, torch_stream: Any) -> None:
        dtype = _dtype_of(tensor.dtype)
        super().__init__(tensor.data_ptr(), tuple(tensor.shape), dtype, tensor, torch_stream.cuda_stream)
        self.torch_stream = torch_stream

    def to_host(self) -> Array:
        self._finish()
        return tensor_as_array(self.owner.detach().cpu())

    def __dlpack__(self, **keywords: Any) -> Any:
        cuda = sys.modules["torch"].cuda
        self.is_lent = True
        # Or PyTorch would reuse the memory as soon as the stream that wrote it is free.
        self.owner.record_stream(cuda.current_stream(0))
        if self.is_ready:
            return self.owner.__dlpack__(**keywords)
        with cuda.stream(self.torch_stream):  # PyTorch has the consumer wait for the current stream.
            return self.owner.__dlpack__(**{"stream": None, **keywords})

    def _finish(self) -> None:
        if not self.is_ready:
            self.torch_stream.synchronize()


def on_device(value: Any) -> DeviceArray | None:
    """Describe a PyTorch tensor on a GPU, or a contiguous `__cuda_array_interface__`. None for all else.

    Raises:
        ValueError: It is on another GPU than the engines'.
    """
    if isinstance(value, DeviceArray):
        return value
    if hasattr(value, "is_cuda"):  # PyTorch's own interface has neither bfloat16 nor a stream.
        if not value.is_cuda:
            return None
        require_first_gpu(value.get_device())
        return TensorArray(value.contiguous(), current_torch_stream())
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    if hasattr(value, "__dlpack_device__"):
        require_first_gpu(value.__dlpack_device__()[1])
    if interface.get("strides") is not None:
        return None
    stream = interface.get("stream") or DEFAULT_STREAM
    return DeviceArray(interface["data"][0], tuple(interface["shape"]), np.dtype(interface["typestr"]), value, stream)


def require_first_gpu(index: int) -> None:
    if index != 0:
        raise ValueError(
            f"An input is on GPU {index}, and the engine runs on GPU 0. "
            "Move the input there, or choose the engine's GPU with CUDA_VISIBLE_DEVICES."
        )


def on_host(value: Array | Resident) -> Array:
    return value.to_host() if isinstance(value, Resident) else value


def callers_stream() -> int:
    """The stream on which this thread most likely works on an array that it has been lent."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return int(current_torch_stream().cuda_stream)
    return DEFAULT_STREAM


def current_torch_stream() -> Any:
    """As `torch.cuda.current_stream(0)`, in a third of its time."""
    torch = sys.modules["torch"]
    number = torch.accelerator.current_stream(0).stream_id
    if number not in _TORCH_STREAMS:
        _TORCH_STREAMS[number] = torch.cuda.current_stream(0)
    return _TORCH_STREAMS[number]


def tensor_as_array(tensor: Any) -> Array:
    """A NumPy array over the memory of a PyTorch tensor on the CPU."""
    dtype = _dtype_of(tensor.dtype)
    if dtype.name == "bfloat16":  # PyTorch does not convert it to NumPy.
        tensor = tensor.view(sys.modules["torch"].int16)
    return np.asarray(tensor.numpy()).view(dtype)


@functools.cache
def _dtype_of(torch_dtype: object) -> np.dtype[Any]:
    return dtype_named(str(torch_dtype).removeprefix("torch."))
