"""`pytest-gpt tune`: a model in, an export out, and no test."""

from __future__ import annotations

import re
from argparse import Namespace
from pathlib import Path

from pytest_gpt.cli import output
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard import standalone
from pytest_gpt.limits.accuracy.tolerance import Tolerance
from pytest_gpt.report import json_file, terminal
from pytest_gpt.report.progress import progress_for
from pytest_gpt.report.spelling import COMMAND
from pytest_gpt.serving.triton import repository
from pytest_gpt.store import export


def run(arguments: Namespace) -> int:
    folder = Path(arguments.output).expanduser()
    export.require_unused(folder)
    keywords = _keywords(arguments)
    progress = progress_for(standalone.NAME)
    sums, models = {}, []
    with standalone.run(keywords, arguments.budget, arguments.timeout, progress) as result:
        problem, winner = result.problem, result.winner
        if winner and arguments.layout == "triton":
            models = repository.write(folder, winner.exportable)
        elif winner:
            sums = winner.exportable.write(folder)
    record = COMMAND.record(result.record, problem)
    if problem and problem.verdict in (Verdict.INVALID, Verdict.UNAVAILABLE):
        output.failure(problem, arguments.json, COMMAND)
        return 2 if problem.verdict is Verdict.INVALID else 1
    if problem:
        last = [*COMMAND.in_full(problem).splitlines(), "Nothing was written."]
    elif winner and models:
        last = [f"Exported to {folder}, as a model repository.", *repository.lines(folder, winner.pin, models)]
    else:
        written = ", ".join([*sums, "SHA256SUMS"])
        last = [f"Exported to {folder}: {written}.", f"Open it with pytest_gpt.load({str(folder)!r})."]
    document: dict[str, object] = {
        "ok": not problem,
        "folder": None if problem else str(folder),
        "files": sums,
        "guard": json_file.entry(record),
    }
    if models:
        document["models"] = models
    return output.result(arguments, document, [*terminal.single(record), "", *last], failed=problem is not None)


def _keywords(arguments: Namespace) -> dict[str, object]:
    """The command's options as the keywords of a guard."""
    names = ("model", "engine", "search", "backend", "determinism", "routes")
    keywords = {name: getattr(arguments, name) for name in names}
    if arguments.routes is None and not arguments.engine:
        keywords["routes"] = "auto"
    if arguments.backend and "," in arguments.backend:
        keywords["backend"] = arguments.backend.replace(",", " ").split()
    keywords["tolerance"] = [tolerance_of(text) for text in arguments.tolerance]
    for name in ("data", "holdout"):
        given = getattr(arguments, name)
        if given and len(given) == 1:
            given = given[0]
        keywords[name] = given
    if isinstance(keywords["holdout"], str) and re.fullmatch(r"-?\d*\.\d+", keywords["holdout"]):
        keywords["holdout"] = float(keywords["holdout"])
    return keywords


def tolerance_of(text: str) -> Tolerance:
    """Read a `--tolerance`."""
    try:
        metric, threshold = re.split(r"\s*[:=<]\s*", text.strip())
        limit = float(threshold)
    except ValueError:
        raise Problem(
            f"--tolerance: {text!r} is not a metric and a limit", "Write it as in --tolerance=cos:0.01."
        ) from None
    if metric.lower() in ("overlap", "indices"):
        raise Problem(f"--tolerance: {metric} takes more than a limit", "Use pytest_gpt.tune() in Python for it.")
    try:
        return Tolerance(metric, limit)
    except ValueError as error:
        raise Problem(f"--tolerance: {str(error).removeprefix('Tolerance: ')}") from None
