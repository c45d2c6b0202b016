"""An answer that went through a page table, turned back into the indices that went in."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.rules import WrongAnswer

_MOST_PAGES = 1 << 31


@dataclass(frozen=True)
class PageTable:
    """Index i of a row stands in the answer as `table[row, i // size] * size + i % size`."""

    table: Array
    size: int
    order: Array | None = None
    """If rows share their pages, each row's place in the table."""

    def check(self, firsts: Array, lasts: Array) -> None:
        """A row's indices run from `firsts[row]` to below `lasts[row]`."""
        table, needed = self.table, -(-int(lasts.max(initial=0)) // self.size)
        rows = len(table if self.order is None else self.order)
        if not arrays.is_integer(table) or table.ndim != 2 or rows != len(firsts) or table.shape[1] < needed:
            raise ValueError(
                f"page_table is {table.dtype} of shape {table.shape}. Give integers, with a row for each row of "
                f"scores ({len(firsts)}) and at least {needed} pages of page_size={self.size}."
            )

    def undone(self, answer: Array, firsts: Array, lasts: Array) -> Array:
        __tracebackhide__ = True
        alike: dict[tuple[int, int, int], list[int]] = {}
        tables = range(len(answer)) if self.order is None else self.order.tolist()
        for row, key in enumerate(zip(tables, firsts.tolist(), lasts.tolist(), strict=True)):
            alike.setdefault(key, []).append(row)
        indices, strays = np.empty(answer.shape, np.int32), []
        for (table, first, last), rows in alike.items():
            skipped = first // self.size
            pages = self.table[table, skipped : -(-last // self.size) if last > first else 0].astype(np.int64)
            given = answer[rows].astype(np.int64)
            wanted, within = np.divmod(given, self.size)
            places = _places(pages, wanted, rows[0])
            indices[rows] = np.where(given == -1, -1, (places + skipped) * self.size + within)
            strays += [(rows[at], slot) for at, slot in np.argwhere((places < 0) & (given != -1))[:1].tolist()]
        if strays:
            row, slot = min(strays)
            text = f"slot {slot} holds {answer[row, slot]}, which is in none of the window's pages in page_table"
            raise WrongAnswer(f"row {row}: window: {text}", "window", row)
        return indices


def _places(pages: Array, wanted: Array, row: int) -> Array:
    """Where each wanted page is among the pages, or -1."""
    if not len(pages):
        return np.full(wanted.shape, -1)
    least, most = int(pages.min()), int(pages.max())
    if least < 0 or most >= _MOST_PAGES:
        raise ValueError(f"row {row}: page_table maps the window to pages outside [0, 2^31).")
    # Only the cells of the pages are written. What any other holds names no page, or the wrong one.
    places, numbers = np.empty(most - least + 1, np.int32), np.arange(len(pages), dtype=np.int32)
    places[pages - least] = numbers
    if (places[pages - least] != numbers).any():
        raise ValueError(f"row {row}: page_table has one page twice in the window, so it cannot be undone.")
    found = places.take(wanted - least, mode="clip").clip(0, len(pages) - 1)
    return np.where(pages[found] == wanted, found, -1)
