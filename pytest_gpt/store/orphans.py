"""Whether a pinned test has left the project, as far as its file shows without being run."""

from __future__ import annotations

import ast
from pathlib import Path

from pytest_gpt.store.names import composed


def why_gone(test: str, root: Path) -> str | None:
    """None if it may exist, if only on another machine."""
    file, _, names = composed(test).partition("::")
    path = root / test.partition("::")[0]
    try:
        tree = ast.parse(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return f"{file} is gone"
    except (OSError, SyntaxError, ValueError):
        return None
    words, inheriting = set(), set()
    for node in ast.walk(tree):
        # A definition, an import, a name, an attribute or a string: any of them may make the test.
        words |= {
            text for part in ("name", "asname", "id", "attr", "value") if type(text := getattr(node, part, 0)) is str
        }
        if isinstance(node, ast.ClassDef) and node.bases:
            inheriting.add(node.name)
    *classes, function = names.partition("[")[0].split("::")
    # A test that is inherited, imported with * or put into globals() is not named in its file.
    needed = classes if inheriting.intersection(classes) else [*classes, function]
    return None if words.issuperset(needed) or words & {"*", "globals", "setattr"} else f"{test} is gone"
