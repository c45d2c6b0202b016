"""Columns that an engine flattens, which a loss over the whole output can overlook."""

from __future__ import annotations

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.problem import listing
from pytest_gpt.limits.accuracy import metrics

MOST_COLUMNS = 1 << 18
"""Enough for the logits of a large vocabulary."""


class FlatColumns:
    """Finds last-axis columns that vary in the references and are constant in the outputs, over all samples.

    An axis whose length varies, or is very long, runs over time or the like, and has no columns.
    """

    def __init__(self) -> None:
        self._ranges: dict[str, tuple[Array, Array]] = {}
        """By output: each column's lowest and highest value. Row 0 is the engine's, and row 1 the reference's."""
        self._widths: dict[str, int | None] = {}

    def add(self, outputs: Arrays, references: Arrays) -> None:
        for name, reference in references.items():
            output = outputs.get(name)
            if output is None or output.shape != reference.shape or not reference.size or not reference.ndim:
                continue
            if any(metrics.is_exact(side) or side.dtype.kind == "c" for side in (output, reference)):
                continue
            width = reference.shape[-1]
            if width > MOST_COLUMNS or self._widths.setdefault(name, width) != width:
                self._widths[name] = None
                self._ranges.pop(name, None)
                continue
            self._extend_ranges(name, output.reshape(-1, width), reference.reshape(-1, width))

    def _extend_ranges(self, name: str, output: Array, reference: Array) -> None:
        for rows in metrics.row_blocks(*output.shape):
            both = np.array([output[rows], reference[rows]], np.float64)
            low = both.min(axis=1)
            high = both.max(axis=1)
            seen_low, seen_high = self._ranges.get(name, (low, high))
            self._ranges[name] = np.minimum(low, seen_low), np.maximum(high, seen_high)

    def warnings(self) -> list[str]:
        found = []
        for name, (low, high) in self._ranges.items():
            flat_in_engine = low[0] == high[0]
            # Rounding noise in a column that is constant in truth does not count as variation.
            varies_in_reference = ~np.isclose(low[1], high[1], rtol=1e-3, atol=1e-6)
            columns = [str(column) for column in np.flatnonzero(flat_in_engine & varies_in_reference)]
            if columns:
                found.append(
                    f'columns {listing(columns, 12)} of output "{name}" vary in the reference but are constant in '
                    "the engine's output; if they matter, judge them with Tolerance(..., on=...)"
                )
        return found
