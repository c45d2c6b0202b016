"""GitHub's workflow commands, which put a guard's verdict on its test in a pull request."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping, Sequence

from pytest_gpt.core.text import printable
from pytest_gpt.core.verdicts import Outcome
from pytest_gpt.guard.record import Record
from pytest_gpt.report.run import Place, full_message, status_of, worst_first

_IN_MESSAGE = {ord(sign): f"%{ord(sign):02X}" for sign in "%\r\n"}
_IN_PROPERTY = {ord(sign): f"%{ord(sign):02X}" for sign in "%\r\n:,"}

_MOST = 4096
"""The runner drops the rest of a message, which it unescapes and counts in UTF-16. The whole command is held to it."""

_MOST_IN_TITLE = 255
_CUT = " [...]"


def commands(records: Sequence[Record], places: Mapping[str, Place]) -> Iterator[str]:
    """A line for each guard that did not pass. GitHub shows only the first few, so the worst come first."""
    for record in worst_first(records):
        if record.outcome is Outcome.PASSED:
            continue
        fields = {"title": _cut(printable(f"pytest-gpt, {status_of(record)}: {record.test}"), _MOST_IN_TITLE)}
        place = places.get(record.test)
        if place:
            fields = {"file": place.file, "line": str(place.line), **fields}
        listed = ",".join(f"{name}={printable(text).translate(_IN_PROPERTY)}" for name, text in fields.items())
        level = "error" if record.outcome is Outcome.FAILED else "warning"
        start = f"::{level} {listed}::"
        yield start + _message(record, _MOST - _utf16_units(start)).translate(_IN_MESSAGE)


def _message(record: Record, room: int) -> str:
    """A guard's message in so much room.

    The details give way first. The headline and the next steps are cut only if they alone are too long.
    """
    whole = printable(full_message(record))
    if _length(whole) <= room:
        return whole
    steps = [printable(step) for step in record.next_steps]
    headline = printable(record.message).strip().partition("\n")[0] + _CUT
    for_steps = room - min(_length(headline), room // 2)
    steps = _sharing(steps, for_steps - _length("\n" * (len(steps) + 1)))
    end = _cut("\n".join(["", "", *steps]).rstrip(), for_steps)
    return _cut(printable(record.message).strip(), room - _length(end)) + end


def _sharing(texts: list[str], room: int) -> list[str]:
    """Cut texts to equal shares of the room. What a short one does not need goes to the longer ones."""
    cut = list(texts)
    shortest_first = sorted(range(len(texts)), key=lambda index: _length(texts[index]))
    for done, index in enumerate(shortest_first):
        cut[index] = _cut(texts[index], room // (len(texts) - done))
        room -= _length(cut[index])
    return cut


def _cut(text: str, room: int) -> str:
    """The start of a text that fits the room once it is escaped. It is cut first, so no escape is split."""
    if _length(text) <= room:
        return text
    ends = range(1, min(len(text), room) + 1)
    fitting = bisect.bisect(ends, room - len(_CUT), key=lambda end: _length(text[:end]))
    return text[:fitting] + _CUT


def _length(text: str) -> int:
    """The room that a text takes once it is escaped."""
    return _utf16_units(text.translate(_IN_MESSAGE))


def _utf16_units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2
