"""`pytest-gpt prune`: files that no pin names. What ran last has no part in that."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from pytest_gpt.cli import gone_tests, output
from pytest_gpt.cli.project import Project
from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.store.pin import BLOB_NAME, ENGINES, REFERENCES, Pin
from pytest_gpt.store.pins import PinStore
from pytest_gpt.store.remote import BadCopy


def run(arguments: Namespace) -> int:
    project = Project.of(arguments)
    store = project.store
    if not store.folder.is_dir():
        raise project.no_pins()
    gone, notes = gone_tests.find(project) if arguments.tests else ({}, [])
    with store.lock():  # An update writes its engine before its pin, under this lock.
        contents = project.contents()
        for path, problem in contents.broken.items():
            if path.parent == store.folder:
                headline = f"nothing was pruned, since any file could belong to a broken pin: {problem.headline}"
                raise Problem(headline, *problem.steps)
        orphans = {path: gone[pin.test] for path, pin in contents.pins.items() if pin.test in gone}
        orphans |= dict(_files(store, [pin for path, pin in contents.pins.items() if path not in orphans], notes))
        sizes = {path: path.lstat().st_size for path in orphans}
        for path in orphans if arguments.delete else ():
            path.unlink(missing_ok=True)

    total = f"{counted(len(orphans), 'file')}, {sum(sizes.values()) / 1e6:.1f} MB"
    verdict = f"Deleted {total}." if arguments.delete else f"Would delete {total}. Add --delete to do it."
    lines = [f"{store.name(path)}: {why}" for path, why in orphans.items()]
    listed = [{"file": store.name(path), "bytes": sizes[path], "reason": why} for path, why in orphans.items()]
    document = {"deleted": arguments.delete, "orphans": listed, "notes": notes}
    return output.result(arguments, document, [*lines, *notes, verdict if orphans else "There is nothing to prune."])


def _files(store: PinStore, pins: list[Pin], notes: list[str]) -> Iterator[tuple[Path, str]]:
    needed = {store.folder / kind / blob.file for pin in pins if not pin.in_store for kind, blob in pin.blobs}
    stored = {store.folder / kind / blob.file: blob for pin in pins if pin.in_store for kind, blob in pin.blobs}
    for folder in (store.folder, store.folder / ENGINES, store.folder / REFERENCES):
        if folder != store.folder and folder.is_symlink():
            notes.append(f"kept {store.name(folder)}/: it is a link, so other projects may use it")
            continue
        for path in sorted(folder.glob("*")):
            if path.is_dir() or path in needed:
                continue
            if files.PARTIAL_NAME.fullmatch(path.name):
                yield path, "an update that was killed left it"
            elif path in stored:
                try:
                    store.require_remote().check(stored[path], folder.name)
                    yield path, "the store has it"
                except BadCopy:
                    notes.append(f"kept {store.name(path)}: the store has no good copy; run pytest-gpt push")
            elif folder != store.folder and BLOB_NAME.fullmatch(path.name):
                yield path, "no pin names it"
