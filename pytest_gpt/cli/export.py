"""`pytest-gpt export`: the pinned bytes, and what they were checked against."""

from __future__ import annotations

from argparse import Namespace

from pytest_gpt.cli import output
from pytest_gpt.cli.models import ModelFiles
from pytest_gpt.cli.project import Project
from pytest_gpt.core.record import route_label
from pytest_gpt.store import export


def run(arguments: Namespace) -> int:
    export.require_unused(arguments.folder)
    project = Project.of(arguments)
    pin = project.choose(arguments.pin, arguments.target)
    sums = export.write(arguments.folder, pin, project.store.engine(pin))
    platform, warnings = pin.matched.platform, list(ModelFiles(project.store.root).changed(pin))
    if pin.matched.supplied:
        warnings.append(
            "these are the pinned bytes; pytest checks today's engine=, which may differ until --trt-update"
        )
    lines = [
        f"Exported {pin.test} to {arguments.folder}: {', '.join(sums)}, SHA256SUMS.",
        f"It was checked with {platform.runtime} on {platform.device}, from the route {route_label(pin.route)}",
        f"Open it with pytest_gpt.load({str(arguments.folder)!r}), which applies the route's settings.",
        *(f"Warning: {text}." for text in warnings),
        "No test was run. To see that the pin is fresh, run:  pytest",
    ]
    document = {"folder": str(arguments.folder), "files": sums, "pin": pin, "warnings": warnings}
    return output.result(arguments, document, lines)
