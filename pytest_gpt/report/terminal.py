"""The summary at the end of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from pytest_gpt.core.problem import counted, listing
from pytest_gpt.core.text import one_line
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import DID_NOT_RUN, Outcome
from pytest_gpt.guard import modes
from pytest_gpt.guard.record import Record
from pytest_gpt.limits.accuracy.limit import HOLDOUT, HOLDOUT_SHOWS
from pytest_gpt.report import explanation, figures
from pytest_gpt.report.causes import Cause
from pytest_gpt.report.run import headline, remark_lines, totals_of, worst_first
from pytest_gpt.report.text_table import table


def title(records: Sequence[Record]) -> str:
    return f"pytest-gpt: {mode_and_targets(records)}"


def mode_and_targets(records: Sequence[Record]) -> str:
    targets = sorted({record.platform.target for record in records if record.platform})
    if not targets:
        return records[0].mode
    return f"{records[0].mode} on {', '.join(targets)}"


def summary(
    records: Sequence[Record], verbosity: int, causes: Sequence[Cause] = (), printed: Collection[str] = ()
) -> Iterator[tuple[str, Outcome | None]]:
    """Lines, each with the outcome that may colour it. The worst guards come first.

    `printed` are the tests whose failure, with its next steps, is on the screen already.
    """
    ordered = worst_first(records)
    names = dict(zip((record.test for record in ordered), _short_names(ordered), strict=True))
    grouped = {record.test for cause in causes for record in cause.records}
    alone = [record for record in ordered if record.test not in grouped]
    # Most runs race nothing, and that column is the widest.
    width = len(figures.COLUMNS) - (not any(record.race for record in alone))
    rows = [[record.verdict, names[record.test], *figures.columns(record)[:width]] for record in alone]
    head, *lines = table([["verdict", "test", *figures.COLUMNS[:width]], *rows], figures.numeric_after(2))
    if alone:
        yield head, None
    for cause in causes:
        first = cause.records[0]
        yield one_line(f"{first.verdict:<{head.index('test') - 2}}  {cause.text}"), first.outcome
    for record, line in zip(alone, lines, strict=True):
        yield one_line(line), record.outcome
        for extra in _extras(record, verbosity, with_why=record.test not in printed):
            yield one_line(f"  {extra}"), None
    yield "", None
    if verbosity <= 0:
        for line in [*_warnings(ordered, names), *_least_that_a_holdout_shows(ordered, names)]:
            yield one_line(line), None
    yield _totals(ordered), None
    steps = [step for record in alone if record.test not in printed for step in record.next_steps]
    for step in dict.fromkeys([*steps, *(step for cause in causes for step in cause.steps)]):
        yield step, None


def single(record: Record) -> Iterator[str]:
    """One guard by itself, with every trial."""
    yield title([record])
    head = ["verdict", *figures.COLUMNS[:-1]]
    row = [record.verdict, *figures.columns(record)[:-1]]
    for line in table([head, row], figures.numeric_after(1)):
        yield one_line(line)
    for extra in _extras(record, verbosity=1, with_why=True):
        yield one_line(f"  {extra}")


def _short_names(records: Sequence[Record]) -> Iterator[str]:
    """Each test's name, with its file only if another test has the same name."""
    names = [record.test.partition("::")[2] for record in records]
    uses = Counter(names)
    for record, name in zip(records, names, strict=True):
        yield name if uses[name] == 1 else record.test


def _extras(record: Record, verbosity: int, with_why: bool) -> Iterator[str]:
    """The lines under a guard's row."""
    if with_why and headline(record):
        yield f"{'why':<8} {headline(record)}"
    for label, text in remark_lines(record):
        if verbosity > 0 or (_is_news(label, record, verbosity) and text != headline(record)):
            yield f"{label:<8} {text}"
    if verbosity > 0 and record.trials:
        caption = "trials as pinned" if record.from_pin else "trials"
        yield from trial_table(record.trials, record.route, caption)
    if record.explanation:
        yield from explanation.lines(record.explanation, verbosity > 0)


def _is_news(label: str, record: Record, verbosity: int) -> bool:
    """A guard that passes is one row, unless it has a new winner to show."""
    if label in ("warning", HOLDOUT):  # They stand once, below the table.
        return False
    if record.outcome is not Outcome.PASSED or label == "accepted":
        return True
    return verbosity == 0 and (record.pin_written or record.mode == modes.TUNE.name)


def _warnings(records: Sequence[Record], names: Mapping[str, str]) -> Iterator[str]:
    warned: dict[str, list[str]] = {}
    for record in records:
        for warning in record.warnings:
            warned.setdefault(warning, []).append(names[record.test])
    for warning, tests in warned.items():
        yield f"{'warning':<8} {_of(tests, records)}{warning}"


def _least_that_a_holdout_shows(records: Sequence[Record], names: Mapping[str, str]) -> Iterator[str]:
    shown = [
        (reading.numbers[HOLDOUT_SHOWS] or 0, reading.text, names[record.test])
        for record in records
        for reading in record.readings
        if reading.label == HOLDOUT
    ]
    if shown:
        _, least, _ = min(shown)
        tests = [name for _, text, name in shown if text == least]
        others = "; the other holdouts show more" if len(tests) < len(shown) else ""
        yield f"{HOLDOUT:<8} {_of(tests, records)}{least}{others}"


def _of(tests: Sequence[str], records: Sequence[Record]) -> str:
    """Whom a line is about, unless that is every guard."""
    return "" if len(tests) == len(records) else f"{listing(tests, 3)}: "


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
    said = {""}
    for trial, line in zip(trials, lines, strict=True):
        yield line
        if trial.message not in said or (trial.message and trial.status in DID_NOT_RUN):
            yield f"     {trial.message}"
        said.add(trial.message)


def _totals(records: Sequence[Record]) -> str:
    written = sum(record.pin_written for record in records)
    pins = "No pin was written."
    if written:
        pins = f"{counted(written, 'pin')} written: commit the pins' folder."
    return f"Guards: {totals_of(records)}. {pins}"
