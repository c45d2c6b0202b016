"""`pytest-gpt list`: one row for each pin."""

from __future__ import annotations

from argparse import Namespace

from pytest_gpt.cli import output
from pytest_gpt.cli.project import Project
from pytest_gpt.core.problem import counted
from pytest_gpt.report import listings


def run(arguments: Namespace) -> int:
    project = Project.of(arguments)
    contents, name = project.contents(), project.store.name
    pins = sorted(contents.pins.items(), key=lambda item: (item[1].test, item[1].target))
    document = {
        "pins": [
            {
                "file": name(path),
                **{key: getattr(pin, key) for key in ("test", "target", "route", "loss", "latency_ms", "speedup")},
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
    lines = [
        *(listings.pins([pin for _, pin in pins]) if pins else []),
        *(f"top-k: {a.test} on {a.target}, {counted(len(a.cases), 'answer')}" for a in contents.answers.values()),
        *(f"broken: {problem.headline}" for problem in contents.broken.values()),
    ]
    return output.result(arguments, document, lines or output.explained(project.no_pins()), int(bool(contents.broken)))
