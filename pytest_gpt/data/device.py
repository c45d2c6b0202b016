"""Arrays that are already on a CUDA device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array
from pytest_gpt.store.arrays import dtype_named


@dataclass(frozen=True)
class DeviceArray:
    """Contiguous device memory. `owner` keeps it alive."""

    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object

    def to_host(self) -> Array:
        """A NumPy copy. Only an engine's outputs are read this way."""
        raise NotImplementedError


def on_device(value: Any) -> DeviceArray | None:
    """Describe a PyTorch tensor on the first GPU, or a contiguous `__cuda_array_interface__`. None for all else."""
    if isinstance(value, DeviceArray):
        return value
    if hasattr(value, "is_cuda"):  # PyTorch's own interface has no bfloat16.
        if not value.is_cuda or value.device.index:
            return None
        tensor = value.detach().contiguous()
        dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
        return DeviceArray(tensor.data_ptr(), tuple(tensor.shape), dtype, tensor)
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None or interface.get("strides") is not None:
        return None
    return DeviceArray(interface["data"][0], tuple(interface["shape"]), np.dtype(interface["typestr"]), value)


def on_host(value: Array | DeviceArray) -> Array:
    return value.to_host() if isinstance(value, DeviceArray) else value
