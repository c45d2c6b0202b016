"""GitHub's workflow commands, which put a guard's verdict on its test in a pull request."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from pytest_gpt.core.record import Record
from pytest_gpt.core.text import printable
from pytest_gpt.core.verdicts import Outcome
from pytest_gpt.report.run import Place, explanation, status_of, worst_first

_IN_MESSAGE = {ord(sign): f"%{ord(sign):02X}" for sign in "%\r\n"}
_IN_PROPERTY = {ord(sign): f"%{ord(sign):02X}" for sign in "%\r\n:,"}


def commands(records: Sequence[Record], places: Mapping[str, Place]) -> Iterator[str]:
    """A line for each guard that did not pass. GitHub shows only the first few, so the worst come first."""
    for record in worst_first(records):
        if record.outcome is Outcome.PASSED:
            continue
        fields = {"title": f"pytest-gpt, {status_of(record)}: {record.test}"}
        if place := places.get(record.test):
            fields = {"file": place.file, "line": str(place.line), **fields}
        listed = ",".join(f"{name}={printable(text).translate(_IN_PROPERTY)}" for name, text in fields.items())
        level = "error" if record.outcome is Outcome.FAILED else "warning"
        yield f"::{level} {listed}::{printable(explanation(record)).translate(_IN_MESSAGE)}"
