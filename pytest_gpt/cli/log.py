"""`pytest-gpt log`: a pin's history, from git."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_gpt.cli import comparison, output
from pytest_gpt.cli.project import Project
from pytest_gpt.core import files
from pytest_gpt.core.advice import Step
from pytest_gpt.core.problem import Problem
from pytest_gpt.report import listings
from pytest_gpt.report.history import Change, History, short
from pytest_gpt.report.html import history as page
from pytest_gpt.store import answers, documents, git, pin_json
from pytest_gpt.store.git import Checkout, Commit
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import PIN_NAME

_SHALLOW = (
    "this clone is shallow, so the pin may be older than its first entry; get the rest with:  git fetch --unshallow"
)

Stored = Pin | Problem | None
"""A Problem if the file cannot be read, and None if there is none."""


@dataclass(frozen=True)
class _Step:
    commit: Commit | None
    """None for the work tree."""
    file: str
    old: Stored
    new: Stored


def run(arguments: Namespace) -> int:
    path = _path(arguments)
    present = documents.start_of(path, path.name) if path.exists() else None
    if present is None:
        git.require_checked_out(path)
    if present and answers.looks_like(present):
        raise Problem(f"{path.name} pins top-k answers, which have no figures to list", "See it with git log.")
    try:
        checkout = Checkout.around(path)
        steps, gaps = list(_steps(checkout, checkout.name(path), present)), [_SHALLOW] if checkout.is_shallow() else []
    except Problem as problem:
        steps = [_Step(None, path.name, None, _read(present, path.name))] if present is not None else []
        gaps = [f"there is no history: {problem.headline}"]
    pins = [step.new for step in steps if isinstance(step.new, Pin)]
    if not pins and (not steps or not PIN_NAME.fullmatch(path.name)):
        unread = next((step.new for step in steps if isinstance(step.new, Problem)), None)
        raise unread or Problem(
            f"{arguments.pin} is no file, and git knows none", "See the pins with:  pytest-gpt list"
        )
    changes = list(_changes(steps[::-1]))[::-1]
    history = History(
        f"{pins[0].test} on {pins[0].target}" if pins else path.name,
        [change for change in changes if change.commit],
        next((change for change in changes if not change.commit), None),
        gaps,
    )
    lines = list(listings.history(history))
    if arguments.html:
        target = arguments.html.expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic(target) as file:
            file.write(page.document(history).encode())
        lines.append(f"Wrote {arguments.html}.")
    return output.result(arguments, vars(history), lines)


def _path(arguments: Namespace) -> Path:
    """A file need not be whole, or there at all, to have a history."""
    if arguments.pin.endswith(".json") and "::" not in arguments.pin:
        return Path(os.path.abspath(arguments.pin))
    project = Project.of(arguments)
    try:
        pin = project.choose(arguments.pin, arguments.target)
    except Problem as problem:
        step = Step("For a broken or deleted pin, name its file:  pytest-gpt log FILE.json")
        raise problem.but(steps=[*problem.steps, step]) from None
    return project.store.path(pin.test, pin.target)


def _steps(checkout: Checkout, name: str, present: bytes | None) -> Iterator[_Step]:
    """Newest first. Git's own --follow goes by likeness, and so would stray into the pin of a similar test."""
    head, new = checkout.head(), _read(present, name)
    old = _read(checkout.contents([(head, name)])[0], name) if head else None
    now = name
    if head and old is None and (former := _former(checkout, head, None, new)):
        name, old = former
    if repr(old) != repr(new):  # Two Problems are never equal.
        yield _Step(None, now, old, new)
    start = head
    while start:
        commits, start = checkout.commits(start, name), None
        contents = checkout.contents([(revision, name) for one in commits for revision in (f"{one.id}^", one.id)])
        for commit, before, after in zip(commits, contents[::2], contents[1::2], strict=True):
            step = _Step(commit, name, _read(before, name), _read(after, name))
            if before is None and (former := _former(checkout, f"{commit.id}^", commit.id, step.new)):
                yield replace(step, old=former[1])
                name, start = former[0], f"{commit.id}^"
                break
            yield step


def _former(checkout: Checkout, before: str, after: str | None, new: Stored) -> tuple[str, Pin] | None:
    """Of the pins that vanished between two revisions, the one that `new` follows by updates and renames."""
    if not isinstance(new, Pin):
        return None
    names = [name for name in checkout.deleted(before, after) if PIN_NAME.fullmatch(name.rpartition("/")[2])]
    gone = zip(names, map(_read, checkout.contents([(before, name) for name in names]), names), strict=True)
    kin = [
        (name, old)
        for name, old in gone
        if isinstance(old, Pin)
        and (pin_json.lineage(old) == pin_json.lineage(new) or (old.test, old.target) == (new.test, new.target))
    ]

    def likeness(entry: tuple[str, Pin]) -> tuple[bool, bool]:
        old = entry[1]
        return old.test.partition("::")[2] == new.test.partition("::")[2], old.latency_ms == new.latency_ms

    return max(kin, key=likeness, default=None)


def _read(content: bytes | Problem | None, name: str) -> Stored:
    if isinstance(content, Problem):
        return content
    try:
        return None if content is None else pin_json.decode(content, name)
    except Problem as problem:
        return problem


def _changes(oldest_first: Sequence[_Step]) -> Iterator[Change]:
    speeds: dict[str, tuple[float, str]] = {}
    """By engine: its speed over the engine of some commit, and that commit."""
    for step in oldest_first:
        change, pin = _change(step), step.new
        if isinstance(pin, Pin):
            engine, race = pin.engine_digest, pin.race
            if race and race.against in speeds and race.against != engine and change.race:
                speed, since = speeds[race.against]
                speeds[engine] = speed / race.ratio.value, since
            speed, since = speeds.setdefault(engine, (1.0, short(change.commit)))
            change = replace(change, relative_speed=speed, since=since)
        yield change


def _change(step: _Step) -> Change:
    commit, old, new = step.commit, step.old, step.new
    change = Change(commit=None, file=step.file, status="deleted")
    if commit:
        change = replace(change, commit=commit.id, date=commit.date, subject=commit.subject)
    if not isinstance(new, Pin):
        return replace(change, status="broken", changes=[new.headline]) if new else change
    rules = new.matched.accuracy.tolerance
    change = replace(
        change,
        route=new.route,
        loss=new.loss,
        threshold=rules[0].threshold if len(rules) == 1 and not new.matched.accuracy.scores else None,
        speedup=new.speedup,
        race=new.race.ratio if new.race and not (isinstance(old, Pin) and old.race == new.race) else None,
    )
    if not isinstance(old, Pin):
        return replace(change, status="repaired" if old else "added", accepted=new.accepted)
    # An update notes in the pin that it dropped samples, so the references need not be read.
    found = comparison.of_pair(old, new, lambda pin: set())
    return replace(
        change,
        status="moved" if found.status == "same" else found.status,
        renamed_from=found.renamed_from,
        changes=found.changes,
        weaker=found.weaker,
        accepted=found.accepted,
    )
