"""Each guard's failure once on the terminal. JUnit and other plugins have had the whole text by then."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from pytest_gpt.core.verdicts import Outcome
from pytest_gpt.guard.record import Record
from pytest_gpt.report.causes import Cause
from pytest_gpt.report.run import full_message


@dataclass(frozen=True)
class _Headline:
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class _Failure:
    """A report's `longrepr`. pytest's short summary shows `reprcrash`, and in CI it would show all of a text."""

    text: str
    reprcrash: _Headline

    def __str__(self) -> str:
        return self.text

    def toterminal(self, writer: Any) -> None:
        writer.line(self.text)


def shorten(reports: Mapping[str, pytest.TestReport], records: Sequence[Record], causes: Sequence[Cause]) -> set[str]:
    """`reports` are by test. Returns the tests whose report is the guard's own message, and no traceback."""
    first_alike = {record.test: cause.records[0] for cause in causes for record in cause.records}
    own = set()
    for record in records:
        report, text = reports[record.test], full_message(record)
        if record.outcome is not Outcome.FAILED or report.longreprtext != text:
            continue
        own.add(record.test)
        first = first_alike.get(record.test)
        if first is record:
            text = record.message  # The summary has the steps, for all of them at once.
        elif first:
            text = f"{record.verdict}, like {first.test}"
        report.longrepr = _Failure(text, _Headline(record.message.partition("\n")[0]))  # type: ignore[assignment]
    return own
