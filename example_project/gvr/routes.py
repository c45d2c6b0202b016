"""Which code takes a call. The choice depends on the shape alone, so it never waits for the GPU."""

from __future__ import annotations

import functools
import math
import os
import warnings
from dataclasses import dataclass

MAX_K = 2048
MAX_WIDTH = 262_144
CAPACITY = 8192
MANY_ROWS = 133
"""From here on, the 132 multiprocessors of an H100 or H200 cannot give each row one of their own."""


@dataclass(frozen=True)
class Tier:
    """One build of the kernel. `kernel.cu` explains the numbers."""

    name: str
    threads: int
    blocks: int
    capacity: int = CAPACITY
    loads: int = 8
    guesses: bool = True
    reads_hint: bool = False


DIRECT = Tier("direct", threads=512, blocks=3, guesses=False)
HINTED = Tier("hinted", threads=1024, blocks=1, reads_hint=True)
STREAMING = Tier("streaming", threads=512, blocks=2)

FALLBACK: frozenset[tuple[int, int]] = frozenset()
"""The buckets of (rows, width) that go to `torch.topk`. `benchmarks/gvr_grid.py --table` measures which should."""


def requests(rows: int, next_n: int, compress_ratio: int) -> int:
    """How many lengths and hints a batch has."""
    for name, number in (("next_n", next_n), ("compress_ratio", compress_ratio)):
        if not isinstance(number, int) or not 1 <= number <= 1024:
            raise ValueError(f"{name} must be an int from 1 to 1024, not {number!r}.")
    if rows % next_n:
        raise ValueError(f"scores has {rows} rows, which next_n={next_n} does not divide.")
    return rows // next_n


def bucket(rows: int, width: int) -> tuple[int, int]:
    """Each size at its nearest power of two."""
    return 1 << round(math.log2(rows)), 1 << round(math.log2(width))


def route(rows: int, width: int, k: int) -> Tier | None:
    """The tier for this shape, or None for `torch.topk`."""
    if switched_off() or k > MAX_K or width > MAX_WIDTH or bucket(rows, width) in FALLBACK:
        return None
    return tier_for(rows, width)


def tier_for(rows: int, width: int) -> Tier:
    if width <= DIRECT.capacity:
        return DIRECT
    return HINTED if rows < MANY_ROWS else STREAMING


@functools.cache
def switched_off() -> bool:
    """The environment variable GVR_DISABLE, read once."""
    given = os.environ.get("GVR_DISABLE", "")
    word = given.strip().lower()
    if word in ("1", "true", "yes", "on"):
        return True
    if word not in ("", "0", "false", "no", "off"):
        warnings.warn(
            f"GVR_DISABLE={given!r} is neither true nor false, so the kernel stays on. Set it to 1 or 0.",
            RuntimeWarning,
            stacklevel=2,
        )
    return False
