"""Tensors in TensorRT's padded and transposed formats, such as `HWC8`. Only a plan that the user built has them."""

from __future__ import annotations

import math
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
        """How many scalars the tensor takes in memory, with its padding."""
        if 0 in self.shape:
            return 0
        counts = [math.ceil(size / self._width_along(axis)) for axis, size in enumerate(self.shape)]
        return self.width * max(count * stride for count, stride in zip(counts, self.strides, strict=True))

    def packed(self, array: Array) -> Array:
        memory = np.zeros(self.scalars, array.dtype)
        memory[self._places()] = array
        return memory

    def unpacked(self, memory: Array) -> Array:
        return np.ascontiguousarray(memory[self._places()])

    def _width_along(self, axis: int) -> int:
        return self.width if axis == self.vectorized else 1

    def _places(self) -> Array:
        """For each scalar of the tensor, its index in memory."""
        places: Array = np.zeros(self.shape, np.int64)
        for axis, index in enumerate(np.indices(self.shape, sparse=True)):
            element, part = np.divmod(index, self._width_along(axis))
            places += element * self.strides[axis] * self.width + part
        return places
