"""Which pinned tests no longer exist. A test that is only not collected here may well exist on another machine."""

from __future__ import annotations

from collections import defaultdict

from pytest_gpt.cli.project import Project
from pytest_gpt.core.problem import Problem
from pytest_gpt.hooks import query_pytest
from pytest_gpt.store import orphans
from pytest_gpt.store.names import composed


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
    collected = set(map(composed, query_pytest.collected_tests(options))) if present else set()

    gone, notes = {}, []
    for file, tests in sorted(by_file.items()):
        here = {test for test in collected if test.startswith(composed(f"{file}::"))}
        for test in sorted(test for test in tests if composed(test) not in here):
            made_on_the_fly = any(other.partition("[")[0] == composed(test).partition("[")[0] for other in here)
            if (here or file not in present) and not made_on_the_fly and (why := orphans.why_gone(test, root)):
                gone[test] = why
            else:
                notes.append(f"kept the pin of {test}: it is not collected here; if it is gone, delete its pin")
    return gone, notes
