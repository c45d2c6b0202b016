"""The result of `compare_kernels`, and its figures."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_gpt.core.problem import counted
from pytest_gpt.topk.oracle.rules import one_of

SLOWER = 1 / 1.1
AXES = ("family", "lengths", "width", "batch", "k")


@dataclass(frozen=True)
class Cell:
    """`ratio` is the median over pairs of the baseline's time over the candidate's. Above 1, the candidate wins.

    `low` and `high` are its 98% interval, which fewer than 7 pairs leave open. `wrong` says how the baseline's answer
    was wrong, if it was.
    """

    family: str
    lengths: str
    width: int
    batch: int
    k: int
    ratio: float
    candidate_ms: float
    baseline_ms: float
    low: float = 0.0
    high: float = math.inf
    wrong: str | None = None

    def __str__(self) -> str:
        times = f"{self.candidate_ms:.4g} ms against {self.baseline_ms:.4g} ms"
        text = f"{self.ratio:.3f}x at {self.family}, {self.lengths}, {self.batch} x {self.width}, k={self.k} ({times})"
        text += f", interval {self.low:.3f}-{self.high:.3f}" if self.low else ""
        return text + (f"; the baseline is wrong: {self.wrong}" if self.wrong else "")


@dataclass(frozen=True)
class Comparison:
    cells: Sequence[Cell] = field(repr=False)
    method: str = ""

    @property
    def geomean(self) -> float:
        return statistics.geometric_mean(cell.ratio for cell in self.cells)

    @property
    def floor(self) -> float:
        return min(cell.ratio for cell in self.cells)

    @property
    def win_rate(self) -> float:
        return sum(cell.ratio > 1 for cell in self.cells) / len(self.cells)

    @property
    def slower(self) -> int:
        """How many cells take the candidate over 10% longer."""
        return sum(cell.ratio < SLOWER for cell in self.cells)

    @property
    def marked(self) -> list[Cell]:
        """The cells in which the baseline's answer was wrong. They count in every figure."""
        return [cell for cell in self.cells if cell.wrong]

    def worst(self, count: int = 5) -> list[Cell]:
        return sorted(self.cells, key=lambda cell: cell.ratio)[:count]

    def by(self, axis: str) -> dict[str | int, Comparison]:
        """The same figures for each family, mix of lengths, width, batch or k."""
        one_of("axis", axis, AXES)
        groups: dict[str | int, list[Cell]] = {}
        for cell in self.cells:
            groups.setdefault(getattr(cell, axis), []).append(cell)
        return {value: Comparison(cells, self.method) for value, cells in groups.items()}

    def __str__(self) -> str:
        parts = {"all": self}
        for axis in AXES:
            groups = self.by(axis)
            parts |= {f"{axis} {value}": part for value, part in groups.items() if len(groups) > 1}
        room = max(map(len, parts))
        lines = [f"{counted(len(self.cells), 'cell')}, {self.method}", ""]
        lines.append(f"{'':{room}}  cells  geomean   floor  win rate  10% slower")
        for label, part in parts.items():
            figures = f"{part.geomean:7.3f}  {part.floor:6.3f}  {part.win_rate:8.1%}  {part.slower:10}"
            lines.append(f"{label:{room}}  {len(part.cells):5}  {figures}")
        lines += ["", "Worst:", *(f"  {cell}" for cell in self.worst())]
        if marked := self.marked:
            lines += ["", f"The baseline is wrong in {counted(len(marked), 'cell')}, such as:"]
        return "\n".join([*lines, *(f"  {cell}" for cell in marked[:5])])
