"""How every report writes a figure. One that was not measured is a dash, never zero."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_gpt.core.routes import route_label
from pytest_gpt.core.text import rounded
from pytest_gpt.core.trials import Trial
from pytest_gpt.guard.record import Record
from pytest_gpt.limits.figures import Versus

COLUMNS = ("loss / limit", "served ms", "over today's", "speed-up", "time over pin (98% interval)")
NUMERIC = (1, 2, 3)
"""Which of them hold a bare number, and so are aligned to the right."""


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return rounded(value)


def speedup(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}x"


def measured_loss(value: float | None) -> str:
    """A loss that is known to have been measured. A record holds an infinite one as None."""
    if value is None:
        return "inf"
    return number(value)


def loss(record: Record) -> str:
    if record.threshold is None:
        return "-"
    return f"{measured_loss(record.loss)} / {record.threshold:g} {record.metric}"


def columns(record: Record) -> list[str]:
    """A guard's cells under COLUMNS."""
    gains = [speedup(record.versus_speedup), speedup(record.speedup)]
    return [loss(record), number(record.served_ms), *gains, str(record.race or "-")]


def numeric_after(cells: int) -> tuple[int, ...]:
    """NUMERIC, for a table that has so many cells before COLUMNS."""
    return tuple(cells + index for index in NUMERIC)


def versus_speedup(versus: Versus | None) -> str:
    return speedup(versus.speedup if versus else None)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def shared_knobs(trials: Sequence[Trial]) -> list[str]:
    """The settings that all of several trials have, which a table of them gives only once."""
    if len(trials) < 2:
        return []
    first, *others = (trial.route.split() for trial in trials)
    return [knob for knob in first if all(knob in other for other in others)]


def own_knobs(trials: Sequence[Trial]) -> list[str]:
    """What a table shows of each route: of the first, all that is not shared; of another, what it changes."""
    if not trials:
        return []
    first, *others = (trial.route.split() for trial in trials)
    shared = set(shared_knobs(trials))
    shown = [[setting for setting in first if setting not in shared]]
    # Where some route lacks a knob, leaving it out would not tell whether another has it.
    in_every_route = set(map(_knob_of, first)).intersection(*(map(_knob_of, settings) for settings in others))
    unchanged = {setting for setting in first if _knob_of(setting) in in_every_route}
    shown += [[setting for setting in settings if setting not in unchanged] for settings in others]
    return [route_label(" ".join(settings)) for settings in shown]


def route_heading(trials: Sequence[Trial]) -> str:
    """It says so if `own_knobs` leaves out more than what all routes share."""
    shared = shared_knobs(trials)
    for trial, shown in zip(trials, own_knobs(trials), strict=True):
        if not set(trial.route.split()) <= {*shared, *shown.split()}:
            return "route, or what it changes in the first"
    return "route"


def _knob_of(setting: str) -> str:
    return setting.partition("=")[0]
