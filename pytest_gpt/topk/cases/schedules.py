"""Batches of wide rows, long and short, as a server has them.

Kernels split a few wide rows over several blocks, by the count of multiprocessors, and with more rows they reuse a
block for one row after another. Whatever the number of blocks, some block must then get a short row between long ones.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from pytest_gpt.topk.oracle.arrays import Array

LONG, SHORT = 5, 6
"""A batch is drawn from a pool of this many long rows, and after them this many short ones."""


def batches(multiprocessors: int) -> Iterator[tuple[int, str]]:
    """Batch sizes, each with a schedule: full (no lengths), all_short, all_tiny, runs of a period, or mixed_runs."""
    small, shares = range(1, 17), [multiprocessors // blocks for blocks in (1, 2, 3, 4)]
    for rows in (*small, 24, 32, *shares, multiprocessors + 1):
        yield from ((rows, "full"), (rows, "all_short"))
    for rows in (1, 2, 4, 8, 16, 32):
        yield rows, "all_tiny"
    for rows in small[1:]:
        yield rows, f"runs{max((rows - 1) // 2, 1)}"
    for rows in (8, 16, 32):  # Any stride is an odd multiple of one of these periods.
        yield from ((rows, f"runs{period}") for period in (1, 2, 4, 8) if period < rows / 2)
    for rows in (*range(17, 32), *(share + 1 for share in shares), 2 * multiprocessors + 37):
        yield rows, "mixed_runs"


def long_rows(schedule: str, rows: int) -> Array:
    if period := re.fullmatch(r"runs(\d+)", schedule):
        return np.arange(rows) // int(period[1]) % 2 == 0
    if schedule == "mixed_runs":
        return np.random.default_rng(rows).random(rows) < 0.55
    return np.full(rows, schedule == "full")


def order(schedule: str, rows: int) -> Array:
    """Which row of the pool comes where. It is scrambled, so that no number of blocks gives one the same row twice."""
    long, rng = long_rows(schedule, rows), np.random.default_rng(rows)
    places = np.empty(rows, np.int64)
    places[long] = rng.permutation(np.arange(long.sum()) % LONG)
    # A batch with few short rows has those that skip the selection, unless it has no others.
    kinds = {"all_short": (3, 4, 5, 0, 1, 2), "all_tiny": (0, 1, 2)}.get(schedule, (0, 3, 1, 4, 2, 0, 5))
    places[~long] = LONG + rng.permutation(np.resize(kinds, (~long).sum()))
    return places


def lengths(k: int, width: int) -> Array:
    """The pool's. The first three short rows need no selection."""
    long = [width, width - 1, width * 5 // 8 + 3, width * 9 // 16, width * 3 // 4 - 1]
    return np.array([*np.maximum(long, k + 1), k // 2, k, 1, 2 * k + 37, max(width // 16, k) + 1, k + 1])
