"""Weights in 8 or 4 bits, with a scale for each small block of them. NumPy only.

A matrix is (inputs, outputs), as in `x @ matrix`, and a block is some consecutive inputs of one output.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pytest_gpt.core.arrays import Array
from pytest_gpt.models.onnx.precision import grids

_ROWS_AT_ONCE = 64
"""So many rows are rounded before their errors are passed on to the rest in one product."""
_LEAST_DAMPING = 0.01


@dataclass(frozen=True)
class Blocks:
    """A stored value q stands for (q - zero) * scale. The last block is filled up with zeros."""

    values: Array
    """In uint8, as (blocks, size, outputs)."""
    scale: Array
    """As (blocks, outputs)."""
    zero: Array
    bits: int

    def packed(self) -> tuple[Array, Array, Array]:
        """The values, scales and zero points as MatMulNBits takes them: by output, and two nibbles to a byte."""
        values, zero = self.values, self.zero
        if self.bits == 4:
            values = values[:, 0::2] | values[:, 1::2] << 4
            zero = np.pad(zero, ((0, len(zero) % 2), (0, 0)))
            zero = zero[0::2] | zero[1::2] << 4
        return np.ascontiguousarray(values.transpose(2, 0, 1)), self.scale.T.copy(), zero.T.copy()


def rounded(matrix: Array, bits: int, size: int, with_zero: bool, seen: Array | None = None) -> Blocks:
    """Round to the nearest values; or, given rows of inputs that it has `seen`, so that their products stay nearest.

    Without `with_zero`, the zero point is the middle of the range.
    """
    rows, outputs = matrix.shape
    if rows % size:
        matrix = np.pad(matrix, ((0, -rows % size), (0, 0)))
    blocks = matrix.reshape(-1, size, outputs)
    low, high = np.minimum(blocks.min(1), 0), np.maximum(blocks.max(1), 0)
    top, middle = 2**bits - 1, 2 ** (bits - 1)
    if with_zero:
        scale = grids.as_scale((high - low) / top)
        zero = np.rint(-low / scale)
    else:
        scale = grids.as_scale(np.maximum(high / (top - middle), low / -middle))
        zero = np.full_like(scale, middle)
    if seen is None:
        steps = blocks / scale[:, None]
        np.rint(steps, out=steps)
        steps += zero[:, None]
        np.clip(steps, 0, top, out=steps)
    else:
        steps = np.repeat(zero, size, 0)
        steps[:rows] = _with_error_feedback(matrix[:rows], scale, zero, size, top, seen)
    return Blocks(steps.astype(np.uint8).reshape(blocks.shape), scale, zero.astype(np.uint8), bits)


def _with_error_feedback(matrix: Array, scale: Array, zero: Array, size: int, top: int, seen: Array) -> Array:
    """GPTQ: round one input's weights at a time, and let the inputs that correlate with it make up for the error.

    The inputs with the most energy go first, while there are still many others to help.
    """
    moments = _second_moments(seen)
    order = np.argsort(-np.diag(moments), kind="stable")
    factor = np.linalg.cholesky(np.linalg.inv(moments[np.ix_(order, order)])).T
    # Row i says how much of its error each later row takes over.
    shares = (factor / np.diag(factor)[:, None]).astype(np.float32)
    left = matrix[order].astype(np.float32)
    steps = np.empty_like(left)
    for start in range(0, len(left), _ROWS_AT_ONCE):
        end = start + _ROWS_AT_ONCE
        errors = np.zeros_like(left[start:end])
        for done, row in enumerate(range(start, start + len(errors))):
            weights = left[row] - shares[start:row, row] @ errors[:done]
            block = order[row] // size
            own = np.clip(np.rint(weights / scale[block]) + zero[block], 0, top)
            errors[done] = weights - (own - zero[block]) * scale[block]
            steps[order[row]] = own
        left[end:] -= shares[start:end, end:].T @ errors
    return steps


def _second_moments(seen: Array) -> Array:
    """Few rows show correlations that are chance. So the fewer there are, the more each input counts by itself."""
    moments = (seen.T @ seen).astype(np.float64)
    energies = np.diag(moments).copy()
    rows, inputs = seen.shape
    floor = _LEAST_DAMPING * (np.median(energies) or energies.mean() or 1)
    return np.asarray(moments + np.diag(energies * max(inputs / rows / 4, _LEAST_DAMPING) + floor))
