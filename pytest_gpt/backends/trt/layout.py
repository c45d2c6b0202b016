"""Tensors in TensorRT's padded and transposed formats, such as `HWC8`. Only a plan that the user built has them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pytest_gpt.core.arrays import Array


@dataclass(frozen=True)
class Layout:
    """Along the axis `vectorized`, if that is not -1, `width` scalars form one element. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    vectorized: int
    width: int

    @property
    def scalars(self) -> int:
        """With the padding."""
        if 0 in self.shape:
            return 0
        counts = [-(-size // self.width) if axis == self.vectorized else size for axis, size in enumerate(self.shape)]
        return self.width * max(count * stride for count, stride in zip(counts, self.strides, strict=True))

    def packed(self, array: Array) -> Array:
        memory = np.zeros(self.scalars, array.dtype)
        memory[self._places()] = array
        return memory

    def unpacked(self, memory: Array) -> Array:
        return np.ascontiguousarray(memory[self._places()])

    def _places(self) -> Array:
        places: Array = np.zeros(self.shape, np.int64)
        for axis, index in enumerate(np.indices(self.shape, sparse=True)):
            element, part = np.divmod(index, self.width if axis == self.vectorized else 1)
            places += element * self.strides[axis] * self.width + part
        return places
