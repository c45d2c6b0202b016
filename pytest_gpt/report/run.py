"""What the reports of one run are made from, and the words that they share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pytest_gpt.core.routes import route_label
from pytest_gpt.core.specs import Footprint
from pytest_gpt.core.verdicts import Outcome, Status, Verdict
from pytest_gpt.guard.record import Orphan, Record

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
    limits = record.footprint_limits
    unlimited = {name: ms for name, ms in record.named_ms.items() if name not in (*record.budgets, "throughput")}
    labelled = [
        ("route", "" if record.route is None else route_label(record.route)),
        *(("score", str(score)) for score in record.scores),
        ("budget", str(record.budget or "")),
        *(("budget", f"{name}: {budget}") for name, budget in record.budgets.items()),
        *(("latency", f"{name}: {max(times.values()):.3g} ms") for name, times in unlimited.items()),
        ("rate", f"the throughput is {record.throughput}" if record.throughput else ""),
        *(("race", f"{name}: the time over the pin's is {race}") for name, race in record.races.items()),
        ("size", f"{record.footprint}; limits: {limits}" if record.footprint and limits != Footprint() else ""),
        ("pinned", record.pin if record.pin_written else ""),
        *(("accepted", text) for text in record.accepted if record.pin_written),
        *(("warning", text) for text in record.warnings),
        *(("note", text) for text in record.notes),
        *((str(index), route_label(route)) for index, route in enumerate(record.planned)),
    ]
    return [(label, text) for label, text in labelled if text]
