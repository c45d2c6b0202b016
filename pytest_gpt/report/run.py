"""What the reports of one run are made from, and the words that they share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pytest_gpt.core.routes import route_label
from pytest_gpt.core.verdicts import Outcome, Status, Verdict
from pytest_gpt.guard.record import Orphan, Record
from pytest_gpt.limits import kinds

if TYPE_CHECKING:
    from pytest_gpt.topk.speed.recording import Grid

NOTHING_RAN = "No guard ran, so no engine was checked."
_LINES = {"score": 0, "budget": 1, "latency": 2, "rate": 3, "race": 4}
"""The order of a guard's readings, by their labels. Any other comes after these."""
_COUNTED = (Status.FAILED, Status.PASSED, Status.UNDECIDED, Status.NOT_CHECKED)


@dataclass(frozen=True)
class Place:
    """Where a test is written. `line` counts from 1."""

    file: str
    line: int


@dataclass(frozen=True)
class Run:
    records: Sequence[Record]
    grids: Sequence[tuple[str, Grid]] = ()
    """The top-k timing grids, each with its test."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """How long each guard's test took."""
    caveats: Sequence[str] = ()
    """Why the records may not be the whole story, as sentences."""
    orphans: Sequence[Orphan] = ()


def worst_first(records: Sequence[Record]) -> list[Record]:
    return sorted(records, key=lambda record: (list(Outcome).index(record.outcome), record.test))


def status_of(record: Record) -> Status:
    if record.outcome is not Outcome.SKIPPED:
        return Status(record.outcome.value)
    return Status.UNDECIDED if record.verdict is Verdict.INCONCLUSIVE else Status.NOT_CHECKED


def totals_of(records: Sequence[Record]) -> str:
    statuses = [status_of(record) for record in records]
    return ", ".join(f"{statuses.count(word)} {word}" for word in _COUNTED if word in statuses)


def headline(record: Record) -> str:
    """Why a guard did not pass, in a line."""
    return record.message.partition("\n")[0].removeprefix(f"{record.verdict}: ")


def full_message(record: Record) -> str:
    """Why a guard did not pass, in full, and what to run next."""
    return "\n".join([record.message, "", *record.next_steps]).strip()


def remarks(record: Record) -> list[tuple[str, str]]:
    """Labelled lines for what a row of figures leaves out."""
    labelled = []
    if record.route is not None:
        labelled.append(("route", route_label(record.route)))
    readings = sorted(kinds.readings(record), key=lambda reading: _LINES.get(reading.label, len(_LINES)))
    labelled += [(reading.label, reading.text) for reading in readings]
    if record.pin_written:
        labelled.append(("pinned", record.pin or ""))
        labelled += [("accepted", text) for text in record.accepted]
    labelled += [("warning", text) for text in record.warnings]
    labelled += [("note", text) for text in record.notes]
    labelled += [(str(index), route_label(route)) for index, route in enumerate(record.planned)]
    return [(label, text) for label, text in labelled if text]
