"""What a command prints: lines of text, or one versioned JSON document."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping

from pytest_gpt.core.problem import Problem
from pytest_gpt.core.schema import to_plain
from pytest_gpt.core.text import one_line
from pytest_gpt.report.spelling import UPKEEP, Spelling

JSON_FORMAT = 1


def result(arguments: Namespace, document: Mapping[str, object], lines: Iterable[str], failed: bool = False) -> int:
    """Print the document under `--json`, and else the lines. Return the command's exit status."""
    if arguments.json:
        _json(document)
    else:
        print("\n".join(map(one_line, lines)))
    return 1 if failed else 0


def failure(problem: Problem, as_json: bool, spelling: Spelling = UPKEEP) -> None:
    """Print a Problem to stderr, and under `--json` as a document too."""
    headline, *rest = map(one_line, explained(problem, spelling))
    print("\n".join([f"pytest-gpt: {headline}", *rest]), file=sys.stderr)
    if as_json:
        _json({"error": "\n".join([headline, *rest])})


def explained(problem: Problem, spelling: Spelling = UPKEEP) -> list[str]:
    """A Problem as lines: its headline, its details and its next steps."""
    lines = [problem.headline, *(f"  {label}  {text}" for label, text in problem.details)]
    return [*map(spelling.text, lines), *spelling.steps(problem)]


def _json(document: Mapping[str, object]) -> None:
    print(json.dumps({"format": JSON_FORMAT, **to_plain(dict(document))}, indent=2))
