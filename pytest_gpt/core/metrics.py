"""The five losses of the tuner, for one output of one sample."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = Mapping[str, Array]


def is_exact(array: Array) -> bool:
    """Strings and booleans have no distance: they match or they do not."""
    return array.dtype.kind in "bOSU"


def widen(array: Array) -> Array:
    """Any numeric array as flat float64. A complex number counts as its two parts."""
    if array.dtype.kind == "c":
        return np.ascontiguousarray(array, np.complex128).reshape(-1).view(np.float64)
    return array.astype(np.float64).reshape(-1)


def distance(output: Array, reference: Array) -> Array:
    """Flat `abs(output - reference)`; 0 where both hold the same infinity."""
    if output.dtype.kind in "iu" and output.dtype == reference.dtype:
        # float64 cannot tell neighbours above 2**53 apart, so integers are subtracted first.
        high, low = np.maximum(output, reference).reshape(-1), np.minimum(output, reference).reshape(-1)
        return np.asarray(high.astype(np.uint64) - low.astype(np.uint64), np.float64)
    a, r = widen(output), widen(reference)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(a == r, 0.0, np.abs(a - r))


def loss(metric: str, output: Array, reference: Array, atol: float = 1e-5, rtol: float = 1e-5) -> float:
    """The loss of numeric arrays of one shape. It is infinite where only one side is finite."""
    gap = distance(output, reference)
    if not gap.any():
        return 0.0
    if not np.isfinite(gap).all():
        return np.inf
    with np.errstate(over="ignore"):
        if metric == "l1":
            return float(gap.mean())
        if metric == "l2":
            return float(np.square(gap).mean())
        if metric == "lInf":
            return float(gap.max())
        r = np.nan_to_num(widen(reference), posinf=0, neginf=0)
        if metric == "l0":
            return float((gap > atol + rtol * np.abs(r)).mean())
        return _cosine(np.nan_to_num(widen(output), posinf=0, neginf=0), r)


def _cosine(a: Array, r: Array) -> float:
    # Scaled to at most 1, so that the squares of huge values do not overflow.
    top_a, top_r = float(np.abs(a).max()), float(np.abs(r).max())
    if top_a == 0 or top_r == 0:
        return 1.0
    a, r = a / top_a, r / top_r
    # Not np.dot: the threads that BLAS starts keep spinning while the next engine is timed.
    norms = float(np.sqrt((a * a).sum() * (r * r).sum()))
    if norms * top_a * top_r < 1e-12:
        return 1.0
    return max(0.0, 1.0 - float((a * r).sum()) / norms)
