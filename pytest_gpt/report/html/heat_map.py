"""The page's section on one grid of `compare_kernels`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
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
    parts = [
        tag("h2", _result(grid), " ", test),
        tag("p", f"top-k · {grid.candidate} against {grid.baseline} · {grid.method}", class_="quiet"),
    ]
    if grid.missed:
        parts.append(tag("pre", f"the candidate is too slow: {'; '.join(grid.missed)}", class_="why"))
    totals = (
        f"Geometric mean {whole.geomean:.3f}, floor {whole.floor:.3f}, win rate {whole.win_rate:.0%}, "
        f"{counted(whole.slower, 'cell')} over 10% slower."
    )
    parts.append(tag("p", totals))
    parts += [scrolling(_table(of_one_k.cells)) for of_one_k in whole.by("k").values()]
    legend = _LEGEND
    if whole.marked:
        legend += _MARKED
    return tag("section", *parts, tag("p", legend, class_="quiet"), class_="grid")


def _result(grid: Grid) -> Element:
    if grid.missed:
        return badge(Status.FAILED)
    if grid.limited:
        return badge(Status.PASSED)
    return badge(Status.NOT_CHECKED, "no limit on speed")


def _table(cells: Sequence[Cell]) -> Element:
    """The cells of one k. Captured files can give a place several, and leave others empty."""
    columns = sorted({(cell.width, cell.batch) for cell in cells})
    rows: dict[tuple[str, str], dict[tuple[int, int], list[Cell]]] = {}
    for cell in cells:
        row = rows.setdefault((cell.family, cell.lengths), {})
        row.setdefault((cell.width, cell.batch), []).append(cell)
    spans = Counter(width for width, _ in columns)
    widths = [tag("th", f"width {width:,}", colspan=span) for width, span in spans.items()]
    batches = [tag("th", f"batch {batch:,}") for _, batch in columns]
    head = tag("thead", tag("tr", tag("th", f"k = {cells[0].k:,}", rowspan=2), *widths), tag("tr", *batches))
    body = []
    for name, row in rows.items():
        places = [_place(row.get(column, [])) for column in columns]
        body.append(tag("tr", tag("th", ", ".join(name), scope="row"), *places))
    return tag("table", head, tag("tbody", *body), class_="heat")


def _place(cells: Sequence[Cell]) -> Element:
    if not cells:
        return tag("td", "-")
    return tag("td", *map(_cell, cells))


def _cell(cell: Cell) -> Element:
    """A cell's ratio, on a shade that is deepest at four times as fast, or as slow."""
    depth = min(abs(math.log2(cell.ratio)) / 2, 1)
    sign, side = ("▲", "gain") if cell.ratio > 1 else ("▼", "loss")
    text = f"{sign} {cell.ratio:.2f}"
    if cell.wrong:
        text += " ✗"
    classes = f"cell {side}"
    if cell.ratio < SLOWER:
        classes += " slower"
    return tag("div", text, title=str(cell), style=f"--depth:{0.08 + 0.5 * depth:.2f}", class_=classes)
