"""The page's section on one grid of `compare_kernels`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from xml.etree.ElementTree import Element

from pytest_gpt.core.problem import counted
from pytest_gpt.core.verdicts import Status
from pytest_gpt.report.html.markup import badge, scrolling, tag
from pytest_gpt.topk.speed.comparison import SLOWER, Cell, Comparison
from pytest_gpt.topk.speed.recording import Grid

_LEGEND = "Each cell is the baseline's time over the candidate's. ▲ faster, ▼ slower; framed: over 10% slower."
_MARKED = " ✗: the baseline's answer was wrong."


def section(test: str, grid: Grid) -> Element:
    whole = Comparison(grid.cells)
    result = badge(Status.PASSED) if grid.limited else badge(Status.NOT_CHECKED, "no limit on speed")
    totals = (
        f"Geometric mean {whole.geomean:.3f}, floor {whole.floor:.3f}, win rate {whole.win_rate:.0%}, "
        f"{counted(whole.slower, 'cell')} over 10% slower."
    )
    return tag(
        "section",
        tag("h2", badge(Status.FAILED) if grid.missed else result, " ", test),
        tag("p", f"top-k · {grid.candidate} against {grid.baseline} · {grid.method}", class_="quiet"),
        tag("pre", f"the candidate is too slow: {'; '.join(grid.missed)}", class_="why") if grid.missed else None,
        tag("p", totals),
        *(scrolling(_table(part.cells)) for part in whole.by("k").values()),
        tag("p", _LEGEND + (_MARKED if whole.marked else ""), class_="quiet"),
        class_="grid",
    )


def _table(cells: Sequence[Cell]) -> Element:
    """The cells of one k. Captured files can give a place several, and leave others empty."""
    columns = sorted({(cell.width, cell.batch) for cell in cells})
    rows: dict[tuple[str, str], dict[tuple[int, int], list[Cell]]] = {}
    for cell in cells:
        rows.setdefault((cell.family, cell.lengths), {}).setdefault((cell.width, cell.batch), []).append(cell)
    widths = [tag("th", f"width {w:,}", colspan=len(list(same))) for w, same in groupby(w for w, _ in columns)]
    batches = [tag("th", f"batch {batch:,}") for _, batch in columns]
    head = tag("thead", tag("tr", tag("th", f"k = {cells[0].k:,}", rowspan=2), *widths), tag("tr", *batches))
    body = [
        tag(
            "tr",
            tag("th", ", ".join(name), scope="row"),
            *(tag("td", *map(_cell, row[column])) if column in row else tag("td", "-") for column in columns),
        )
        for name, row in rows.items()
    ]
    return tag("table", head, tag("tbody", *body), class_="heat")


def _cell(cell: Cell) -> Element:
    """The shade is deepest at four times as fast, or as slow."""
    depth = min(abs(math.log2(cell.ratio)) / 2, 1)
    sign, side = ("▲", "gain") if cell.ratio > 1 else ("▼", "loss")
    return tag(
        "div",
        f"{sign} {cell.ratio:.2f}" + (" ✗" if cell.wrong else ""),
        title=str(cell),
        style=f"--depth:{0.08 + 0.5 * depth:.2f}",
        class_=f"cell {side} slower" if cell.ratio < SLOWER else f"cell {side}",
    )
