"""`pytest-gpt export`: the pinned bytes, and what they were checked against."""

from __future__ import annotations

import os
import tempfile
from argparse import Namespace
from pathlib import Path

from pytest_gpt.cli import output
from pytest_gpt.cli.models import ModelFiles
from pytest_gpt.cli.project import Project
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.record import route_label
from pytest_gpt.store import files
from pytest_gpt.store.pin import encode


def run(arguments: Namespace) -> int:
    folder = Path(os.path.realpath(arguments.folder))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Problem(f"{arguments.folder} is in use, and was left as it is", "Name a new or empty folder.")
    project = Project.of(arguments)
    pin = project.choose(arguments.pin, arguments.target)
    first, *others = project.store.engine(pin)
    # The engine refers to its other files by name.
    sources = {f"engine{first.suffix}": first, **{path.name: path for path in others}}

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as name:
        partial = Path(name)
        for file, source in sources.items():
            files.copy(source, partial / file)
        (partial / "pin.json").write_bytes(encode(pin))
        sums = {file: files.sha256(partial / file) for file in [*sources, "pin.json"]}
        if any(sums[file] != source.stem for file, source in sources.items()):
            raise Problem("the engine changed while it was copied", "Check it:  pytest-gpt verify", verdict="error")
        (partial / "SHA256SUMS").write_bytes("".join(f"{digest}  {file}\n" for file, digest in sums.items()).encode())
        for file in [*sums, "SHA256SUMS"]:
            (partial / file).replace(folder / file)

    platform = pin.matched.platform
    lines = [
        f"Exported {pin.test} to {arguments.folder}: {', '.join(sums)}, SHA256SUMS.",
        f"It was checked with {platform.runtime} on {platform.device}, from the route {route_label(pin.route)}",
    ]
    if "-ort:" in pin.route or "-cuda:" in pin.route:
        lines.append("Apply the route's -ort: or -cuda: settings where you load it; the runtime does not by itself.")
    warnings = list(ModelFiles(project.store.root).changed(pin))
    lines += [
        *(f"Warning: {text}." for text in warnings),
        "No test was run. To see that the pin is fresh, run:  pytest",
    ]
    document = {"folder": str(arguments.folder), "files": sums, "pin": pin, "warnings": warnings}
    return output.result(arguments, document, lines)
