"""Which rows of a table go into which call. A pin's references hold that, so that new rows disturb no old call."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.store.arrays import Archive

_ENTRY = "rows/"


@dataclass(frozen=True)
class RowCalls:
    batch: Array
    """The sizes that were declared."""
    keys: Array
    """Of the rows, call by call."""
    counts: Array
    """How many rows each call has."""
    sizes: Array
    """The batch size of each call. One with fewer rows than that repeats them."""

    @classmethod
    def dealt(cls, keys: Array, batch: Sequence[int], pinned: RowCalls | None = None) -> RowCalls:
        """The pin's calls whose rows are all here, then the other rows by their keys, in each size by turns."""
        kept = cls(np.array(batch, np.int64), np.zeros(0, np.uint64), np.zeros(0, np.int64), np.zeros(0, np.int64))
        if pinned and set(pinned.batch.tolist()) == set(batch):
            is_whole = np.logical_and.reduceat(np.isin(pinned.keys, keys), pinned._starts)
            own_keys = pinned.keys[np.repeat(is_whole, pinned.counts)]
            kept = cls(kept.batch, own_keys, pinned.counts[is_whole], pinned.sizes[is_whole])
        others = np.setdiff1d(keys, kept.keys)
        counts, sizes = kept.counts.tolist(), kept.sizes.tolist()
        left = len(others)
        # A size whose calls have all lost a row goes first, so that it is still checked.
        turns = itertools.cycle(sorted(batch, key=lambda size: size in sizes))
        while left:
            sizes.append(next(turns))
            counts.append(min(sizes[-1], left))
            left -= counts[-1]
        return cls(kept.batch, np.concatenate([kept.keys, others]), np.array(counts), np.array(sizes))

    @classmethod
    def stored(cls, references: Archive, split: str) -> RowCalls | None:
        if _ENTRY + split not in references.entries:
            return None
        return cls(**references[_ENTRY + split])

    def entry(self, split: str) -> tuple[str, Arrays]:
        """For an archive of references."""
        return _ENTRY + split, vars(self)

    def calls(self) -> Iterator[tuple[Array, int]]:
        """The keys of each call's rows, and its size."""
        for start, count, size in zip(self._starts, self.counts, self.sizes, strict=True):
            yield self.keys[start : start + count], int(size)

    @property
    def _starts(self) -> Array:
        return np.asarray(np.cumsum(self.counts) - self.counts)
