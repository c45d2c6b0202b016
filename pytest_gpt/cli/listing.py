"""`pytest-gpt list`: one row for each pin."""

from __future__ import annotations

from argparse import Namespace

from pytest_gpt.cli import output
from pytest_gpt.cli.project import Project
from pytest_gpt.core.problem import counted
from pytest_gpt.report import listings


def run(arguments: Namespace) -> int:
    project = Project.of(arguments)
    contents = project.contents()
    name = project.store.name
    pins = sorted(contents.pins.items(), key=lambda item: (item[1].test, item[1].target))
    document = {
        "pins": [
            {
                "file": name(path),
                **{key: getattr(pin, key) for key in ("test", "target", "route", "loss", "latency_ms", "speedup")},
                "served_ms": pin.served_ms,
                "versus": pin.versus,
                "runtime": pin.matched.platform.runtime,
                "engine": pin.engine,
                "in_store": pin.in_store,
            }
            for path, pin in pins
        ],
        "topk": [
            {"file": name(path), "test": pinned.test, "target": pinned.target, "cases": len(pinned.cases)}
            for path, pinned in contents.answers.items()
        ],
        "broken": [{"file": name(path), "message": problem.headline} for path, problem in contents.broken.items()],
    }
    lines: list[str] = []
    if pins:
        lines += listings.pins([pin for _, pin in pins])
    for pinned in contents.answers.values():
        lines.append(f"top-k: {pinned.test} on {pinned.target}, {counted(len(pinned.cases), 'answer')}")
    lines += [f"broken: {problem.headline}" for problem in contents.broken.values()]
    if not lines:
        lines = output.explained(project.no_pins())
    return output.result(arguments, document, lines, failed=bool(contents.broken))
