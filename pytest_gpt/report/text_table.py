"""Columns of text."""

from __future__ import annotations


def table(rows: list[list[str]], numeric: tuple[int, ...] = ()) -> list[str]:
    """Rows as lines of aligned columns. Those whose index is in `numeric` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            cells.append(cell.rjust(width) if index in numeric else cell.ljust(width))
        lines.append("  ".join(cells).rstrip())
    return lines
