"""Whether a pinned test has left the project, as far as its file shows without being run."""

from __future__ import annotations

import ast
from pathlib import Path

from pytest_gpt.store.names import composed


def why_gone(test: str, root: Path) -> str | None:
    """Why a test is surely gone. None if it may still exist, even if only on another machine."""
    file, _, names = composed(test).partition("::")
    path = root / test.partition("::")[0]
    try:
        tree = ast.parse(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return f"{file} is gone"
    except (OSError, SyntaxError, ValueError):
        return None
    words = _words_in(tree)
    # A test that is imported with *, or is made by globals() or setattr, is not named in its file.
    if words & {"*", "globals", "setattr"}:
        return None
    *classes, function = names.partition("[")[0].split("::")
    needed = set(classes)
    # Nor is one that a class inherits.
    subclasses = {node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.bases}
    if subclasses.isdisjoint(classes):
        needed.add(function)
    if needed <= words:
        return None
    return f"{test} is gone"


def _words_in(tree: ast.AST) -> set[str]:
    """Every definition, import, name, attribute and string of a file, since any of them may make a test."""
    words = set()
    for node in ast.walk(tree):
        for field in ("name", "asname", "id", "attr", "value"):
            value = getattr(node, field, None)
            if isinstance(value, str):
                words.add(value)
    return words
