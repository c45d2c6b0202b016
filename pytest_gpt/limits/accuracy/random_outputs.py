"""Outputs that mean nothing. A guard that passes them would pass any engine."""

from __future__ import annotations

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays

TRIES = 2
"""Nonsense can pass a small set by chance, so it must pass this often."""


def like(outputs: Arrays, rng: np.random.Generator) -> Arrays:
    return {name: _like(array, rng) for name, array in outputs.items()}


def _like(array: Array, rng: np.random.Generator) -> Array:
    """Floats double on average, so that an output which is itself a loss gets worse."""
    if "float" in array.dtype.name:
        most = 1e4 if array.itemsize <= 2 else 1e30  # A loop feeds nonsense back, and it would grow without end.
        wide = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0).clip(-most, most)
        middle, size = 2 * wide.sum() / max(1, wide.size), 4 * (np.abs(wide).max(initial=0) or 1)
        return np.asarray(rng.uniform(middle - size, middle + size, array.shape)).astype(array.dtype)
    if array.dtype.kind in "iu":
        return np.asarray(rng.integers(0, max(2, int(array.max(initial=0)) + 1), array.shape)).astype(array.dtype)
    return np.asarray(array + " x" if array.dtype == object else rng.random(array.shape) < 0.5).astype(array.dtype)
