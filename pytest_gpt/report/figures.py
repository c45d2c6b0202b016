"""How every report writes a figure. One that was not measured is a dash, never zero."""

from __future__ import annotations

from pytest_gpt.core.record import Record


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.3g}"


def speedup(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def loss(record: Record) -> str:
    if record.threshold is None:
        return "-"
    # A record has no infinity, so a limit without a loss is one that no number describes.
    return f"{'inf' if record.loss is None else number(record.loss)} / {record.threshold:g} {record.metric}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
