"""NumPy arrays and PyTorch tensors alike, with scores handled as the signed integers that share their bits."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pytest_gpt.store.arrays import dtype_named

Array: TypeAlias = Any
"""A NumPy array or a PyTorch tensor."""


@dataclass(frozen=True)
class Format:
    """A dtype of scores."""

    name: str
    bits: int
    mantissa: int = 0

    @property
    def floating(self) -> bool:
        return self.mantissa > 0

    @property
    def unsigned(self) -> bool:
        return self.name.startswith("u")

    @property
    def storage(self) -> str:
        return f"int{self.bits}"

    @property
    def top(self) -> int:
        """Every bit but the sign."""
        return (1 << self.bits - 1) - 1

    @property
    def inf(self) -> int:
        """The bits of infinity. For an integer, `top`."""
        return self.top >> self.mantissa << self.mantissa


_FLOATS = [Format("float16", 16, 10), Format("bfloat16", 16, 7), Format("float32", 32, 23), Format("float64", 64, 52)]
_INTEGERS = [Format(f"{sign}int{bits}", bits) for sign in ("", "u") for bits in (8, 16, 32, 64)]
FORMATS = {form.name: form for form in _FLOATS + _INTEGERS}
_DLPACK_CPU = 1
_SHORT_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def dtype_name(dtype: Any) -> str:
    if isinstance(dtype, type | np.dtype):
        return str(np.dtype(dtype).name)
    return _SHORT_NAMES.get(str(dtype), str(dtype).removeprefix("torch."))


def format_of(dtype: Any, what: str) -> Format:
    name = dtype_name(dtype)
    if name not in FORMATS:
        raise ValueError(f"{what}: the dtype {name} cannot be ranked. Use one of: {', '.join(FORMATS)}.")
    return FORMATS[name]


def is_integer(array: Array) -> bool:
    return dtype_name(array.dtype).startswith(("int", "uint"))


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def library(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def as_array(value: object) -> Array:
    """A tensor on an accelerator stays as it is. Anything else becomes a NumPy array, with no copy if it can."""
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray) and not is_tensor(value):
        value = _from_dlpack(value)
    if is_tensor(value):
        tensor: Array = value
        return to_host(tensor) if tensor.device.type == "cpu" else tensor.detach()
    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _from_dlpack(value: Any) -> Array:
    if value.__dlpack_device__()[0] == _DLPACK_CPU:
        return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)  # The first knows bf16.
    try:
        import torch
    except ImportError:
        raise ImportError(
            'An array on a GPU is checked with PyTorch. Copy it to the host, or: pip install "pytest-gpt[torch]"'
        ) from None
    return torch.from_dlpack(value)


def to_host(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        return array
    tensor = array.detach().cpu().resolve_neg()
    if dtype_name(tensor.dtype) == "bfloat16":
        return view(view(tensor, "int16").numpy(), "bfloat16")
    return tensor.numpy()


def to_device(array: Array, device: Any) -> Array:
    """A tensor on that device, or a NumPy array for None."""
    if device is None:
        return to_host(array)
    if isinstance(array, np.ndarray):
        signed = np.require(array.view(f"i{array.itemsize}"), requirements=["C", "W"])
        array = view(sys.modules["torch"].from_numpy(signed), array.dtype.name)
    return array.to(device)


def device_of(array: Array) -> Any:
    return None if isinstance(array, np.ndarray) else array.device


def view(array: Array, name: str) -> Array:
    return array.view(dtype_named(name) if isinstance(array, np.ndarray) else getattr(library(array), name))


def cast(array: Array, name: str) -> Array:
    return array.astype(name, copy=False) if isinstance(array, np.ndarray) else array.to(getattr(library(array), name))


def repeated(row: Array, count: int) -> Array:
    """A batch of this one row, in no more memory."""
    return library(row).broadcast_to(row, (count, len(row)))


def arange(count: int, like: Array) -> Array:
    return np.arange(count) if isinstance(like, np.ndarray) else library(like).arange(count, device=like.device)


def show(bits: Array, form: Format) -> str:
    """One score, with the digits that tell it from its neighbours."""
    value = view(np.array(bits, form.storage), form.name)[()]
    if form.floating and int(bits) & form.top > form.inf:
        return f"nan (0x{int(bits) % (1 << form.bits):x})"
    return str(np.float32(value) if form.name == "bfloat16" else value)
