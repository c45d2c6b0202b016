"""What the reports of one run are made from, and the words that they share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pytest_gpt.core.routes import route_label
from pytest_gpt.core.text import rounded
from pytest_gpt.core.verdicts import Outcome, Status, Verdict
from pytest_gpt.guard.record import Orphan, Record
from pytest_gpt.limits import kinds

if TYPE_CHECKING:
    from pytest_gpt.topk.speed.recording import Grid

NOTHING_RAN = "No guard ran, so no engine was checked."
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


@dataclass(frozen=True)
class Remark:
    """A labelled line for something that a guard's row of figures leaves out."""

    label: str
    text: str
    is_route: bool = False
    """Whether the text is the route of the engine under test."""
    is_drawn: bool = False
    """Whether the HTML report shows the same in a drawing or a gate."""


def worst_first(records: Sequence[Record]) -> list[Record]:
    return sorted(records, key=lambda record: (list(Outcome).index(record.outcome), record.test))


def status_of(record: Record) -> Status:
    if record.outcome is not Outcome.SKIPPED:
        return Status(record.outcome.value)
    if record.verdict is Verdict.INCONCLUSIVE:
        return Status.UNDECIDED
    return Status.NOT_CHECKED


def totals_of(records: Sequence[Record]) -> str:
    statuses = [status_of(record) for record in records]
    return ", ".join(f"{statuses.count(word)} {word}" for word in _COUNTED if word in statuses)


def headline(record: Record) -> str:
    """Why a guard did not pass, in a line."""
    return record.message.partition("\n")[0].removeprefix(f"{record.verdict}: ")


def full_message(record: Record) -> str:
    """Why a guard did not pass, in full, and what to run next."""
    return "\n".join([record.message, "", *record.next_steps]).strip()


def remarks(record: Record) -> list[Remark]:
    """What a guard's row of figures leaves out, in the order in which reports show it."""
    found = []
    if record.route is not None:
        found.append(Remark("route", route_label(record.route), is_route=True))
    if record.clock == "gpu" and record.latency_ms:
        found.append(Remark("device", f"{rounded(record.latency_ms)} ms by the GPU's own clock"))
    readings = sorted(kinds.readings(record), key=lambda reading: reading.place)
    found += [Remark(reading.label, reading.text, is_drawn=reading.is_drawn) for reading in readings]
    if record.pin_written:
        found.append(Remark("pinned", record.pin or ""))
        found += [Remark("accepted", text) for text in record.accepted]
    found += [Remark("warning", text) for text in record.warnings]
    found += [Remark("note", text) for text in record.notes]
    found += [Remark(str(index), route_label(route)) for index, route in enumerate(record.planned)]
    return [remark for remark in found if remark.text]


def remark_lines(record: Record) -> list[tuple[str, str]]:
    """The label and the text of each remark, for reports in plain text."""
    return [(remark.label, remark.text) for remark in remarks(record)]
