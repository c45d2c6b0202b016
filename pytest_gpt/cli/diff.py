"""`pytest-gpt diff`: two pin files, or the work tree's pins against those of a git revision."""

from __future__ import annotations

import os
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pytest_gpt.cli import comparison, output
from pytest_gpt.cli.comparison import STATUSES, Difference
from pytest_gpt.cli.project import Project
from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.text import one_line
from pytest_gpt.data.samples import Contents
from pytest_gpt.guard.record import Orphan
from pytest_gpt.report.markdown import code_block
from pytest_gpt.store import answers, documents, git, orphans, pin_json
from pytest_gpt.store.answers import Answers
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.git import Revision
from pytest_gpt.store.pin import REFERENCES, Pin
from pytest_gpt.store.pins import PIN_NAME, PinStore

_MOST_MARKDOWN = 60_000
"""Characters. GitHub refuses a pull request's text of more than 65,536."""


def run(arguments: Namespace) -> int:
    if arguments.json and arguments.markdown:
        raise Problem("--json and --markdown cannot be combined", "Choose one.")
    orphaned: list[Orphan] = []
    if arguments.new:
        found = _of_files(arguments)
    else:
        found, orphaned = _since_revision(arguments)
    found.sort(key=lambda one: (STATUSES.index(one.status), one.test, one.target))
    counts = Counter(one.status for one in found)
    if orphaned:
        counts["orphaned"] = len(orphaned)

    failing = {"broken", "deleted", "weaker"}
    if arguments.strict:
        failing |= {"accepted", "orphaned"}
    ok = failing.isdisjoint(counts)
    verdict = ", ".join(f"{count} {status}" for status, count in counts.items()) + ". "
    if ok:
        verdict += "No guard got weaker, and no pin was deleted."
    else:
        verdict += "This needs a review."

    details: list[str] = []
    for one in found:
        if one.status != "same":
            details += map(one_line, _lines(one))
    details += [one_line(str(orphan)) for orphan in orphaned]
    lines = _markdown(verdict, details) if arguments.markdown else [*details, f"Pins: {verdict}"]
    return output.result(arguments, {"ok": ok, "pins": found, "orphans": orphaned}, lines, failed=not ok)


def _of_files(arguments: Namespace) -> list[Difference]:
    paths = [Path(arguments.old), arguments.new]
    for path in paths:
        if not os.path.isfile(path):
            raise Problem(f"{path} is not a file", "Give two pin files, or one git revision.")
    old, new = (_decode(documents.content_of(path, str(path)), str(path)) for path in paths)
    if type(old) is not type(new):
        raise Problem("one file pins an engine and the other top-k answers", "Give two of a kind.")
    store = Project.of(arguments).store
    stores = [*(PinStore(path.absolute().parent, store.root, store.url) for path in paths), store]
    return [comparison.of_pair(old, new, lambda pin, split: _sample_keys(pin, split, stores, None))]


def _since_revision(arguments: Namespace) -> tuple[list[Difference], list[Orphan]]:
    """How today's pins differ from a revision's, and which of today's have no test any more."""
    if arguments.old.endswith(".json") and os.path.isfile(arguments.old):
        raise Problem(f"{arguments.old} is a file, and there is none to compare it with", "Add the new pin's file.")
    project = Project.of(arguments)
    store = project.store
    contents = project.contents()
    git.require_checked_out(store.folder / answers.FOLDER)
    revision = Revision.of(store.root, arguments.old, store.folder)
    found = [
        Difference("broken", store.name(path), "", changes=[problem.headline])
        for path, problem in contents.broken.items()
    ]
    old = []
    for path, today in _former_pins(revision, store).items():
        if today not in contents.broken:
            name = f"{store.name(today)} at {arguments.old}"
            try:
                old.append(_decode(revision.read_document(path, name), name))
            except Problem as problem:
                found.append(Difference("broken", store.name(today), "", changes=[problem.headline]))
    if not (old or found or contents):
        raise project.no_pins()
    stored: dict[Path, Pin | Answers] = {**contents.pins, **contents.answers}
    new = list(stored.values())
    orphaned = []
    for path, pin in stored.items():
        why = orphans.why_gone(pin.test, store.root)
        if why:
            orphaned.append(Orphan(pin.test, store.name(path), why))
    found += comparison.between(old, new, lambda pin, split: _sample_keys(pin, split, [store], revision))
    return found, orphaned


def _former_pins(revision: Revision, store: PinStore) -> dict[Path, Path]:
    """The revision's files of pins, each with the path that it would have today."""
    root = store.root.resolve()
    declared = store.folder
    if declared.is_relative_to(store.root):
        declared = root / declared.relative_to(store.root)
    found = _pins_in(declared, revision, store)
    if not found:  # The folder may be a link that the revision does not have.
        found = _pins_in(Path(os.path.realpath(store.folder)), revision, store)
    # The folder may have moved since, so a pin's file that has vanished from anywhere else counts too.
    linked = {_target(path, revision) for path in found}
    for path in revision.files:
        if PIN_NAME.fullmatch(path.name) and path.is_relative_to(root) and not path.exists() and path not in linked:
            found.setdefault(path, path)
    if not found:  # Every pin would pass as added, so be sure that the revision could have had them.
        revision.require_in_history(store.folder)
        for submodule in revision.absent:
            if not submodule.exists():
                raise revision.lacks_submodule(submodule)
    return found


def _pins_in(folder: Path, revision: Revision, store: PinStore) -> dict[Path, Path]:
    """The revision's pins and top-k answers in a folder, each with the path that it would have today."""
    today = {revision.resolve(folder / inner): store.folder / inner for inner in ("", answers.FOLDER)}
    return {
        path: today[path.parent] / path.name
        for path in revision.files
        if path.parent in today and path.suffix == ".json" and not path.name.startswith(".")
    }


def _target(path: Path, revision: Revision) -> Path:
    try:
        return revision.resolve(path)
    except Problem:  # Reading it will say why.
        return path


def _decode(content: bytes, name: str) -> Pin | Answers:
    if answers.looks_like(content):
        return answers.decode(content, name)
    return pin_json.decode(content, name)


def _sample_keys(pin: Pin, split: str, stores: list[PinStore], revision: Revision | None) -> Contents | None:
    """What one set has by a pin's references, from the first store that has them or else from the revision."""
    for store in stores:
        with suppress(Problem), Archive(store.references(pin)) as archive:
            return Contents.stored(archive, split)
    if revision is None:
        return None
    for path in revision.files:
        if path.parts[-2:] == (REFERENCES, pin.references.file):
            with suppress(Problem), tempfile.TemporaryDirectory() as folder:
                copy = Path(folder, path.name)
                copy.write_bytes(revision.read(path))
                if files.sha256(copy) == pin.references.sha256:
                    with Archive(copy) as archive:
                        return Contents.stored(archive, split)
    return None


def _lines(one: Difference) -> Iterator[str]:
    heading = f"{one.status}: {one.test}"
    if one.target:
        heading += f" on {one.target}"
    yield heading
    if one.renamed_from:
        yield f"  renamed   from {one.renamed_from}"
    changed = "changed" if one.status in ("weaker", "accepted", "changed") else "pin"
    for label, texts in (("weaker", one.weaker), ("accepted", one.accepted), (changed, one.changes)):
        yield from (f"  {label:<8}  {text}" for text in texts)
    yield ""


def _markdown(verdict: str, details: list[str]) -> list[str]:
    """Text for a pull request. All that comes from a pin is in a code block, where no markup or mention is live."""
    lines = ["### Pins", "", f"**{verdict}**"]
    text = "\n".join(details).rstrip()
    too_long = len(text) > _MOST_MARKDOWN
    if too_long:
        text = text[:_MOST_MARKDOWN].rpartition("\n")[0]
    if text:
        lines += ["", *code_block(text).split("\n")]
    if too_long:
        lines += ["", "The list is cut short here; `pytest-gpt diff` prints all of it."]
    return lines
