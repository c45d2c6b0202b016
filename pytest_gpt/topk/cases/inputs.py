"""What one call of a kernel is given, on the host, and the other inputs that follow from it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from pytest_gpt.topk.oracle.arrays import Array, Format, format_of, view
from pytest_gpt.topk.oracle.assertion import windows

PER_ROW = ("scores", "lengths", "starts", "hint", "ks")


@dataclass(frozen=True)
class Inputs:
    scores: Array
    k: int
    lengths: Array | None = None
    starts: Array | None = None
    hint: Array | None = None
    layout: str = "contiguous"
    ks: Array | None = None
    paged: bool = False
    """Whether the answer goes through a page table."""
    order: Array | None = None
    """If the batch repeats rows, the arrays hold each of them once, and this says which comes where."""

    @property
    def rows(self) -> int:
        return len(self.scores if self.order is None else self.order)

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
        return windows(self.lengths, self.starts, len(self.scores), self.width, -(2**31))

    def in_order(self, array: Array) -> Array:
        """One of the arrays, or None, with a row for each row of the batch."""
        return array if array is None or self.order is None else array[self.order]

    def dense(self) -> Inputs:
        return replace(self, order=None, **{name: self.in_order(array) for name, array in self.arrays().items()})

    def digest(self) -> str:
        """That of the batch as a kernel gets it."""
        total = hashlib.sha256(f"{self.k} {self.layout}".encode())
        for name, array in self.arrays().items():
            total.update(f"{name} {array.dtype.name} {(self.rows, *array.shape[1:])}".encode())
            for row in range(self.rows) if self.order is None else self.order:
                total.update(array[row].tobytes())
        return total.hexdigest()[:12]

    def take(self, rows: Array) -> Inputs:
        taken = replace(self, order=(np.arange(self.rows) if self.order is None else self.order)[rows])
        return taken if taken.rows > len(self.scores) else taken.dense()

    def without_columns(self, cut: Array, relative: bool) -> Inputs:
        """Cut these columns out, given in rising order. Windows and hints keep to the scores that they named."""

        def moved(columns: Array) -> Array:
            return columns - np.searchsorted(cut, columns)

        starts, ends = self.windows()
        hint, lengths = self.hint, self.lengths
        if hint is not None:
            origin = starts[:, None] * relative
            hint = (moved(hint + origin) - moved(origin)).astype(np.int32)
        return replace(
            self,
            scores=np.delete(self.scores, cut, axis=1),
            lengths=None if lengths is None else np.minimum(lengths, moved(ends) - moved(starts)),
            starts=None if self.starts is None else moved(starts),
            hint=hint,
        )

    def other(self) -> Inputs:
        """The same shapes with another answer: the rows moved down by one, and each window reversed and negated."""
        bits, flip = self.bits.copy(), ~self.form.top if self.form.floating else -1
        for row, (start, end) in enumerate(zip(*self.windows(), strict=True)):
            bits[row, start:end] = self.bits[row, start:end][::-1] ^ flip
        changed = replace(self, scores=view(bits, self.form.name))
        return replace(changed.take(np.roll(np.arange(self.rows), 1)), hint=self.hint)

    def nans(self) -> Array:
        return self.bits & self.form.top > self.form.inf

    def without_nans(self, high: bool) -> Inputs:
        """With 1,024 in their place, or -1,024, so that the other scores of most rows keep their ranks."""
        form = self.form
        number = (form.inf >> 1 & form.inf) + (10 << form.mantissa) | (0 if high else ~form.top)
        return replace(self, scores=view(np.where(self.nans(), number, self.bits).astype(form.storage), form.name))
