"""Whether a pin still stands for its guard, told without building or checking an engine."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from pytest_gpt.backends import registry
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.data.paths import Paths
from pytest_gpt.guard import case as cases
from pytest_gpt.guard import supplied
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.declaration import Declaration
from pytest_gpt.guard.pin_status import PinStatus
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.guard.settings import Settings
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import PinStore
from pytest_gpt.store.scratch import Scratch


def why_stale(pin: Pin, keywords: Mapping[str, object], base: Path, settings: Settings, receipt: str) -> str | None:
    """Raises a Problem if the guard cannot be read here. `receipt` is that of the test's latest run, if it passed."""
    assert settings.pins is not None
    declared = Declaration.of(keywords)
    platform = pin.matched.platform
    store = PinStore(settings.pins, settings.root, settings.store)
    with ExitStack() as stack:
        runtimes = stack.enter_context(closing(Runtimes(replace(settings, backend=platform.backend))))
        paths = Paths(base, settings.root, stack.enter_context(closing(Scratch())).path)

        def read(declared: Declaration) -> Case:
            worker, own = supplied.resolve_parts(declared.by_part(), declared["backend"], paths, runtimes)
            return cases.prepare(declared, paths, worker, own, pin, settings.max_routes, runtimes, stack, store)

        if _runs_here(pin.target, declared, runtimes):
            case = read(declared)
        else:
            # What belongs to the other machine is taken on the pin's word. Models, samples and limits are compared.
            case = read(_without_a_backend(declared, pin.target))
            was = pin.matched
            matched = replace(
                case.matched, platform=platform, routes=was.routes, groups=was.groups, plugins=was.plugins
            )
            case = replace(case, matched=matched)
        status = PinStatus.of(pin, case, store, settings.stale_on, stack)
        if status.stale:
            return status.staleness
        if status.engine and case.has_other_engines_than(status.engine):
            checked_last = receipt and receipt == case.receipt(status.engine)
            if not checked_last:
                return "engine= now gives other bytes than the pinned ones"
        return None


def _runs_here(target: str, declared: Declaration, runtimes: Runtimes) -> bool:
    try:
        return runtimes.choose(declared["backend"]).describe().device.platform.target == target
    except Problem as problem:
        if problem.verdict is Verdict.INVALID:
            raise
        return False


def _without_a_backend(declared: Declaration, target: str) -> Declaration:
    """The same models, samples and limits, on the runtime that is always there."""
    parts = declared.by_part()
    if any(part.engine is not None for part in parts.values()):
        raise Problem(f"its engine= can be read only on {target}")
    keywords = {**declared.keywords, "backend": registry.REFERENCE, "routes": None, "groups": None, "plugins": None}
    if declared["parts"] is not None:
        keywords["parts"] = {name: replace(part, routes=None, groups=None) for name, part in parts.items()}
    return Declaration(keywords)
