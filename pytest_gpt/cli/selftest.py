"""`pytest-gpt selftest`: try a backend's precisions, knobs and awkward tensors on this machine, and say what held."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from pytest_gpt.backends import registry
from pytest_gpt.backends.runtime import BackendInfo
from pytest_gpt.cli import output, tiny_models
from pytest_gpt.cli.tryout import Check, Tryout
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.core.routes import REST, KnobValues, Route
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.models.source import ONNX
from pytest_gpt.report.text_table import table
from pytest_gpt.worker.client import Worker, WorkerError

_TIMEOUT = 600
_MOST_NATIVE = 8
"""A runtime's own database can have hundreds of knobs, and each costs a build."""


def run(arguments: Namespace) -> int:
    with closing(Worker(registry.find(arguments.backend), _TIMEOUT)) as worker, closing(Tryout(worker)) as tryout:
        try:
            backend = worker.describe()
        except WorkerError as fault:
            raise Problem(f"{arguments.backend} is not available: {fault}", verdict=Verdict.UNAVAILABLE) from None
        if ONNX not in backend.formats:
            raise Problem(
                f"selftest has only ONNX models, and {backend.name} takes none",
                "Test that backend with pytest_gpt.testing.BackendContract.",
            )
        checks = []
        for check in _checks(backend, tryout):
            print(f"{check.status}: {check.subject}", file=sys.stderr, flush=True)
            checks.append(check)
    platform = backend.device.platform
    counts = Counter(check.status for check in checks)
    lines = [
        "; ".join(fact for fact in (platform.runtime, platform.device, platform.driver) if fact),
        *table([[check.status, check.subject, check.message] for check in checks]),
        f"{counts['ok']} held, {counts['fail']} failed.",
    ]
    failed = counts["fail"] > 0
    return output.result(arguments, {"ok": not failed, "platform": platform, "checks": checks}, lines, failed)


def _checks(backend: BackendInfo, tryout: Tryout) -> Iterator[Check]:
    yield tryout.check("the default route", tiny_models.NETWORK, {})
    for route in [*_precisions(backend), *_knob_routes(backend, native=False)]:
        yield tryout.check(str(Route(route)), tiny_models.NETWORK, route)

    native = sum(knob.native for knob in backend.knobs.values())
    if native:
        yield Check("ok", "the knob database", counted(native, "knob"))
    else:
        yield Check("note", "the knob database", "this runtime has none, so no build route was tried")
    for route in _knob_routes(backend, native=True)[:_MOST_NATIVE]:
        yield tryout.check(f"the build route {Route(route)}", tiny_models.NETWORK, route)

    for subject, model in tiny_models.AWKWARD.items():
        yield tryout.check(subject, model, {})
    # Some runtimes have no such operator.
    yield tryout.check("an output whose shape depends on the data", tiny_models.DATA_DEPENDENT, {}, must_build=False)


def _precisions(backend: BackendInfo) -> list[KnobValues]:
    """The recipes of `routes="auto"`. Where it has fp16, int8 is also tried with the rest in that."""
    routes = list(backend.recipes)
    if {"-precision": "fp16"} in routes and REST in backend.knobs:
        routes.append({"-precision": "int8", REST: "fp16"})
    return routes


def _knob_routes(backend: BackendInfo, native: bool) -> list[KnobValues]:
    """A route for each knob that `routes="auto"` tries."""
    routes: list[KnobValues] = []
    for name, knob in backend.knobs.items():
        if knob.promising and knob.native == native and not name.startswith("-precision"):
            routes.append({**_needed_for(name, backend), name: knob.promising[0]})
    return routes


def _needed_for(name: str, backend: BackendInfo) -> KnobValues:
    """The settings without which a knob has no effect."""
    needed: dict[str, str] = {}
    for other, value in backend.knobs[name].only_with:
        needed |= {**_needed_for(other, backend), other: value}
    return needed
