"""The one path of pytest, the library and the command: from keywords to a case, through its phases, to a result."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import cast

from pytest_gpt.backends import registry
from pytest_gpt.backends.machine import has_device_of
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.core.progress import Progress
from pytest_gpt.core.routes import Route
from pytest_gpt.core.verdicts import NOTHING_CHECKED, Verdict
from pytest_gpt.data.paths import Paths
from pytest_gpt.guard import advice, confidence, modes, supplied
from pytest_gpt.guard import case as cases
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.declaration import Declaration
from pytest_gpt.guard.evidence import Evidence
from pytest_gpt.guard.explaining import Explainer
from pytest_gpt.guard.held_export import HeldExport
from pytest_gpt.guard.phases import Ending, Phases
from pytest_gpt.guard.pin_status import pin_of_renamed
from pytest_gpt.guard.result import GuardResult
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.guard.settings import Settings
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import PinStore
from pytest_gpt.store.scratch import Scratch
from pytest_gpt.worker.client import Worker
from pytest_gpt.workloads.supplied_engine import SuppliedEngine


class Guard:
    def __init__(self, test: str, settings: Settings, runtimes: Runtimes, progress: Progress, stack: ExitStack) -> None:
        """The files of its result last until `stack` closes."""
        self._test = test
        self._settings = settings
        self._runtimes = runtimes
        self._progress = progress
        self._stack = stack
        self._store = PinStore(settings.pins, settings.root, settings.store) if settings.pins else None

    def run(self, keywords: Mapping[str, object], base: Path, export: HeldExport | None = None) -> GuardResult:
        """Whatever goes wrong is in the result. It writes no pin. Relative paths start at `base`.

        With an `export`, the keywords are that one's, and its limits apply.
        """
        with _without_warnings():
            try:
                case, ending = self._run(keywords, base, export)
                return self._conclude(case, ending, supplied=keywords.get("engine") is not None)
            finally:
                self._progress.end()

    def _run(self, keywords: Mapping[str, object], base: Path, export: HeldExport | None) -> tuple[Case | None, Ending]:
        """There is no case if the declaration could not be read."""
        settings, case, found = self._settings, None, Evidence()
        try:
            declared = Declaration.of(keywords)
            paths = self._paths(base)
            worker, own_engines = self._start_backend(declared, paths)
            worker.progress = self._progress
            platform, pin = worker.describe().device.platform, None
            found += Evidence(platform=platform)
            if self._store and settings.mode is not modes.DRY_RUN:
                found += Evidence(pin_name=self._store.name_of(self._test, platform.target))
                pin = self._store.read(self._test, platform.target)
            if export:
                pin = export.pin
            with worker.released_after():
                read = partial(self._read, declared, worker, own_engines)
                case = read(paths, pin, export)
                if export:
                    case = export.holding(case)
                    return case, self._phases(case).of_an_export().after(found)
                confidence.require_a_holdout(case.workload, case.strategy)
                if settings.mode is modes.DRY_RUN:
                    return case, Ending(found + _plan(case))
                if pin is None and self._store and settings.mode is not modes.CHECK:  # A plain check does not guess.
                    pin = pin_of_renamed(self._test, case.matched, self._store, settings.is_uncollected)
                    if pin:
                        note = f"held to the pin of {pin.test}, which is gone; an update moves that pin here"
                        found += Evidence(notes=(note,))
                    if pin and pin.matched.data.rows:  # Its rows must go into the calls that it knows.
                        case = read(self._paths(base), pin, None)
                return case, self._phases(case).against(pin).after(found)
        except advice.FAULTS as fault:
            return case, Ending(found + Evidence(problem=advice.as_problem(fault)))

    def _start_backend(self, declared: Declaration, paths: Paths) -> tuple[Worker, dict[str, SuppliedEngine]]:
        """A backend that cannot start skips the guard, unless that would leave a pin for this machine unchecked."""
        targets = self._store.targets(self._test) if self._store else []
        try:
            worker, own = supplied.resolve_parts(declared.by_part(), declared["backend"], paths, self._runtimes)
            if self._runtimes.wanted(declared["backend"]) == "auto" and not own:
                # `auto` falls back to the CPU in silence, also where the GPU is there and its runtime is broken.
                preferred = registry.AUTO[0]
                if any(target.startswith(f"{preferred}-") and has_device_of(target) for target in targets):
                    self._runtimes.choose(preferred)
            return worker, own
        except Problem as problem:
            if problem.verdict is Verdict.SKIPPED:
                here = [target for target in targets if has_device_of(target)]
                if here:
                    raise advice.backend_is_missing(problem, here) from None
            raise

    def _read(
        self,
        declared: Declaration,
        worker: Worker,
        own_engines: dict[str, SuppliedEngine],
        paths: Paths,
        pin: Pin | None,
        export: HeldExport | None,
    ) -> Case:
        # The samples of a guard with a score had labels, and an export's may still have them.
        labelled = export is not None and bool(export.pin.matched.accuracy.scores)
        store = None if export else self._store
        most = self._settings.max_routes
        return cases.prepare(
            declared, paths, worker, own_engines, pin, most, self._runtimes, self._stack, store, labelled
        )

    def _paths(self, base: Path) -> Paths:
        """With a new scratch folder."""
        return Paths(base, self._settings.root, self._stack.enter_context(closing(Scratch())).path)

    def _phases(self, case: Case) -> Phases:
        return Phases(self._test, case, self._settings, self._store, self._runtimes, self._progress, self._stack)

    def _conclude(self, case: Case | None, ending: Ending, supplied: bool) -> GuardResult:
        """Choose the advice, derive the record, and explain it if that was asked for."""
        settings, evidence, winner = self._settings, ending.evidence, ending.winner
        if case:
            pinning = winner is not None and winner.pending is not None
            evidence += evidence.on_creep(case.max_regression, pinning) + evidence.on_drift()
        problem = evidence.objection
        if problem and not settings.skip_undecided:
            winner = None
        if problem and not winner:
            problem = advice.fitted(problem, evidence, case.workload if case else None, supplied)
        record = evidence.record(self._test, settings.mode.name, problem, stopped=not winner)
        result = GuardResult(record, problem, winner)

        wanted = record.outcome in settings.explain
        if case:
            explainer = Explainer(case, evidence, record.verdict)
            result = replace(result, explain=cache(_without_warnings()(explainer.explain)))
            offer = None if wanted or winner else explainer.offer(settings.mode)
            if problem and offer:
                result = replace(result, problem=problem.but(steps=[offer, *problem.steps]))
        if wanted and record.verdict not in NOTHING_CHECKED:
            result = replace(result, record=replace(record, explanation=result.explain()))
        return result


def _plan(case: Case) -> Evidence:
    """What a dry run finds."""
    case.check_groups()
    if case.supplied:
        routes: list[Route] = []
        notes = ["engine= is given, so there is nothing to search"]
    else:
        routes, notes = case.strategy().plan()
    problem = Problem(f"{counted(len(routes), 'route')} listed", verdict=Verdict.DRY_RUN)
    return Evidence(problem=problem, planned=tuple(map(str, routes)), notes=tuple(notes))


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Exporters warn freely, and a filter that makes errors of that must not change a verdict.

    `catch_warnings` would leave the wrong filters behind where two threads overlap.
    """
    warnings.filterwarnings("ignore", f"(?#{uuid.uuid4()})")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        with suppress(ValueError):
            cast(list[object], warnings.filters).remove(ours)
