"""Which pinned tests no longer exist. A test that is only not collected here may well exist on another machine."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

from pytest_gpt.cli.project import Project, composed
from pytest_gpt.core.problem import Problem
from pytest_gpt.hooks import asking
from pytest_gpt.store import files


def find(project: Project) -> tuple[dict[str, str], list[str]]:
    """The reason for each test that is gone, and a note for each that is in doubt."""
    root = project.store.root
    by_file = defaultdict(set)
    for pin in project.contents().pins.values():
        by_file[pin.test.partition("::")[0]].add(pin.test)
    present = [file for file in by_file if (root / file).is_file()]
    if by_file and not present and project.ini is None:
        raise Problem(f"no pinned test has its file under {root}", "Run this in pytest's rootdir, or add --rootdir.")
    options = [*project.options, f"--rootdir={root}", *(str(root / file) for file in present)]
    collected = set(map(composed, asking.collected_tests(options))) if present else set()

    gone, notes = {}, []
    for file, tests in sorted(by_file.items()):
        here = {test for test in collected if test.startswith(composed(f"{file}::"))}
        for test in sorted(test for test in tests if composed(test) not in here):
            if file not in present:
                gone[test] = f"{file} is gone"
            elif here and _left_the_file(composed(test), here, root / file):
                gone[test] = f"{test} is gone"
            else:
                notes.append(f"kept the pin of {test}: it is not collected here; if it is gone, delete its pin")
    return gone, notes


def _left_the_file(test: str, collected: set[str], path: Path) -> bool:
    function = _without_case(test)
    if any(_without_case(other) == function for other in collected):
        return False
    text = composed(files.text_of(path))
    # A test that is inherited or imported with * is not named in its file, and can depend on the machine.
    if re.search(r"import\s+\*", text):
        return False
    *classes, name = function.split("::")[1:]
    inherits = any(re.search(rf"class\s+{re.escape(part)}\s*\(", text) for part in classes)
    return any(not re.search(rf"\b{re.escape(part)}\b", text) for part in (classes if inherits else [*classes, name]))


def _without_case(test: str) -> str:
    file, _, names = test.partition("::")
    return f"{file}::{names.partition('[')[0]}"
