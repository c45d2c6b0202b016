"""The job summary, in GitHub's Markdown. Text from users and runtimes appears only as code, where it stays text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from pytest_gpt.core.problem import counted
from pytest_gpt.core.text import one_line, printable
from pytest_gpt.core.verdicts import Status
from pytest_gpt.guard.record import Record
from pytest_gpt.report import explanation, figures, terminal
from pytest_gpt.report.run import NOTHING_RAN, Run, full_message, remark_lines, status_of, totals_of, worst_first

_MOST_BYTES = 400_000
"""The room for the rows, and again for the details. GitHub drops a step's whole summary past 1 MiB."""
_MOST_CHARACTERS = 8000
"""The room for one guard's details."""
_SIGNS = {Status.FAILED: "❌", Status.PASSED: "✅", Status.UNDECIDED: "❔", Status.NOT_CHECKED: "⚠️"}
_HEAD = f"| result | verdict | test | {' | '.join(figures.COLUMNS)} |\n|---|---|---|---|--:|--:|--:|---|"


def summary(run: Run) -> str:
    records = worst_first(run.records)
    parts = [f"## pytest-gpt: {totals_of(records) or 'nothing was checked'}"]
    parts += [f"**{caveat}**" for caveat in run.caveats]
    if run.orphans:
        parts.append(f"**The run fails for {counted(len(run.orphans), 'pin')} without a test.**")
        parts.append(code_block("\n".join(one_line(str(orphan)) for orphan in run.orphans[:100])))
    if records:
        parts += _guards(records)
    else:
        parts.append(NOTHING_RAN)
    return "\n" + "\n\n".join(parts) + "\n"


def _guards(records: Sequence[Record]) -> Iterator[str]:
    """The table of guards, then the details of those that have any, as far as there is room."""
    yield f"Mode: {_code(terminal.mode_and_targets(records))}"
    rows = list(_fitting([_row(record) for record in records]))
    yield "\n".join([_HEAD, *rows])
    details = [_details(record) for record in records if record.message or remark_lines(record) or record.explanation]
    shown = list(_fitting(details))
    yield from shown
    if len(rows) < len(records) or len(shown) < len(details):
        left = f"{counted(len(records) - len(rows), 'row')} and the details of {len(details) - len(shown):,}"
        yield f"Left out for size: {left}. `--trt-html` has every guard."


def _fitting(parts: list[str]) -> Iterator[str]:
    room = _MOST_BYTES
    for part in parts:
        room -= len(part.encode()) + 2
        if room < 0:
            return
        yield part


def _row(record: Record) -> str:
    loss, *speed = figures.columns(record)
    if record.threshold is not None:
        loss = _code(loss)  # It has the name of a metric, which may be the user's.
    status = status_of(record)
    cells = [f"{_SIGNS[status]} {status}", record.verdict, _code(record.test), loss, *speed]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _details(record: Record) -> str:
    paragraphs = [full_message(record)]
    if record.explanation:
        paragraphs.append("\n".join(explanation.lines(record.explanation)))
    paragraphs.append("\n".join(f"{label:<8} {text}" for label, text in remark_lines(record)))
    text = printable("\n\n".join(paragraph for paragraph in paragraphs if paragraph))
    if len(text) > _MOST_CHARACTERS:
        text = text[:_MOST_CHARACTERS] + " [...]"
    return f"### {status_of(record)}: {_code(record.test)}\n\n{code_block(text)}"


def code_block(text: str) -> str:
    fence = _ticks(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def _code(text: str) -> str:
    text = one_line(text)
    ticks = _ticks(text, 1)
    if "`" in text:  # The spaces keep a backtick at either end from joining the ticks.
        text = f" {text} "
    return f"{ticks}{text}{ticks}"


def _ticks(text: str, least: int) -> str:
    """More backticks than the text has in a row."""
    return "`" * max([least, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
