"""`pytest-gpt prune`: files that no pin names. What ran last has no part in that."""

from __future__ import annotations

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pytest_gpt.cli import output
from pytest_gpt.cli.project import Project
from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.hooks import query_pytest
from pytest_gpt.store import orphans
from pytest_gpt.store.blob import BLOB_NAME
from pytest_gpt.store.names import composed
from pytest_gpt.store.pin import ASSETS, ENGINES, REFERENCES, Pin
from pytest_gpt.store.pins import PinStore
from pytest_gpt.store.remote import BadCopy


def run(arguments: Namespace) -> int:
    project = Project.of(arguments)
    store = project.store
    if not store.folder.is_dir():
        raise project.no_pins()
    gone: dict[str, str] = {}
    notes: list[str] = []
    if arguments.tests:
        gone, notes = _gone_tests(project)
    with store.lock():  # An update writes its engine before its pin, under this lock.
        contents = project.contents()
        for path, problem in contents.broken.items():
            if path.parent == store.folder:
                headline = f"nothing was pruned, since any file could belong to a broken pin: {problem.headline}"
                raise Problem(headline, *problem.steps)
        reasons = {path: gone[pin.test] for path, pin in contents.pins.items() if pin.test in gone}
        staying = [pin for path, pin in contents.pins.items() if path not in reasons]
        reasons.update(_unneeded_files(store, staying, notes))
        sizes = {path: path.lstat().st_size for path in reasons}
        if arguments.delete:
            for path in reasons:
                path.unlink(missing_ok=True)

    total = f"{counted(len(reasons), 'file')}, {sum(sizes.values()) / 1e6:.1f} MB"
    if not reasons:
        verdict = "There is nothing to prune."
    elif arguments.delete:
        verdict = f"Deleted {total}."
    else:
        verdict = f"Would delete {total}. Add --delete to do it."
    lines = [f"{store.name(path)}: {why}" for path, why in reasons.items()]
    listed = [{"file": store.name(path), "bytes": sizes[path], "reason": why} for path, why in reasons.items()]
    document = {"deleted": arguments.delete, "orphans": listed, "notes": notes}
    return output.result(arguments, document, [*lines, *notes, verdict])


def _unneeded_files(store: PinStore, pins: list[Pin], notes: list[str]) -> Iterator[tuple[Path, str]]:
    """Each file that these pins can do without, and why. One that is kept out of caution is added to `notes`."""
    needed = set()
    stored = {}
    for pin in pins:
        for kind, blob in pin.blobs:
            if pin.in_store:
                stored[store.folder / kind / blob.file] = blob
            else:
                needed.add(store.folder / kind / blob.file)
    for folder in (store.folder, store.folder / ENGINES, store.folder / REFERENCES, store.folder / ASSETS):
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


def _gone_tests(project: Project) -> tuple[dict[str, str], list[str]]:
    """The reason for each pinned test that is gone, and a note for each that is in doubt.

    A test that is only not collected here may well exist on another machine.
    """
    root = project.store.root
    by_file = defaultdict(set)
    for pin in project.contents().pins.values():
        by_file[pin.test.partition("::")[0]].add(pin.test)
    present = [file for file in by_file if (root / file).is_file()]
    if by_file and not present and project.ini is None:
        raise Problem(f"no pinned test has its file under {root}", "Run this in pytest's rootdir, or add --rootdir.")
    collected: set[str] = set()
    if present:
        options = [*project.options, f"--rootdir={root}", *(str(root / file) for file in present)]
        collected = set(map(composed, query_pytest.collected_tests(options)))

    gone, notes = {}, []
    for file, tests in sorted(by_file.items()):
        here = {test for test in collected if test.startswith(composed(f"{file}::"))}
        functions_here = {test.partition("[")[0] for test in here}
        # A file that yields no test at all may be skipped on this machine.
        is_skipped = file in present and not here
        for test in sorted(tests):
            if composed(test) in here:
                continue
            # Its function is still there, and may get other parameters on another machine.
            has_other_parameters = composed(test).partition("[")[0] in functions_here
            why = None
            if not is_skipped and not has_other_parameters:
                why = orphans.why_gone(test, root)
            if why:
                gone[test] = why
            else:
                notes.append(f"kept the pin of {test}: it is not collected here; if it is gone, delete its pin")
    return gone, notes
