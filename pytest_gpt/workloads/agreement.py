"""Whether two runs of the user's own code gave the same outputs, up to another machine's rounding."""

from __future__ import annotations

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.limits.accuracy.metrics import is_float

_ROUNDING, _ROUNDING_OF_HALVES = 0.01, 0.1
"""The share by which another machine may move a float. The first allows for TF32."""


def agree(today: Arrays, before: Arrays, strict: bool = False) -> bool:
    """Rounding can flip a label or move a value at a step, so 1% of the elements may differ. If `strict`, no label."""
    if not today.keys() >= before.keys():
        return False
    return all(_is_close(today[name], array, strict) for name, array in before.items())


def _is_close(today: Array, before: Array, strict: bool) -> bool:
    if today.shape != before.shape or not before.size:
        return today.shape == before.shape
    if not (is_float(before) and is_float(today)):
        forgiven = 0 if strict else max(1, before.size // 100)
        return bool((today != before).sum() <= forgiven)
    share = _ROUNDING_OF_HALVES if before.itemsize == 2 else _ROUNDING
    wide = before.astype(np.float64)
    sizes = np.abs(wide[np.isfinite(wide) & (wide != 0)])
    usual = float(np.median(sizes)) if sizes.size else 1.0
    far = ~np.isclose(today.astype(np.float64), wide, rtol=share, atol=share * usual, equal_nan=True)
    return bool(far.sum() <= before.size // 100)
