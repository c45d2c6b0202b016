"""Columns that an engine flattens, which a loss over the whole output can overlook."""

from __future__ import annotations

import numpy as np

from pytest_gpt.core import metrics
from pytest_gpt.core.metrics import Array, Arrays
from pytest_gpt.core.problem import listing


class FlatColumns:
    """Finds last-axis columns that vary in the references and are constant in the outputs, over all samples."""

    def __init__(self) -> None:
        self._ranges: dict[tuple[str, int], tuple[Array, Array]] = {}

    def add(self, outputs: Arrays, references: Arrays) -> None:
        for name, reference in references.items():
            output = outputs.get(name)
            if output is None or output.shape != reference.shape or not reference.size or not reference.ndim:
                continue
            if any(metrics.is_exact(side) or side.dtype.kind == "c" for side in (output, reference)):
                continue
            key = (name, reference.shape[-1])
            both = [metrics.widen(side).reshape(-1, key[1]) for side in (output, reference)]
            low, high = np.stack([side.min(axis=0) for side in both]), np.stack([side.max(axis=0) for side in both])
            seen_low, seen_high = self._ranges.get(key, (low, high))
            self._ranges[key] = np.minimum(low, seen_low), np.maximum(high, seen_high)

    def warnings(self) -> list[str]:
        found = []
        for (name, _), (low, high) in self._ranges.items():
            # Rounding noise in a column that is constant in truth does not count as variation.
            varies = ~np.isclose(low[1], high[1], rtol=1e-3, atol=1e-6)
            columns = [str(column) for column in np.flatnonzero(varies & (low[0] == high[0]))]
            if columns:
                found.append(
                    f'columns {listing(columns, 12)} of output "{name}" vary in the reference but are constant in '
                    "the engine's output; if they matter, judge them with Tolerance(..., on=...)"
                )
        return found
