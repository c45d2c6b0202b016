"""How the grids of `compare_kernels` reach a report, whether they met their limits or not."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from pytest_gpt.topk.speed.comparison import Cell


@dataclass(frozen=True)
class Grid:
    candidate: str
    baseline: str
    method: str
    cells: list[Cell]
    limited: bool
    """Whether the call set any limit on the figures."""
    missed: list[str]


_GRIDS: ContextVar[list[Grid]] = ContextVar("grids")


@contextmanager
def recorded(grids: list[Grid]) -> Iterator[None]:
    """Add to this list each grid that is timed inside the block."""
    token = _GRIDS.set(grids)
    try:
        yield
    finally:
        _GRIDS.reset(token)


def note(grid: Grid) -> None:
    _GRIDS.get([]).append(grid)
