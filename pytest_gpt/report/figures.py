"""How every report writes a figure. One that was not measured is a dash, never zero."""

from __future__ import annotations

from pytest_gpt.core.text import rounded
from pytest_gpt.guard.record import Record

COLUMNS = ("loss / limit", "ms", "speed-up", "time over pin (98% interval)")


def number(value: float | None) -> str:
    return "-" if value is None else rounded(value)


def speedup(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def measured_loss(value: float | None) -> str:
    """A record has no infinity, so a loss that was measured and is absent is one that no number describes."""
    return "inf" if value is None else number(value)


def loss(record: Record) -> str:
    if record.threshold is None:
        return "-"
    return f"{measured_loss(record.loss)} / {record.threshold:g} {record.metric}"


def columns(record: Record) -> list[str]:
    """A guard's cells under COLUMNS."""
    return [loss(record), number(record.latency_ms), speedup(record.speedup), str(record.race or "-")]


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
