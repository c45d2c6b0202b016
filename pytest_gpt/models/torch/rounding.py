"""Whether two runs in PyTorch gave the same outputs."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import torch

from pytest_gpt.core.arrays import Array


def same_but_for_rounding(outputs: Collection[Array], expected: Collection[Array], digits: float = 1 / 2) -> bool:
    """Floats must agree in this share of their type's `digits`, counted from the largest element."""
    return len(outputs) == len(expected) and all(
        _is_close(one, other, digits) for one, other in zip(outputs, expected, strict=True)
    )


def _is_close(one: Array, other: Array, digits: float) -> bool:
    if one.shape != other.shape or "float" not in other.dtype.name:
        return np.array_equal(one, other)
    wide = other.astype(np.float64)
    largest = np.abs(wide[np.isfinite(wide)]).max(initial=0)
    allowed = largest * torch.finfo(getattr(torch, other.dtype.name)).eps ** digits
    return np.allclose(one.astype(np.float64), wide, rtol=0, atol=allowed, equal_nan=True)
