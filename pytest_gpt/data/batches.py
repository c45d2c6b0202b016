"""Which axes of a sample are its batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_gpt.core.arrays import Arrays, Span
from pytest_gpt.data.conditions import Shapes
from pytest_gpt.data.signature import Signature


@dataclass(frozen=True)
class Batch:
    """`axes` has the batch's axis in each array that has one. The others, such as a temperature, serve all rows."""

    rows: int
    axes: dict[str, int]

    @classmethod
    def of_inputs(cls, shapes: Shapes, signature: Signature, spans: Mapping[str, Span]) -> Batch:
        """Find the batch of a call with these shapes.

        One input says how many rows there are. We prefer one whose first axis varies among the samples, then one
        whose first axis the model leaves free, then the highest in rank.
        """
        names = [name for name, shape in shapes.items() if shape]
        if not names:
            return cls(0, {})
        free_axis = {name: _first_free_axis(signature.inputs[name].shape) for name in names}
        varies = {name: spans[name].min[0] != spans[name].max[0] for name in names}
        leader = max(names, key=lambda name: (varies[name], free_axis[name] == 0, len(shapes[name])))
        rows = shapes[leader][0]
        if free_axis[leader] != 0:  # The model fixes its batch size, so only the sizes can tell.
            return cls(rows, {name: 0 for name in names if shapes[name][0] == rows})
        axes = {}
        for name, axis in free_axis.items():
            if axis is None or shapes[name][axis] != rows:
                continue
            # A first axis that keeps its size while the batch varies has this many entries only by chance.
            if axis > 0 or varies[name] == varies[leader]:
                axes[name] = axis
        return cls(rows, axes)

    def in_outputs(self, together: Arrays, alone: Arrays) -> Batch:
        """Find the batch in the outputs, given those of all rows `together` and those of one row `alone`."""
        axes = {}
        for name, array in together.items():
            for axis, size in enumerate(array.shape):
                one_row = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
                if size == self.rows and alone[name].shape == one_row:
                    axes[name] = axis
        return Batch(self.rows, axes)

    def take(self, arrays: Arrays, rows: Sequence[int]) -> Arrays:
        """Cut the arrays down to these rows. Those without a batch stay whole."""
        taken = dict(arrays)
        for name, array in arrays.items():
            if name in self.axes:
                taken[name] = array.take(rows, self.axes[name])
        return taken

    def join(self, pieces: Sequence[Arrays]) -> Arrays:
        """Put several batches together. An array without a batch is taken from the first."""
        joined = dict(pieces[0])
        for name, axis in self.axes.items():
            joined[name] = np.concatenate([piece[name] for piece in pieces], axis)
        return joined


def _first_free_axis(shape: tuple[int | None, ...] | None) -> int | None:
    if shape is None:  # With an unknown rank, every axis is free.
        return 0
    if None in shape:
        return shape.index(None)
    return None
