"""A Problem as text: a line that stands alone, labelled details, then what to run."""

from __future__ import annotations

from collections.abc import Callable

from pytest_gpt.core.problem import Problem
from pytest_gpt.core.text import printable


def steps(problem: Problem, command: Callable[[str], str]) -> list[str]:
    """`command` gives the pytest command that runs this test with some flags."""
    return [printable(s.text if s.flags is None else f"{s.text}  {command(s.flags)}") for s in problem.steps]


def describe(problem: Problem) -> str:
    lines = [f"{problem.verdict}: {' '.join(problem.headline.splitlines())}"]
    if problem.details:
        width = max(len(label) for label, _ in problem.details)
        lines += ["", *(f"  {label:<{width}}  {text}" for label, text in problem.details)]
    return printable("\n".join(lines))
