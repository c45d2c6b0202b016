"""The arithmetic of the named metrics, for one output of one sample.

`loss` gives those that compare elements. `labels`, `overlap` and `indices` give each row a loss from 0 to 1.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from pytest_gpt.core.arrays import Array

BLOCK = 1 << 16
"""The elements that are widened at a time, so that a long output needs little more memory than it has."""


def is_exact(array: Array) -> bool:
    """Strings and booleans have no distance: they match or they do not."""
    return array.dtype.kind in "bOSU"


def is_text(array: Array) -> bool:
    return array.dtype.kind in "OSU"


def is_integer(array: Array) -> bool:
    return array.dtype.kind in "iu"


def is_float(array: Array) -> bool:
    """NumPy does not count bfloat16 and the 8-bit floats among its own, so the type's name tells."""
    return "float" in array.dtype.name


def is_continuous(array: Array) -> bool:
    """Whether it holds floats or complex numbers."""
    return not is_exact(array) and not is_integer(array)


def widen(array: Array) -> Array:
    """A copy of any numeric array, as flat float64. A complex number counts as its two parts."""
    kind = np.complex128 if array.dtype.kind == "c" else np.float64
    return array.astype(kind, order="C").reshape(-1).view(np.float64)


def distance(output: Array, reference: Array) -> Array:
    """Flat `abs(output - reference)`; 0 where both hold the same infinity."""
    if is_integer(output) and output.dtype == reference.dtype:
        # float64 cannot tell neighbours above 2**53 apart, so integers are subtracted first.
        high = np.maximum(output, reference).reshape(-1)
        low = np.minimum(output, reference).reshape(-1)
        return np.asarray(high.astype(np.uint64) - low.astype(np.uint64), np.float64)
    gap = widen(output)
    theirs = widen(reference)
    same = gap == theirs
    with np.errstate(invalid="ignore", over="ignore"):
        gap -= theirs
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
    index = None
    top = 0.0
    start = 0
    for block, distances in _distances(output, reference, gap):
        if distances.size:
            place = int(distances.argmax())
            if distances[place] > top:
                top = distances[place]
                index = start + place * block.size // distances.size  # A complex element has two distances.
        start += block.size
    return index


def loss(
    metric: str, output: Array, reference: Array, atol: float = 1e-5, rtol: float = 1e-5, gap: Array | None = None
) -> float:
    """The loss of numeric arrays of one shape. It is infinite where only one side is finite.

    `gap` is their `distance`, if the caller has it.
    """
    top = 0.0
    total = 0.0
    count = 0
    with np.errstate(over="ignore"):
        for block, distances in _distances(output, reference, gap):
            most = float(distances.max(initial=0))
            if not math.isfinite(most):
                return math.inf
            top = max(top, most)
            count += distances.size
            if metric == "l1":
                total += float(distances.sum())
            elif metric == "l2":
                total += float(np.square(distances).sum())
            elif metric == "l0":
                total += int(np.count_nonzero(distances > atol + rtol * np.abs(_finite(block))))
        if top == 0 or metric == "lInf":
            return top
        if metric == "kl":
            return _divergence(output, reference)
        if metric in ("l0", "l1", "l2"):
            return total / count
        return _cosine(output, reference)


def _distances(output: Array, reference: Array, gap: Array | None) -> Iterator[tuple[Array, Array]]:
    """Each block of the reference, with the output's distances from it."""
    if gap is not None:
        yield reference, gap
        return
    for ours, theirs in _blocks(output, reference):
        yield theirs, distance(ours, theirs)


def _blocks(output: Array, reference: Array) -> list[tuple[Array, Array]]:
    if output.size <= BLOCK:
        return [(output, reference)]
    ours = output.reshape(-1)
    theirs = reference.reshape(-1)
    return [(ours[block], theirs[block]) for block in row_blocks(ours.size, 1)]


def _finite(array: Array) -> Array:
    """Widened, with 0 for each infinity."""
    wide = widen(array)
    wide[np.isinf(wide)] = 0.0
    return wide


def _divergence(output: Array, reference: Array) -> float:
    """The mean over rows of KL(softmax(reference) || softmax(output)). A row with no finite score adds nothing."""
    ours = _rows(output)
    theirs = _rows(reference)
    total = 0.0
    with np.errstate(invalid="ignore"):
        for rows in row_blocks(*theirs.shape):
            log_q = _log_softmax(ours[rows].astype(np.float64))
            log_p = _log_softmax(theirs[rows].astype(np.float64))
            p = np.exp(log_p)
            total += float(np.where(p > 0, p * (log_p - log_q), 0).sum())
    return max(0.0, total / len(theirs))


def _log_softmax(rows: Array) -> Array:
    rows = rows - rows.max(axis=1, keepdims=True)
    return np.asarray(rows - np.log(np.exp(rows).sum(axis=1, keepdims=True)))


def _cosine(output: Array, reference: Array) -> float:
    """1 minus the cosine. It takes two passes, and only a small output is kept widened between them."""
    kept = []
    if output.size <= BLOCK:
        kept.append((_finite(output), _finite(reference)))

    def pairs() -> Iterable[tuple[Array, Array]]:
        if kept:
            return kept
        return ((_finite(ours), _finite(theirs)) for ours, theirs in _blocks(output, reference))

    # Scaled to at most 1, so that the squares of huge values do not overflow.
    our_top = their_top = 0.0
    for ours, theirs in pairs():
        our_top = float(max(our_top, ours.max(), -ours.min()))
        their_top = float(max(their_top, theirs.max(), -theirs.min()))
    if our_top == 0 or their_top == 0:
        return 1.0
    product = our_squares = their_squares = 0.0
    for ours, theirs in pairs():
        ours /= our_top
        theirs /= their_top
        # Not np.dot: the threads that BLAS starts keep spinning while the next engine is timed.
        product += float((ours * theirs).sum())
        our_squares += float(np.square(ours, out=ours).sum())
        their_squares += float(np.square(theirs, out=theirs).sum())
    norms = math.sqrt(our_squares * their_squares)
    if norms * our_top * their_top < 1e-12:
        return 1.0
    return max(0.0, 1.0 - product / norms)


def labels(output: Array, reference: Array) -> Array:
    """1 for each row with another label. Floats are scores along the last axis; anything else is the label itself."""
    if is_float(reference):
        return overlap(output, reference, 1)
    return np.asarray(output != reference, np.float64).reshape(-1)


def overlap(output: Array, reference: Array, k: int) -> Array:
    """For each row, the share of the output's best k that the reference ranks below its own best k."""
    ours = _rows(output)
    theirs = _rows(reference)
    k = min(k, theirs.shape[1])
    shares = np.empty(len(theirs))
    for rows in row_blocks(*theirs.shape):
        picked = _sortable(np.take_along_axis(theirs[rows], best(ours[rows], k), axis=1))
        shares[rows] = (picked < _kth_highest(theirs[rows], k)).mean(axis=1)
    return shares


def best(rows: Array, k: int) -> Array:
    """The columns of each row's k highest values. Among ties the first wins, as it does in argmax."""
    step = max(k, BLOCK)

    def ranked(values: Array) -> Array:
        return np.argsort(np.negative(values.astype(np.float64)), axis=1, kind="stable")[:, :k]

    chosen = ranked(rows[:, :step])
    for start in range(step, rows.shape[1], step):
        both = np.hstack([chosen, start + ranked(rows[:, start : start + step])])
        chosen = np.take_along_axis(both, ranked(np.take_along_axis(rows, both, axis=1)), axis=1)
    return chosen


def _kth_highest(rows: Array, k: int) -> Array:
    step = max(k, BLOCK)
    top = np.sort(_sortable(rows[:, :step]))[:, -k:]
    for start in range(step, rows.shape[1], step):
        top = np.sort(np.hstack([top, _sortable(rows[:, start : start + step])]))[:, -k:]
    return top[:, :1]


def indices(output: Array, reference: Array, scores: Array) -> Array:
    """1 for each row whose indices repeat, leave the row, or pick other scores than the reference's. -1 is padding."""
    ours = _rows(output)
    theirs = _rows(reference)
    scores = _rows(scores)
    wrong = np.empty(len(theirs))
    for rows in row_blocks(*theirs.shape):
        wrong[rows] = _wrong_indices(ours[rows].astype(np.int64), theirs[rows].astype(np.int64), scores[rows])
    return wrong


def _wrong_indices(ours: Array, theirs: Array, scores: Array) -> Array:
    ordered = np.sort(ours, axis=1)
    repeat = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != -1)).any(axis=1)
    outside = ((ours < -1) | (ours >= scores.shape[1])).any(axis=1)
    other_padding = (ours == -1).sum(axis=1) != (theirs == -1).sum(axis=1)
    our_picks = _picked(scores, ours)
    their_picks = _picked(scores, theirs)
    both_nan = (our_picks != our_picks) & (their_picks != their_picks)
    other_picks = ((our_picks != their_picks) & ~both_nan).any(axis=1)
    return np.asarray(repeat | outside | other_padding | other_picks)


def _picked(scores: Array, columns: Array) -> Array:
    """Each row's scores at these columns, sorted. Padding reads column 0, on both sides equally often."""
    return np.sort(_sortable(np.take_along_axis(scores, columns.clip(0, scores.shape[1] - 1), axis=1)))


def _rows(array: Array) -> Array:
    """As a matrix whose rows run along the last axis."""
    return array.reshape(-1, array.shape[-1] if array.ndim else 1)


def _sortable(array: Array) -> Array:
    """Floats as float64. Integers keep their type, since float64 would tie large neighbours."""
    if array.dtype.kind in "biuOSUc":
        return array
    return array.astype(np.float64)
