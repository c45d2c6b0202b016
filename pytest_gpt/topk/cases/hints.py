"""Hints, from the perfect to the absurd. A kernel may use one to go faster, and never to go wrong."""

from __future__ import annotations

import numpy as np

from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.oracle.arrays import Array, format_of, view
from pytest_gpt.topk.oracle.rules import Rules

KINDS = (
    *("exact", "stale", "half", "random", "worst", "duplicate"),
    *("zero", "empty", "outside", "out_of_range", "one_short"),
)


def hints(kind: str, inputs: Inputs, rules: Rules, rng: np.random.Generator) -> Array:
    """A hint for each row, which counts from where the answer does."""
    form = format_of(inputs.scores.dtype, "scores")
    made = np.full((len(inputs.scores), inputs.k), -1, np.int32)
    for row, (start, end) in enumerate(zip(*inputs.windows(), strict=True)):
        origin = 0 if rules.relative else int(start)
        if kind == "zero":
            made[row] = 0
        elif kind == "outside":
            made[row] = np.resize(np.array([end - start, -1, end - start + 1, -2]) + origin, inputs.k)
        elif kind == "out_of_range":
            made[row] = np.resize([inputs.width, 2**31 - 1, -2, -(2**31), inputs.width + 4096], inputs.k)
        elif kind != "empty" and end > start:
            keys = rules.keys(view(inputs.scores[row, start:end], form.storage), form)
            places = _places(kind, keys, min(inputs.k, len(keys)), rng)
            made[row, : len(places)] = places + origin
    return made


def _places(kind: str, keys: Array, count: int, rng: np.random.Generator) -> Array:
    if kind == "duplicate":
        return np.full(count, keys.argmax())
    if kind == "random":
        return rng.choice(len(keys), count, replace=False)
    if kind == "stale":
        return rng.choice(_best(keys, min(2 * count, len(keys))), count, replace=False)
    places = rng.permutation(_best(~keys if kind == "worst" else keys, count))
    if kind == "half":
        places[::2] = rng.choice(len(keys), len(places[::2]), replace=False)
    if kind == "one_short":  # A cutoff taken from these passes k - 1 scores.
        places[keys[places].argmin()] = keys.argmax()
    return places


def _best(keys: Array, count: int) -> Array:
    """The best places, with the last of the ties: the same on every machine, and not what most kernels choose."""
    cutoff = np.partition(keys, -count)[-count]
    return np.concatenate([np.flatnonzero(keys == cutoff), np.flatnonzero(keys > cutoff)])[-count:]
