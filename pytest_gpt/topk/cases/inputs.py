"""What one call of a kernel is given, on the host, and the other inputs that follow from it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from pytest_gpt.topk.oracle.arrays import Array, Format, format_of, view
from pytest_gpt.topk.oracle.assertion import windows

PER_ROW = ("scores", "lengths", "starts", "hint")


@dataclass(frozen=True)
class Inputs:
    scores: Array
    k: int
    lengths: Array | None = None
    starts: Array | None = None
    hint: Array | None = None
    layout: str = "contiguous"

    @property
    def rows(self) -> int:
        return int(self.scores.shape[0])

    @property
    def width(self) -> int:
        return int(self.scores.shape[1])

    @property
    def form(self) -> Format:
        return format_of(self.scores.dtype, "scores")

    @property
    def bits(self) -> Array:
        return view(self.scores, self.form.storage)

    def arrays(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in PER_ROW if getattr(self, name) is not None}

    def windows(self) -> tuple[Array, Array]:
        return windows(self.lengths, self.starts, self.rows, self.width)

    def digest(self) -> str:
        total = hashlib.sha256(f"{self.k} {self.layout}".encode())
        for name, array in self.arrays().items():
            total.update(f"{name} {array.dtype.name} {array.shape}".encode())
            total.update(array.tobytes())
        return total.hexdigest()[:12]

    def take(self, rows: Array) -> Inputs:
        return replace(self, **{name: array[rows] for name, array in self.arrays().items()})

    def without_columns(self, cut: Array, relative: bool) -> Inputs:
        """Cut these columns out, given in rising order. Windows and hints keep to the scores that they named."""

        def moved(columns: Array) -> Array:
            return columns - np.searchsorted(cut, columns)

        starts, ends = self.windows()
        hint = self.hint
        if hint is not None:
            origin = starts[:, None] * relative
            hint = (moved(hint + origin) - moved(origin)).astype(np.int32)
        return replace(
            self,
            scores=np.delete(self.scores, cut, axis=1),
            lengths=None if self.lengths is None else moved(ends) - moved(starts),
            starts=None if self.starts is None else moved(starts),
            hint=hint,
        )

    def other(self) -> Inputs:
        """The same shapes with another answer: the rows moved down by one, reversed and negated."""
        moved = self.take(np.roll(np.arange(self.rows), 1))
        flip = ~self.form.top if self.form.floating else -1
        return replace(moved, scores=view(moved.bits[:, ::-1] ^ flip, self.form.name), hint=self.hint)

    def nans(self) -> Array:
        return self.bits & self.form.top > self.form.inf

    def without_nans(self) -> Inputs:
        return replace(self, scores=view(np.where(self.nans(), 0, self.bits), self.form.name))
