"""`pytest-gpt verify`: whether every file of the pins, or of an export, is whole. No engine is loaded."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from pytest_gpt.cli import output
from pytest_gpt.cli.project import Project
from pytest_gpt.core.engine import PIN_FILE
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.store import export
from pytest_gpt.store.blob import Blob
from pytest_gpt.store.pins import PinStore
from pytest_gpt.store.remote import BadCopy, StoreFailure


def run(arguments: Namespace) -> int:
    if arguments.folder:
        return _of_an_export(arguments, arguments.folder.expanduser())
    project = Project.of(arguments)
    store = project.store
    contents = project.contents()
    if not contents:
        raise project.no_pins()
    faults = {path: [problem] for path, problem in contents.broken.items()}
    faults.update((path, []) for path in contents.answers)
    checked: dict[tuple[Blob, str, bool], Problem | None] = {}
    for path, pin in contents.pins.items():
        faults[path] = []
        for kind, blob in pin.blobs:
            key = blob, kind, pin.in_store
            if key not in checked:  # Pins may share a file.
                checked[key] = _fault(store, *key)
            fault = checked[key]
            if fault:
                faults[path].append(fault)

    results, lines = [], []
    for path, problems in sorted(faults.items()):
        texts = [output.explained(problem) for problem in problems]
        results.append({"file": store.name(path), "problems": ["\n".join(text) for text in texts]})
        status = "broken" if problems else "ok"
        lines.append(f"{status:<6}  {store.name(path)}")
        for text in texts:
            lines += [f"        {line}" for line in text]
    broken = sum(1 for problems in faults.values() if problems)
    lines += ["", f"{counted(len(faults), 'pin')} and {counted(len(checked), 'file')} checked; {broken} broken."]
    return output.result(arguments, {"ok": not broken, "pins": results}, lines, failed=broken > 0)


def _of_an_export(arguments: Namespace, folder: Path) -> int:
    export.require_an_export(folder)
    problems = ["\n".join(output.explained(problem)) for problem in export.faults(folder)]
    lines = [f"{'broken' if problems else 'ok':<6}  {folder}"]
    lines += [f"        {line}" for text in problems for line in text.splitlines()]
    document = {"ok": not problems, "pins": [{"file": str(folder / PIN_FILE), "problems": problems}]}
    return output.result(arguments, document, lines, failed=bool(problems))


def _fault(store: PinStore, blob: Blob, kind: str, in_store: bool) -> Problem | None:
    """What is wrong with one pinned file, if anything."""
    try:
        if in_store:
            store.require_remote().check(blob, kind)
        else:
            store.beside_pins(blob, kind)
    except BadCopy as problem:
        return problem
    except StoreFailure:
        raise  # An outage would only repeat, slowly, for each file.
    except Problem as problem:
        return problem
    return None
