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


def result(arguments: Namespace, document: Mapping[str, object], lines: Iterable[str], status: int = 0) -> int:
    if arguments.json:
        _json(document)
    else:
        print("\n".join(map(one_line, lines)))
    return status


def failure(problem: Problem, as_json: bool, spelling: Spelling = UPKEEP) -> None:
    headline, *rest = map(one_line, explained(problem, spelling))
    print("\n".join([f"pytest-gpt: {headline}", *rest]), file=sys.stderr)
    if as_json:
        _json({"error": "\n".join([headline, *rest])})


def explained(problem: Problem, spelling: Spelling = UPKEEP) -> list[str]:
    lines = [problem.headline, *(f"  {label}  {text}" for label, text in problem.details)]
    return [*map(spelling.text, lines), *spelling.steps(problem)]


def _json(document: Mapping[str, object]) -> None:
    print(json.dumps({"format": JSON_FORMAT, **to_plain(dict(document))}, indent=2))
