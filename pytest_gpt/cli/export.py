"""`pytest-gpt export`: the pinned bytes, and what they were checked against."""

from __future__ import annotations

import shlex
from argparse import Namespace

from pytest_gpt.cli import output
from pytest_gpt.cli.project import Project
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.routes import route_label
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.hooks import freshness
from pytest_gpt.serving.exportable import Exportable
from pytest_gpt.serving.triton import repository
from pytest_gpt.store import export
from pytest_gpt.store.pin import Pin


def run(arguments: Namespace) -> int:
    export.require_unused(arguments.folder)
    project = Project.of(arguments)
    pin = project.choose(arguments.pin, arguments.target)
    exportable = Exportable(pin, project.store.engine(pin), project.store.assets(pin))
    warnings = []
    if arguments.allow_stale:
        warnings.append("the pin was not compared with its guard, so this engine may be of an earlier model")
    else:
        _require_fresh(pin, project, arguments.trt_store)
    platform = pin.matched.platform
    checked = f"It was checked with {platform.runtime} on {platform.device}, from the route {route_label(pin.route)}"
    document: dict[str, object] = {"folder": str(arguments.folder)}
    if arguments.layout == "triton":
        models = repository.write(arguments.folder, exportable)
        document["models"] = models
        lines = [
            f"Exported {pin.test} to {arguments.folder}, as a model repository.",
            checked,
            *repository.lines(arguments.folder, pin, models),
        ]
    else:
        sums = exportable.write(arguments.folder)
        document["files"] = sums
        lines = [
            f"Exported {pin.test} to {arguments.folder}: {', '.join(sums)}, SHA256SUMS.",
            checked,
            f"Open it with pytest_gpt.load({str(arguments.folder)!r}), which applies the route's settings.",
        ]
    lines += [f"Warning: {text}." for text in warnings]
    document |= {"pin": pin, "warnings": warnings}
    return output.result(arguments, document, lines)


def _require_fresh(pin: Pin, project: Project, store_url: str | None) -> None:
    """Have pytest compare the pin with its guard as that is today, and raise a Problem if it objects."""
    store = project.store
    options = [*project.options, f"--rootdir={store.root}", f"--trt-pins={store.folder}"]
    if store_url:
        options.append(f"--trt-store={store_url}")
    objection = freshness.objection(pin, store.root, options)
    if objection:
        raise Problem(
            f"nothing was exported, since the pin of {pin.test} {objection}",
            f"Pin what you mean to ship:  {shlex.join(['pytest', pin.test, '--trt-update'])}",
            "To ship the pinned bytes all the same, add --allow-stale.",
            verdict=Verdict.STALE,
        )
