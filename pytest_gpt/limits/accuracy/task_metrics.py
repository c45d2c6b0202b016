"""Losses by what an output is used for: a label, a short list, or a choice of indices. Each is 0 to 1 for a row."""

from __future__ import annotations

import numpy as np

from pytest_gpt.core.arrays import Array
from pytest_gpt.limits.accuracy import metrics


def labels(output: Array, reference: Array) -> Array:
    """1 for each row with another label. Floats are scores along the last axis; anything else is the label itself."""
    if "float" not in reference.dtype.name:
        return np.asarray(output != reference, np.float64).reshape(-1)
    return overlap(output, reference, 1)


def overlap(output: Array, reference: Array, k: int) -> Array:
    """For each row, the share of the output's best k that the reference ranks below its own best k."""
    ours, theirs = _rows(output), _rows(reference)
    k = min(k, theirs.shape[1])
    shares = np.empty(len(theirs))
    for part in metrics.row_blocks(*theirs.shape):
        picked = _wide(np.take_along_axis(theirs[part], best(ours[part], k), axis=1))
        shares[part] = (picked < _cutoff(theirs[part], k)).mean(axis=1)
    return shares


def best(rows: Array, k: int) -> Array:
    """The columns of each row's k highest values. Among ties the first wins, as it does in argmax."""
    step = max(k, metrics.BLOCK)

    def ranked(values: Array) -> Array:
        return np.argsort(np.negative(values.astype(np.float64)), axis=1, kind="stable")[:, :k]

    chosen = ranked(rows[:, :step])
    for start in range(step, rows.shape[1], step):
        both = np.hstack([chosen, start + ranked(rows[:, start : start + step])])
        chosen = np.take_along_axis(both, ranked(np.take_along_axis(rows, both, axis=1)), axis=1)
    return chosen


def _cutoff(rows: Array, k: int) -> Array:
    step = max(k, metrics.BLOCK)
    top = np.sort(_wide(rows[:, :step]))[:, -k:]
    for start in range(step, rows.shape[1], step):
        top = np.sort(np.hstack([top, _wide(rows[:, start : start + step])]))[:, -k:]
    return top[:, :1]


def indices(output: Array, reference: Array, scores: Array) -> Array:
    """1 for each row whose indices repeat, leave the row, or pick other scores than the reference's. -1 is padding."""
    ours, theirs, scores = _rows(output), _rows(reference), _rows(scores)
    wrong = np.empty(len(theirs))
    for part in metrics.row_blocks(*theirs.shape):
        wrong[part] = _wrong(ours[part].astype(np.int64), theirs[part].astype(np.int64), scores[part])
    return wrong


def _wrong(ours: Array, theirs: Array, scores: Array) -> Array:
    ordered = np.sort(ours, axis=1)
    wrong = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != -1)).any(axis=1)
    wrong |= ((ours < -1) | (ours >= scores.shape[1])).any(axis=1)
    wrong |= (ours == -1).sum(axis=1) != (theirs == -1).sum(axis=1)
    # Padding reads column 0 on both sides, equally often.
    picked = (np.take_along_axis(scores, side.clip(0, scores.shape[1] - 1), axis=1) for side in (ours, theirs))
    a, b = (np.sort(_wide(side)) for side in picked)
    return np.asarray(wrong | ((a != b) & ((a == a) | (b == b))).any(axis=1))


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1] if array.ndim else 1)


def _wide(array: Array) -> Array:
    """Integers keep their type, since float64 would tie large neighbours."""
    return array if array.dtype.kind in "biuOSUc" else array.astype(np.float64)
