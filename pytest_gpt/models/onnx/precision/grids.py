"""Rounding to the few values that a narrow type has: the scales, and the weights on them. NumPy only."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from pytest_gpt.core.arrays import Array

FP8 = ml_dtypes.float8_e4m3fn

_LARGEST_FP8 = float(ml_dtypes.finfo(FP8).max)


@dataclass(frozen=True)
class Grid:
    """A stored value q stands for (q - zero) * scale."""

    scale: Array
    zero: Array


def for_range(low: float, high: float, dtype: DTypeLike, symmetric: bool) -> Grid:
    """The grid for activations in this range. 0 is always on it, since padding needs that."""
    low = min(low, 0.0)
    high = max(high, 0.0)
    if symmetric:
        top = _LARGEST_FP8 if dtype == FP8 else 127
        return Grid(as_scale(max(-low, high) / top), np.zeros((), dtype))
    scale = as_scale((high - low) / 255)
    zero = np.iinfo(dtype).min + round(-low / float(scale))
    return Grid(scale, np.array(zero, dtype))


def largest(weight: Array, axis: int | None) -> Array:
    """The greatest magnitude at each index of an axis, or of the whole."""
    others = tuple(other for other in range(weight.ndim) if other != axis)
    return np.asarray(np.maximum(weight.max(others), -weight.min(others)), np.float32)


def to_int8(weight: Array, axis: int | None, dtype: str, levels: int, least: Array | float = 0) -> tuple[Array, Grid]:
    """Round a weight to a symmetric grid with `levels` steps to each side, and return the values and the grid.

    There is a scale for each index of `axis`, or one in all. None is below `least`.
    """
    scale = as_scale(np.maximum(largest(weight, axis) / levels, least))
    zero = 128 if dtype == "uint8" else 0
    steps = np.divide(weight, along(scale, axis, weight.ndim), dtype=np.float32)
    np.rint(steps, out=steps)
    if zero:
        steps += zero
    return np.ascontiguousarray(steps, dtype), Grid(scale, np.full(scale.shape, zero, dtype))


def to_fp8(weight: Array, axis: int | None) -> tuple[Array, Grid]:
    scale = as_scale(largest(weight, axis) / _LARGEST_FP8)
    steps = np.clip(weight / along(scale, axis, weight.ndim), -_LARGEST_FP8, _LARGEST_FP8)
    return np.ascontiguousarray(steps, FP8), Grid(scale, np.zeros(scale.shape, FP8))


def along(values: Array, axis: int | None, rank: int) -> Array:
    """Reshape `values` so that they broadcast along one axis of a tensor of this rank."""
    if axis is None:
        return values
    later_axes = [1] * (rank - 1 - axis)
    return values.reshape(-1, *later_axes)


def as_scale(step: Array | float) -> Array:
    """The step as a scale in fp32. Where it is too small to divide by, as for a channel of zeros, the scale is 1."""
    return np.where(np.asarray(step) >= np.finfo(np.float32).tiny, step, 1).astype(np.float32)
