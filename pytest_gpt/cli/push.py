"""`pytest-gpt push`: fill the store from the folder of pins and from the cache."""

from __future__ import annotations

from argparse import Namespace

from pytest_gpt.cli import output
from pytest_gpt.cli.project import Project
from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.store.blob import Blob
from pytest_gpt.store.pin_json import encode
from pytest_gpt.store.pins import PinStore
from pytest_gpt.store.remote import BadCopy, Remote, StoreFailure, cached


def run(arguments: Namespace) -> int:
    project = Project.of(arguments)
    store = project.store
    contents = project.contents()
    if store.remote is None:
        raise Problem("there is no store to push to", "Set trt_store in pytest's ini file, or add --trt-store=URL.")
    if not contents:
        raise project.no_pins()
    failed = [problem.headline for problem in contents.broken.values()]
    was_uploaded: dict[str, bool] = {}
    moved = []
    for path, pin in contents.pins.items():
        try:
            for kind, blob in pin.blobs:
                name = f"{kind}/{blob.file}"
                if name not in was_uploaded:
                    was_uploaded[name] = _push(store, store.remote, blob, kind)
        except StoreFailure:
            raise
        except Problem as problem:
            failed.append(f"{store.name(path)}: {' '.join(output.explained(problem))}")
            continue
        with store.lock():
            if not pin.in_store and store.load(path) == pin:
                with files.atomic(path) as file:
                    file.write(encode(pin.placed(in_store=True)))
                moved.append(store.name(path))

    uploaded = [name for name, sent in was_uploaded.items() if sent]
    lines = [*(f"uploaded  {name}" for name in uploaded), *(f"failed    {text}" for text in failed)]
    lines.append(f"{counted(len(was_uploaded), 'file')} in {store.remote.name}, {len(uploaded)} uploaded now.")
    if moved:
        lines.append(f"{counted(len(moved), 'pin')} changed. Remove the local copies:  pytest-gpt prune --delete")
    document = {"ok": not failed, "uploaded": uploaded, "pins_changed": moved, "failed": failed}
    return output.result(arguments, document, lines, failed=bool(failed))


def _push(store: PinStore, remote: Remote, blob: Blob, kind: str) -> bool:
    """See that the store has a file. Return whether it had to be uploaded."""
    try:
        source = cached(blob, kind) or store.beside_pins(blob, kind)
    except Problem as absence:
        try:
            remote.check(blob, kind)
        except BadCopy:
            headline = f"the store has no good copy, and here {absence.headline}"
            raise Problem(f"{headline}.", "Push from a machine that has it.") from None
        return False
    return remote.put(blob, kind, source)
