"""The summary at the end of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_gpt.core.problem import counted
from pytest_gpt.core.text import one_line
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import Outcome
from pytest_gpt.guard.record import Record
from pytest_gpt.report import explanation, figures
from pytest_gpt.report.run import headline, remark_lines, totals_of, worst_first
from pytest_gpt.report.text_table import table

_MOST_ADVISED = 3
"""How many failed guards have their next steps repeated at the end."""


def title(records: Sequence[Record]) -> str:
    return f"pytest-gpt: {mode_and_targets(records)}"


def mode_and_targets(records: Sequence[Record]) -> str:
    targets = sorted({record.platform.target for record in records if record.platform})
    if not targets:
        return records[0].mode
    return f"{records[0].mode} on {', '.join(targets)}"


def summary(records: Sequence[Record], verbose: bool) -> Iterator[tuple[str, Outcome | None]]:
    """Lines, each with the outcome that may colour it. The worst guards come first."""
    ordered = worst_first(records)
    names = _short_names(ordered)
    rows = [[record.verdict, name, *figures.columns(record)] for record, name in zip(ordered, names, strict=True)]
    head, *lines = table([["verdict", "test", *figures.COLUMNS], *rows], figures.numeric_after(2))
    yield head, None
    for record, line in zip(ordered, lines, strict=True):
        yield one_line(line), record.outcome
        for extra in _extras(record, verbose):
            yield one_line(f"  {extra}"), None
    yield "", None
    for line in _footer(ordered):
        yield line, None


def single(record: Record) -> Iterator[str]:
    """One guard by itself, with every trial."""
    yield title([record])
    head = ["verdict", *figures.COLUMNS[:-1]]
    row = [record.verdict, *figures.columns(record)[:-1]]
    for line in table([head, row], figures.numeric_after(1)):
        yield one_line(line)
    for extra in _extras(record, verbose=True):
        yield one_line(f"  {extra}")


def _short_names(records: Sequence[Record]) -> Iterator[str]:
    """Each test's name, with its file only if another test has the same name."""
    names = [record.test.partition("::")[2] for record in records]
    uses = Counter(names)
    for record, name in zip(records, names, strict=True):
        yield name if uses[name] == 1 else record.test


def _extras(record: Record, verbose: bool) -> Iterator[str]:
    """The lines under a guard's row."""
    for label, text in [("why", headline(record)), *remark_lines(record)]:
        if text:
            yield f"{label:<8} {text}"
    if verbose and record.trials:
        caption = "trials as pinned" if record.from_pin else "trials"
        yield from trial_table(record.trials, record.route, caption)
    if record.explanation:
        yield from explanation.lines(record.explanation, verbose)


def trial_table(trials: Sequence[Trial], winner: str | None, caption: str) -> Iterator[str]:
    shared = figures.shared_knobs(trials)
    if shared:
        caption += f", all with {' '.join(shared)}"
    yield f"{caption}:"
    rows = [
        [
            "*" if trial.route == winner else "",
            trial.status,
            figures.number(trial.loss),
            figures.number(trial.latency_ms),
            figures.speedup(trial.speedup),
            knobs,
        ]
        for trial, knobs in zip(trials, figures.own_knobs(trials), strict=True)
    ]
    head, *lines = table([["", "status", "loss", "ms", "speed-up", figures.route_heading(trials)], *rows], (2, 3, 4))
    yield head
    for trial, line in zip(trials, lines, strict=True):
        yield line
        if trial.message:
            yield f"     {trial.message}"


def _footer(records: Sequence[Record]) -> Iterator[str]:
    written = sum(record.pin_written for record in records)
    pins = "No pin was written."
    if written:
        pins = f"{counted(written, 'pin')} written: commit the pins' folder."
    yield f"Guards: {totals_of(records)}. {pins}"
    failed = [record for record in records if record.outcome is Outcome.FAILED]
    skipped = [record for record in records if record.outcome is Outcome.SKIPPED]
    advised = skipped + failed[:_MOST_ADVISED]
    yield from dict.fromkeys(step for record in advised for step in record.next_steps)
    others = failed[_MOST_ADVISED:]
    if others:
        yield f"What to do about {counted(len(others), 'more guard')} is under FAILURES, above."
