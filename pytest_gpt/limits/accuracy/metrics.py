"""The five losses of the tuner, and the KL divergence, for one output of one sample."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from pytest_gpt.core.arrays import Array

BLOCK = 1 << 16
"""The elements that are widened at a time, so that a long output needs little more memory than it has."""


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


def row_blocks(rows: int, width: int) -> list[slice]:
    """Whole rows, a block of elements at a time. There is always one slice."""
    step = max(1, BLOCK // max(1, width))
    return [slice(start, start + step) for start in range(0, max(1, rows), step)]


def farthest(output: Array, reference: Array, gap: Array | None = None) -> int | None:
    """The flat index of the first element with the greatest distance, or None if all match. `gap` is as in `loss`."""
    index, top, start = None, 0.0, 0
    for a, r in _blocks(output, reference) if gap is None else [(output, reference)]:
        part = distance(a, r) if gap is None else gap
        if part.size and part[place := int(part.argmax())] > top:
            index, top = start + place * a.size // part.size, part[place]
        start += a.size
    return index


def loss(
    metric: str, output: Array, reference: Array, atol: float = 1e-5, rtol: float = 1e-5, gap: Array | None = None
) -> float:
    """The loss of numeric arrays of one shape. It is infinite where only one side is finite.

    `gap` is their `distance`, if the caller has it.
    """
    top, total, count = 0.0, 0.0, 0
    with np.errstate(over="ignore"):
        for a, r in _blocks(output, reference) if gap is None else [(output, reference)]:
            part = distance(a, r) if gap is None else gap
            most = float(part.max(initial=0))
            if not math.isfinite(most):
                return math.inf
            top, count = max(top, most), count + part.size
            if metric == "l1":
                total += float(part.sum())
            elif metric == "l2":
                total += float(np.square(part).sum())
            elif metric == "l0":
                total += int(np.count_nonzero(part > atol + rtol * np.abs(_finite(r))))
        if top == 0 or metric == "lInf":
            return top
        if metric == "kl":
            return _divergence(output, reference)
        return total / count if metric in ("l0", "l1", "l2") else _cosine(output, reference)


def _blocks(output: Array, reference: Array) -> list[tuple[Array, Array]]:
    if output.size <= BLOCK:
        return [(output, reference)]
    a, r = output.reshape(-1), reference.reshape(-1)
    return [(a[part], r[part]) for part in row_blocks(a.size, 1)]


def _finite(array: Array) -> Array:
    """Widened, with 0 for each infinity."""
    wide = widen(array)
    wide[np.isinf(wide)] = 0.0
    return wide


def _divergence(output: Array, reference: Array) -> float:
    """The mean over rows of KL(softmax(reference) || softmax(output)). A row with no finite score adds nothing."""
    width = reference.shape[-1] if reference.ndim else 1
    ours, theirs, total = output.reshape(-1, width), reference.reshape(-1, width), 0.0
    with np.errstate(invalid="ignore"):
        for rows in row_blocks(len(theirs), width):
            log_q, log_p = (_log_softmax(side[rows].astype(np.float64)) for side in (ours, theirs))
            p = np.exp(log_p)
            total += float(np.where(p > 0, p * (log_p - log_q), 0).sum())
    return max(0.0, total / len(theirs))


def _log_softmax(rows: Array) -> Array:
    rows = rows - rows.max(axis=1, keepdims=True)
    return np.asarray(rows - np.log(np.exp(rows).sum(axis=1, keepdims=True)))


def _cosine(output: Array, reference: Array) -> float:
    kept = [(_finite(output), _finite(reference))] if output.size <= BLOCK else None

    def pairs() -> Iterable[tuple[Array, Array]]:
        return kept or ((_finite(a), _finite(r)) for a, r in _blocks(output, reference))

    # Scaled to at most 1, so that the squares of huge values do not overflow.
    top_a = top_r = product = squares_a = squares_r = 0.0
    for a, r in pairs():
        top_a, top_r = float(max(top_a, a.max(), -a.min())), float(max(top_r, r.max(), -r.min()))
    if top_a == 0 or top_r == 0:
        return 1.0
    for a, r in pairs():
        a /= top_a
        r /= top_r
        # Not np.dot: the threads that BLAS starts keep spinning while the next engine is timed.
        product += float((a * r).sum())
        squares_a += float(np.square(a, out=a).sum())
        squares_r += float(np.square(r, out=r).sum())
    norms = math.sqrt(squares_a * squares_r)
    if norms * top_a * top_r < 1e-12:
        return 1.0
    return max(0.0, 1.0 - product / norms)
