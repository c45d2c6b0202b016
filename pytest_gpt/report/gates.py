"""A record, gate by gate. A gate that was not reached or could not decide never reads as passed."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_gpt.core.matched import Footprint
from pytest_gpt.core.record import BY_RECORDED_TIME, NO_RACE, Record
from pytest_gpt.report import figures
from pytest_gpt.report.run import headline

_PIN_FAULTS = ("no-pin", "stale", "weaker", "broken-pin")
_TIMED = {"pass": "passed", "inconclusive": "undecided", "over": "failed", "regression": "failed"}


@dataclass(frozen=True)
class Gate:
    """`standing` is `passed`, `failed`, `undecided`, `not checked`, or `waived` for a miss that failed no test."""

    name: str
    standing: str
    text: str


def of(record: Record) -> list[Gate]:
    found = {
        "pin": _pin(record),
        "accuracy": _accuracy(record),
        "size": _size(record),
        "budget": (_TIMED[record.budget.verdict], str(record.budget)) if record.budget else None,
        "speed": _speed(record),
    }
    return [_settled(record, name, *result) for name, result in found.items() if result]


def _settled(record: Record, name: str, standing: str, text: str) -> Gate:
    """--trt-accept and xfail waive a miss, and --trt-strict makes one of a doubt."""
    if standing == "failed" and record.outcome != "failed":
        standing = "waived"
    elif standing == "undecided" and (record.verdict, record.outcome) == ("inconclusive", "failed"):
        standing = "failed"
    return Gate(name, standing, text)


def _pin(record: Record) -> tuple[str, str]:
    if record.verdict in _PIN_FAULTS:
        return "failed", headline(record)
    if record.pin_written:
        return "passed", "a new pin was written"
    if record.pinned is None:
        return "not checked", "no pin was read"
    if record.changed:
        return "waived", f"changed since the pin: {'; '.join(record.changed)}"
    return "passed", "the pin is fresh"


def _accuracy(record: Record) -> tuple[str, str]:
    if record.verdict in ("inaccurate", "moved"):
        return "failed", headline(record)
    if record.threshold is None:
        return "not checked", "no engine was judged"
    within = record.loss is not None and (record.loss == 0 or record.loss < record.threshold)
    return "passed" if within else "failed", f"loss / limit is {figures.loss(record)}"


def _size(record: Record) -> tuple[str, str] | None:
    size, limits = record.footprint, record.footprint_limits
    if record.verdict == "over-budget" and size is None:  # The search found no route that is small enough.
        return "failed", headline(record)
    if size is None or limits is None or limits == Footprint():
        return None
    return "failed" if size.over(limits) else "passed", f"{size}; limits: {limits}"


def _speed(record: Record) -> tuple[str, str]:
    """Against the pin: by a race, or by its recorded time."""
    if record.verdict == "slower":
        return "failed", headline(record)
    if record.verdict == "inconclusive" and not (record.budget and record.budget.verdict == "inconclusive"):
        return "undecided", headline(record)
    if record.race:
        return _TIMED[record.race.verdict], f"the time over the pinned engine's is {record.race}"
    if compared := [note for note in record.notes if note.endswith(BY_RECORDED_TIME)]:
        return "passed", compared[0]
    return "not checked", next((note for note in record.notes if note.startswith(NO_RACE)), "no race was run")
