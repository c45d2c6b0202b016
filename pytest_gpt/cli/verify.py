"""`pytest-gpt verify`: whether a fresh clone would find every pinned file. No engine is loaded."""

from __future__ import annotations

from argparse import Namespace

from pytest_gpt.cli import output
from pytest_gpt.cli.project import Project
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.store.pin import Blob
from pytest_gpt.store.pins import PinStore
from pytest_gpt.store.remote import BadCopy, StoreFailure


def run(arguments: Namespace) -> int:
    project = Project.of(arguments)
    store, contents = project.store, project.contents()
    if not contents:
        raise project.no_pins()
    faults = {path: [problem] for path, problem in contents.broken.items()}
    faults.update((path, []) for path in contents.answers)
    checked: dict[tuple[Blob, str, bool], Problem | None] = {}
    for path, pin in contents.pins.items():
        keys = [(blob, kind, pin.in_store) for kind, blob in pin.blobs]
        checked |= {key: _fault(store, *key) for key in keys if key not in checked}
        faults[path] = [problem for key in keys if (problem := checked[key])]

    results, lines = [], []
    for path, problems in sorted(faults.items()):
        texts = [output.explained(problem) for problem in problems]
        results.append({"file": store.name(path), "problems": ["\n".join(text) for text in texts]})
        lines.append(f"{'broken' if problems else 'ok':<6}  {store.name(path)}")
        lines += [f"        {line}" for text in texts for line in text]
    broken = sum(map(bool, faults.values()))
    lines += ["", f"{counted(len(faults), 'pin')} and {counted(len(checked), 'file')} checked; {broken} broken."]
    return output.result(arguments, {"ok": not broken, "pins": results}, lines, int(bool(broken)))


def _fault(store: PinStore, blob: Blob, kind: str, in_store: bool) -> Problem | None:
    try:
        if in_store:
            store.require_remote().check(blob, kind)
        else:
            store.beside_pins(blob, kind)
    except Problem as problem:
        if isinstance(problem, StoreFailure) and not isinstance(problem, BadCopy):
            raise  # An outage would only repeat, slowly, for each file.
        return problem
    return None
