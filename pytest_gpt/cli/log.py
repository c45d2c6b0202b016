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
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.samples import Contents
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
class _Edit:
    """A pin's file before and after one commit."""

    commit: Commit | None
    """None for the work tree."""
    file: str
    old: Stored
    new: Stored


def run(arguments: Namespace) -> int:
    path = _path(arguments)
    present = None
    if path.exists():
        present = documents.start_of(path, path.name)
    else:
        git.require_checked_out(path)
    if present and answers.looks_like(present):
        raise Problem(f"{path.name} pins top-k answers, which have no figures to list", "See it with git log.")
    edits, gaps = _from_git(path, present)
    pins = [edit.new for edit in edits if isinstance(edit.new, Pin)]
    # A file that never held a whole pin has a history only if it is named like one.
    if not pins and (not edits or not PIN_NAME.fullmatch(path.name)):
        for edit in edits:
            if isinstance(edit.new, Problem):
                raise edit.new
        raise Problem(f"{arguments.pin} is no file, and git knows none", "See the pins with:  pytest-gpt list")
    changes = list(_changes(edits[::-1]))[::-1]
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
    """The file of the pin that was asked for. It need not be whole, or there at all, to have a history."""
    if arguments.pin.endswith(".json") and "::" not in arguments.pin:
        return Path(os.path.abspath(arguments.pin))
    project = Project.of(arguments)
    try:
        pin = project.choose(arguments.pin, arguments.target)
    except Problem as problem:
        advice = "For a broken or deleted pin, name its file:  pytest-gpt log FILE.json"
        raise problem.but(steps=[*problem.steps, advice]) from None
    return project.store.path(pin.test, pin.target)


def _from_git(path: Path, present: bytes | None) -> tuple[list[_Edit], list[str]]:
    """A file's edits, newest first, and what the reader should know of any that are missing."""
    try:
        checkout = Checkout.around(path)
        edits = list(_edits(checkout, checkout.name(path), present))
        if checkout.is_shallow():
            return edits, [_SHALLOW]
        return edits, []
    except Problem as problem:
        gaps = [f"there is no history: {problem.headline}"]
        if present is None:
            return [], gaps
        return [_Edit(None, path.name, None, _read(present, path.name))], gaps


def _edits(checkout: Checkout, name: str, present: bytes | None) -> Iterator[_Edit]:
    """A pin's edits, newest first, through any renames.

    Git's own --follow goes by likeness, and so would stray into the pin of a similar test.
    """
    head = checkout.head()
    name_today = name
    new = _read(present, name)
    old = None
    if head:
        (committed,) = checkout.contents([(head, name)])
        old = _read(committed, name)
    if head and old is None:
        former = _former(checkout, head, None, new)
        if former:
            name, old = former
    if repr(old) != repr(new):  # Two Problems are never equal.
        yield _Edit(None, name_today, old, new)
    if head:
        yield from _committed_edits(checkout, head, name)


def _committed_edits(checkout: Checkout, start: str, name: str) -> Iterator[_Edit]:
    commits = checkout.commits(start, name)
    versions = []
    for commit in commits:
        versions += [(f"{commit.id}^", name), (commit.id, name)]
    contents = checkout.contents(versions)
    for commit, before, after in zip(commits, contents[::2], contents[1::2], strict=True):
        edit = _Edit(commit, name, _read(before, name), _read(after, name))
        parent = f"{commit.id}^"
        former = _former(checkout, parent, commit.id, edit.new) if before is None else None
        if former:  # This commit renamed it, so the rest of its history is under the former name.
            former_name, old = former
            yield replace(edit, old=old)
            yield from _committed_edits(checkout, parent, former_name)
            return
        yield edit


def _former(checkout: Checkout, before: str, after: str | None, new: Stored) -> tuple[str, Pin] | None:
    """Of the pins that vanished between two revisions, the name and content of the one that became `new`."""
    if not isinstance(new, Pin):
        return None
    names = [name for name in checkout.deleted(before, after) if PIN_NAME.fullmatch(name.rpartition("/")[2])]
    contents = checkout.contents([(before, name) for name in names])
    related = []
    for name, content in zip(names, contents, strict=True):
        old = _read(content, name)
        if not isinstance(old, Pin):
            continue
        if pin_json.lineage(old) == pin_json.lineage(new) or (old.test, old.target) == (new.test, new.target):
            related.append((name, old))

    def likeness(entry: tuple[str, Pin]) -> tuple[bool, bool]:
        _, old = entry
        same_function = old.test.partition("::")[2] == new.test.partition("::")[2]
        return same_function, old.latency_ms == new.latency_ms

    return max(related, key=likeness, default=None)


def _read(content: bytes | Problem | None, name: str) -> Stored:
    if not isinstance(content, bytes):
        return content
    try:
        return pin_json.decode(content, name)
    except Problem as problem:
        return problem


def _changes(oldest_first: Sequence[_Edit]) -> Iterator[Change]:
    """Describe each edit, with its engine's speed as far back as a chain of races reaches."""
    speeds: dict[str, tuple[float, str]] = {}
    """By engine: its speed over the engine of some commit, and that commit."""
    for edit in oldest_first:
        change = _change(edit)
        pin = edit.new
        if isinstance(pin, Pin):
            engine = pin.engine_digest
            race = pin.race
            if race and race.against in speeds and race.against != engine and change.race:
                speed, since = speeds[race.against]
                speeds[engine] = speed / race.ratio.value, since
            speed, since = speeds.setdefault(engine, (1.0, short(change.commit)))
            change = replace(change, relative_speed=speed, since=since)
        yield change


def _change(edit: _Edit) -> Change:
    commit, old, new = edit.commit, edit.old, edit.new
    change = Change(commit=None, file=edit.file, status="deleted")
    if commit:
        change = replace(change, commit=commit.id, date=commit.date, subject=commit.subject)
    if new is None:
        return change
    if isinstance(new, Problem):
        return replace(change, status="broken", changes=[new.headline])
    change = replace(
        change, route=new.route, loss=new.loss, served_ms=new.served_ms, versus=new.versus, speedup=new.speedup
    )
    rules = new.matched.accuracy.tolerance
    if len(rules) == 1 and not new.matched.accuracy.scores:
        change = replace(change, threshold=rules[0].threshold)
    # An edit that kept the engine also keeps the race that it once won.
    has_old_race = isinstance(old, Pin) and old.race == new.race
    if new.race and not has_old_race:
        change = replace(change, race=new.race.ratio)
    if old is None:
        return replace(change, status="added", accepted=new.accepted)
    if isinstance(old, Problem):
        return replace(change, status="repaired", accepted=new.accepted)
    # An update notes in the pin that it dropped samples, so the references need not be read.
    found = comparison.of_pair(old, new, lambda pin, split: Contents(set(), None))
    return replace(
        change,
        status="moved" if found.status == "same" else found.status,
        renamed_from=found.renamed_from,
        changes=found.changes,
        weaker=found.weaker,
        accepted=found.accepted,
    )
