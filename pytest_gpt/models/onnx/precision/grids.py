"""Rounding to the few values that a narrow type has: the scales, and the weights on them. NumPy only."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from pytest_gpt.core.arrays import Array

FP8 = ml_dtypes.float8_e4m3fn
BLOCK = 64
"""How many int4 weights share a scale. TensorRT takes 64 or 128."""

_LARGEST_FP8 = float(ml_dtypes.finfo(FP8).max)


@dataclass(frozen=True)
class Grid:
    """A stored value q stands for (q - zero) * scale."""

    scale: Array
    zero: Array


def for_range(low: float, high: float, dtype: DTypeLike, symmetric: bool) -> Grid:
    """For activations. 0 is always on the grid, since padding needs it."""
    low, high = min(low, 0.0), max(high, 0.0)
    if symmetric:
        return Grid(_scale(max(-low, high) / (_LARGEST_FP8 if dtype == FP8 else 127)), np.zeros((), dtype))
    scale = _scale((high - low) / 255)
    return Grid(scale, np.array(np.iinfo(dtype).min + round(-low / float(scale)), dtype))


def largest(weight: Array, axis: int | None) -> Array:
    """The greatest magnitude at each index of an axis, or of the whole."""
    others = tuple(other for other in range(weight.ndim) if other != axis)
    return np.asarray(np.maximum(weight.max(others), -weight.min(others)), np.float32)


def to_int8(weight: Array, axis: int | None, dtype: str, levels: int, least: Array | float = 0) -> tuple[Array, Grid]:
    """Symmetric, with `levels` steps to each side. No scale is below `least`."""
    scale = _scale(np.maximum(largest(weight, axis) / levels, least))
    zero = 128 if dtype == "uint8" else 0
    steps = np.divide(weight, along(scale, axis, weight.ndim), dtype=np.float32)
    np.rint(steps, out=steps)
    return np.ascontiguousarray(steps + zero if zero else steps, dtype), Grid(scale, np.full(scale.shape, zero, dtype))


def to_fp8(weight: Array, axis: int | None) -> tuple[Array, Grid]:
    scale = _scale(largest(weight, axis) / _LARGEST_FP8)
    steps = np.clip(weight / along(scale, axis, weight.ndim), -_LARGEST_FP8, _LARGEST_FP8)
    return np.ascontiguousarray(steps, FP8), Grid(scale, np.zeros(scale.shape, FP8))


def to_int4(matrix: Array) -> tuple[Array, Array]:
    """The values, and a scale for each block of rows in a column. The rows are a multiple of the block."""
    blocks = matrix.astype(np.float32).reshape(-1, BLOCK, matrix.shape[1])
    scale = _scale(np.maximum(blocks.max(1) / 7, blocks.min(1) / -8))
    return np.rint(blocks / scale[:, None]).reshape(matrix.shape).astype(np.int8).astype(ml_dtypes.int4), scale


def along(values: Array, axis: int | None, rank: int) -> Array:
    """Shaped to broadcast along one axis of a tensor."""
    return values if axis is None else values.reshape(-1, *[1] * (rank - 1 - axis))


def _scale(step: Array | float) -> Array:
    """A channel of zeros would have none."""
    return np.where(np.asarray(step) >= np.finfo(np.float32).tiny, step, 1).astype(np.float32)
