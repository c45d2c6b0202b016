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
    """A copy of any numeric array, as flat float64. A complex number counts as its two parts."""
    kind = np.complex128 if array.dtype.kind == "c" else np.float64
    return array.astype(kind, order="C").reshape(-1).view(np.float64)


def distance(output: Array, reference: Array) -> Array:
    """Flat `abs(output - reference)`; 0 where both hold the same infinity."""
    if output.dtype.kind in "iu" and output.dtype == reference.dtype:
        # float64 cannot tell neighbours above 2**53 apart, so integers are subtracted first.
        high, low = np.maximum(output, reference).reshape(-1), np.minimum(output, reference).reshape(-1)
        return np.asarray(high.astype(np.uint64) - low.astype(np.uint64), np.float64)
    gap, r = widen(output), widen(reference)
    same = gap == r
    with np.errstate(invalid="ignore", over="ignore"):
        gap -= r
    np.abs(gap, out=gap)
    if np.isnan(gap).any():
        gap[same] = 0.0
    return gap


def loss(
    metric: str, output: Array, reference: Array, atol: float = 1e-5, rtol: float = 1e-5, gap: Array | None = None
) -> float:
    """The loss of numeric arrays of one shape. It is infinite where only one side is finite.

    `gap` is their `distance`, if the caller has it.
    """
    gap = distance(output, reference) if gap is None else gap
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
        if metric == "l0":
            return float((gap > atol + rtol * np.abs(_finite(reference))).mean())
        return _cosine(_finite(output), _finite(reference))


def _finite(array: Array) -> Array:
    """Widened, with 0 for each infinity."""
    wide = widen(array)
    wide[np.isinf(wide)] = 0.0
    return wide


def _cosine(a: Array, r: Array) -> float:
    """This overwrites both arrays."""
    # Scaled to at most 1, so that the squares of huge values do not overflow.
    top_a, top_r = (float(max(side.max(), -side.min())) for side in (a, r))
    if top_a == 0 or top_r == 0:
        return 1.0
    a /= top_a
    r /= top_r
    # Not np.dot: the threads that BLAS starts keep spinning while the next engine is timed.
    product = float((a * r).sum())
    norms = float(np.sqrt(np.square(a, out=a).sum() * np.square(r, out=r).sum()))
    if norms * top_a * top_r < 1e-12:
        return 1.0
    return max(0.0, 1.0 - product / norms)
