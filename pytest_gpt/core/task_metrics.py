"""Losses by what an output is used for: a label, a short list, or a choice of indices. Each is 0 to 1 for a row."""

from __future__ import annotations

import numpy as np

from pytest_gpt.core.metrics import Array


def labels(output: Array, reference: Array) -> Array:
    """1 for each row with another label. Floats are scores along the last axis; anything else is the label itself."""
    if "float" not in reference.dtype.name:
        return np.asarray(output != reference, np.float64).reshape(-1)
    return overlap(output, reference, 1)


def overlap(output: Array, reference: Array, k: int) -> Array:
    """For each row, the share of the output's best k that the reference ranks below its own best k."""
    ours, theirs = _rows(output), _rows(reference)
    k = min(k, theirs.shape[1])
    cutoff = np.sort(theirs, axis=1)[:, -k, None]
    # Among tied outputs the first wins, as it does in argmax.
    chosen = np.argsort(-ours.astype(np.float64), axis=1, kind="stable")[:, :k]
    return np.asarray((np.take_along_axis(theirs, chosen, axis=1) < cutoff).mean(axis=1))


def indices(output: Array, reference: Array, scores: Array) -> Array:
    """1 for each row whose indices repeat, leave the row, or pick other scores than the reference's. -1 is padding."""
    ours, theirs, scores = _rows(output).astype(np.int64), _rows(reference).astype(np.int64), _rows(scores)
    ordered = np.sort(ours, axis=1)
    wrong = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != -1)).any(axis=1)
    wrong |= ((ours < -1) | (ours >= scores.shape[1])).any(axis=1)
    wrong |= (ours == -1).sum(axis=1) != (theirs == -1).sum(axis=1)
    # Padding reads column 0 on both sides, equally often.
    a, b = (np.sort(np.take_along_axis(scores, side.clip(0, scores.shape[1] - 1), axis=1)) for side in (ours, theirs))
    return np.asarray(wrong | ((a != b) & ((a == a) | (b == b))).any(axis=1), np.float64)


def _rows(array: Array) -> Array:
    wide = array.astype(np.float64) if "float" in array.dtype.name else array
    return wide.reshape(-1, array.shape[-1] if array.ndim else 1)
