"""Which axes of a sample are its batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_gpt.core.arrays import Arrays, Span
from pytest_gpt.data.signature import Signature

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Batch:
    """`axes` has the batch's axis in each array that has one. The others, such as a temperature, serve all rows."""

    rows: int
    axes: dict[str, int]

    @classmethod
    def of_inputs(cls, shapes: Shapes, signature: Signature, spans: Mapping[str, Span]) -> Batch:
        """The rows are those of the input whose first axis varies, or at least is free, and is highest in rank."""
        free = {name: _first_free_axis(signature.inputs[name].shape) for name, shape in shapes.items() if shape}
        varies = {name: spans[name].min[0] != spans[name].max[0] for name in free}
        leader = max(free, key=lambda name: (varies[name], free[name] == 0, len(shapes[name])), default=None)
        if leader is None:
            return cls(0, {})
        rows = shapes[leader][0]
        if free[leader] != 0:
            return cls(rows, {name: 0 for name in free if shapes[name][0] == rows})
        moving = {name: axis for name, axis in free.items() if axis or (axis == 0 and varies[name] == varies[leader])}
        return cls(rows, {name: axis for name, axis in moving.items() if shapes[name][axis] == rows})

    def in_outputs(self, together: Arrays, alone: Arrays) -> Batch:
        """An output's batch is the one axis that has a single entry when a row runs alone."""
        axes = {
            name: axis
            for name, array in together.items()
            for axis, size in enumerate(array.shape)
            if size == self.rows and alone[name].shape == (*array.shape[:axis], 1, *array.shape[axis + 1 :])
        }
        return Batch(self.rows, axes)

    def take(self, arrays: Arrays, rows: Sequence[int]) -> Arrays:
        return {name: a.take(rows, self.axes[name]) if name in self.axes else a for name, a in arrays.items()}

    def join(self, parts: Sequence[Arrays]) -> Arrays:
        joined = {name: np.concatenate([part[name] for part in parts], axis) for name, axis in self.axes.items()}
        return {**parts[0], **joined}


def _first_free_axis(shape: tuple[int | None, ...] | None) -> int | None:
    return 0 if shape is None else shape.index(None) if None in shape else None
