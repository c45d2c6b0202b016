"""The summary at the end of a run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_gpt.core.problem import counted
from pytest_gpt.core.routes import route_label
from pytest_gpt.core.text import one_line
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import Outcome
from pytest_gpt.guard.record import Record
from pytest_gpt.report import explanation, figures
from pytest_gpt.report.run import headline, remarks, totals_of, worst_first
from pytest_gpt.report.text_table import table

_MOST_ADVISED = 3


def title(records: Sequence[Record]) -> str:
    targets = sorted({record.platform.target for record in records if record.platform})
    return f"pytest-gpt: {records[0].mode}" + (f" on {', '.join(targets)}" if targets else "")


def summary(records: Sequence[Record], verbose: bool) -> Iterator[tuple[str, Outcome | None]]:
    """Lines, each with the outcome that may colour it. The worst guards come first."""
    ordered = worst_first(records)
    names = [record.test.partition("::")[2] for record in ordered]
    rows = [
        [
            record.verdict,
            name if names.count(name) == 1 else record.test,
            *figures.columns(record),
        ]
        for record, name in zip(ordered, names, strict=True)
    ]
    head, *lines = table([["verdict", "test", *figures.COLUMNS], *rows], (3, 4))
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
    yield from map(
        one_line, table([["verdict", *figures.COLUMNS[:3]], [record.verdict, *figures.columns(record)[:3]]], (2, 3))
    )
    yield from (one_line(f"  {extra}") for extra in _extras(record, verbose=True))


def _extras(record: Record, verbose: bool) -> Iterator[str]:
    labelled = [("why", headline(record)), *remarks(record)]
    yield from (f"{label:<8} {text}" for label, text in labelled if text)
    if verbose and record.trials:
        yield from trial_table(record.trials, record.route, "trials as pinned" if record.from_pin else "trials")
    if record.explanation:
        yield from explanation.lines(record.explanation, verbose)


def trial_table(trials: Sequence[Trial], winner: str | None, caption: str) -> Iterator[str]:
    tokens = [trial.route.split() for trial in trials]
    shared = [token for token in tokens[0] if len(tokens) > 1 and all(token in other for other in tokens)]
    yield caption + (f", all with {' '.join(shared)}:" if shared else ":")
    rows = [
        [
            "*" if trial.route == winner else "",
            trial.status,
            figures.number(trial.loss),
            figures.number(trial.latency_ms),
            figures.speedup(trial.speedup),
            route_label(" ".join(token for token in trial.route.split() if token not in shared)),
        ]
        for trial in trials
    ]
    head, *lines = table([["", "status", "loss", "ms", "speed-up", "route"], *rows], (2, 3, 4))
    yield head
    for trial, line in zip(trials, lines, strict=True):
        yield line
        if trial.message:
            yield f"     {trial.message}"


def _footer(records: Sequence[Record]) -> Iterator[str]:
    written = sum(record.pin_written for record in records)
    pins = f"{counted(written, 'pin')} written: commit the pins' folder." if written else "No pin was written."
    yield f"Guards: {totals_of(records)}. {pins}"
    failed = [record for record in records if record.outcome is Outcome.FAILED]
    skipped = [record for record in records if record.outcome is Outcome.SKIPPED]
    yield from dict.fromkeys(step for record in (*skipped, *failed[:_MOST_ADVISED]) for step in record.next_steps)
    if others := failed[_MOST_ADVISED:]:
        yield f"What to do about {counted(len(others), 'more guard')} is under FAILURES, above."
