"""`pytest-gpt rename`: give the pins of a renamed test its new id, on every target."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from pytest_gpt.cli import output
from pytest_gpt.cli.project import Project
from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem, counted, nearest
from pytest_gpt.store import answers
from pytest_gpt.store.answers import Answers
from pytest_gpt.store.names import composed
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pin_json import encode
from pytest_gpt.store.pins import PinStore

Pinned = Pin | Answers


def run(arguments: Namespace) -> int:
    project = Project.of(arguments)
    store = project.store
    old = _as_id(arguments.old)
    new = _as_id(arguments.new)
    if old == new:
        raise Problem("the old id and the new one are the same", "Give the id that the pin has, then the test's.")
    with store.lock():
        contents = project.contents()
        for problem in contents.broken.values():
            raise Problem(f"nothing was renamed: {problem.headline}", *problem.steps)
        pins: dict[Path, Pinned] = {**contents.pins, **contents.answers}
        if not pins:
            raise project.no_pins()
        moves = _moves(store, pins, old, new)
        if not moves:
            raise Problem(f"{old} has no pin", nearest(old, sorted({pin.test for pin in pins.values()})))
        for place, moved in moves.values():
            with files.atomic(place) as file:
                file.write(encode(moved) if isinstance(moved, Pin) else answers.encode(moved))
        for path in moves.keys() - {place for place, _ in moves.values()}:
            path.unlink()

    renamed = [
        {"old": pins[path].test, "new": moved.test, "target": moved.target, "file": store.name(place)}
        for path, (place, moved) in moves.items()
    ]
    lines = [f"{entry['old']} -> {entry['new']} on {entry['target']}" for entry in renamed]
    return output.result(arguments, {"renamed": renamed}, [*lines, f"Renamed {counted(len(moves), 'pin')}."])


def _moves(store: PinStore, pins: dict[Path, Pinned], old: str, new: str) -> dict[Path, tuple[Path, Pinned]]:
    """For each pin that the rename covers, its new file and content. Nothing is written yet."""
    moves = {}
    for path, pin in pins.items():
        test = _renamed(composed(pin.test), old, new)
        if not test:
            continue
        if "::" not in test or not (store.root / test.partition("::")[0]).is_file():
            raise Problem(
                f"{test} is not the id of a test in a file under {store.root}",
                "Rename the test first, then give its id from the rootdir, as pytest prints it.",
            )
        moved = pin.renamed(test)
        place = path.with_name(store.path(test, pin.target).name)
        # An equal pin there is from a rename that was cut short.
        if pins.get(place, moved) != moved:
            raise Problem(
                f"nothing was renamed: {test} already has a pin on {pin.target}",
                f"Delete the one that you do not want. That of the new id is {store.name(place)}",
            )
        moves[path] = place, moved
    return moves


def _as_id(text: str) -> str:
    """What the user typed, spelled as pytest spells an id."""
    file, colons, names = composed(text).partition("::")
    return Path(file.replace("\\", "/")).as_posix() + colons + names


def _renamed(test: str, old: str, new: str) -> str | None:
    """A test's new id, or None if the rename does not cover it.

    `old` can also be the start of an id: a folder, a file, a class, or a function without its parameters.
    """
    if not test.startswith(old):
        return None
    rest = test.removeprefix(old)
    separators = ("::", "[") if "::" in old else ("::", "/")
    if rest and not rest.startswith(separators):  # Or test_a would cover test_ab.
        return None
    return new + rest
