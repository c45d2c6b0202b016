"""Whether two runs in PyTorch gave the same outputs."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import torch

from pytest_gpt.core.arrays import Array, Arrays


def roughly_equal(outputs: Arrays, expected: Arrays) -> bool:
    """Whether the outputs agree to about 1%. That allows for the rounding of a number that has become a tensor."""
    if len(outputs) != len(expected):
        return False
    for one, other in zip(outputs.values(), expected.values(), strict=True):
        if one.shape != other.shape:
            return False
        if not np.allclose(one.astype(float), other.astype(float), rtol=1e-2, atol=1e-3, equal_nan=True):
            return False
    return True


def same_but_for_rounding(outputs: Collection[Array], expected: Collection[Array], digits: float = 1 / 2) -> bool:
    """Whether floats agree in this share of their type's `digits`, counted from the largest, and all else exactly."""
    if len(outputs) != len(expected):
        return False
    return all(_is_close(one, other, digits) for one, other in zip(outputs, expected, strict=True))


def _is_close(one: Array, other: Array, digits: float) -> bool:
    if one.shape != other.shape or "float" not in other.dtype.name:
        return np.array_equal(one, other)
    wide = other.astype(np.float64)
    largest = np.abs(wide[np.isfinite(wide)]).max(initial=0)
    allowed = largest * torch.finfo(getattr(torch, other.dtype.name)).eps ** digits
    return np.allclose(one.astype(np.float64), wide, rtol=0, atol=allowed, equal_nan=True)
