"""A guard's search: its journal, its builders, its sweep and its finals."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, suppress

from filelock import Timeout

from pytest_gpt import __version__
from pytest_gpt.core import files
from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.identity import digest
from pytest_gpt.core.problem import DiskProblem, Problem, counted
from pytest_gpt.core.progress import Progress
from pytest_gpt.core.schema import to_plain
from pytest_gpt.core.trials import LayerLosses
from pytest_gpt.core.verdicts import DID_NOT_RUN, Origin, Verdict
from pytest_gpt.guard import trtexec_cache
from pytest_gpt.guard.advice import FAULTS, as_problem
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.evidence import Evidence
from pytest_gpt.guard.pin_status import PinStatus
from pytest_gpt.guard.settings import Settings
from pytest_gpt.limits.bench import Candidate
from pytest_gpt.measure.bench import Bench
from pytest_gpt.measure.builders import Builders, LocalBuilders
from pytest_gpt.search.finals import Finalist, Finals
from pytest_gpt.search.strategy import Strategy
from pytest_gpt.search.sweep import Sweep, SweepLimits
from pytest_gpt.store.journal import Journal
from pytest_gpt.store.kept import KeptEngines
from pytest_gpt.store.names import folder_name
from pytest_gpt.store.pin import Pin

_RETRAINING = {"model", "data", "holdout"}


class Search(AbstractContextManager["Search"]):
    """It holds its journal's lock until the block ends."""

    def __init__(self, test: str, case: Case, bench: Bench, settings: Settings, progress: Progress) -> None:
        self._test = test
        self._case = case
        self._bench = bench
        self._settings = settings
        self._progress = progress
        self._name = folder_name(test, case.matched.platform.target)
        self._lock = ExitStack()
        self._finished: Journal | None = None

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def run(self, status: PinStatus | None) -> Evidence:
        """The evidence has the winner as its candidate, or else a problem."""
        case, settings, found = self._case, self._settings, Evidence()
        pin = status.pin if status else None
        try:
            strategy = case.strategy(_from_before_a_retraining(status))
            kept = KeptEngines(settings.keep_engines / self._name) if settings.keep_engines else None
            limits = SweepLimits(settings.timeout, settings.budget, case.matched.limits)
            journal = self._journal()
            found += Evidence(warnings=tuple(self._warnings_at_the_start(journal)))
            with self._builders() as builders:
                sweep = Sweep(self._bench, strategy, journal, limits, self._progress, builders, kept)
                sweep.run(pin.built_route if pin else None)
            found += Evidence(notes=tuple(builders.notes), warnings=tuple(builders.warnings))
            if not sweep.cut:
                self._finished = journal
            found += self._on_progress(sweep, strategy)
            return found + self._finals(sweep, strategy, pin)
        except FAULTS as fault:
            return found + Evidence(problem=as_problem(fault))

    def forget_if_decided(self, problem: Problem | None) -> None:
        """The journal outlives a sweep that was interrupted or cut, and a guard that came to no verdict."""
        undecided = isinstance(problem, DiskProblem) or (problem and problem.verdict is Verdict.INCONCLUSIVE)
        if self._finished and not undecided:
            self._finished.discard()

    def _journal(self) -> Journal:
        settings = self._settings
        folder = self._case.workload.paths.scratch / self._name
        if settings.journals:
            with suppress(Timeout):  # Another run is sweeping this very test.
                self._lock.enter_context(files.machine_lock(str(settings.journals / self._name)).acquire(timeout=0))
                folder = settings.journals / self._name
        references = [archive.path.name for archive in self._bench.references.archives]
        key = digest([__version__, to_plain(self._case.matched), references, str(settings.keep_engines)])
        return Journal(folder, key)

    def _warnings_at_the_start(self, journal: Journal) -> Iterator[str]:
        if journal.damage:
            yield journal.damage
        if self._settings.scheduler and not self._case.workload.judges_raw_outputs:
            yield f"run= stays on this machine, so {Placeholder.SCHEDULER} was not used"

    def _builders(self) -> AbstractContextManager[Builders]:
        settings = self._settings
        if settings.scheduler and self._case.workload.judges_raw_outputs:
            from pytest_gpt.measure.cluster import connect

            return connect(settings.scheduler, self._bench, settings.timeout)
        return closing(LocalBuilders(self._bench, hurried=settings.budget is not None))

    def _on_progress(self, sweep: Sweep, strategy: Strategy) -> Evidence:
        settings, found = self._settings, Evidence()
        if sweep.resumed:
            found += Evidence(
                notes=(f"resumed an earlier sweep; {counted(sweep.resumed, 'route')} came from its journal",)
            )
        if sweep.cut:
            planned = f"{len(sweep.planned)} or more" if strategy.adaptive else len(sweep.planned)
            warning = f"{Placeholder.BUDGET} cut the search after {len(sweep.rows)} of {planned} routes"
            if settings.journals:
                flags = f"{Placeholder.SEARCH} {Placeholder.UPDATE}" if settings.mode.pins else Placeholder.SEARCH
                warning += f"; the next search goes on from there ({flags})"
            found += Evidence(warnings=(warning,))
        return found

    def _finals(self, sweep: Sweep, strategy: Strategy, pin: Pin | None) -> Evidence:
        case, cache = self._case, self._settings.tuning_cache
        if len(sweep.rows) > 1:
            self._progress.say("confirming the winner")
        finals = Finals(sweep, pin.built_route if pin else None, case.max_regression)
        try:
            winner = finals.winner()
            found = self._on_winner(winner, sweep, strategy, pin, finals.warnings)
        except FAULTS as fault:
            found = Evidence(problem=as_problem(fault))
        try:
            if cache:
                trtexec_cache.export(sweep, case, cache / f"{self._name}.jsonl", self._test)
        except FAULTS as fault:
            found = Evidence(problem=as_problem(fault))
        return found + Evidence(trials=tuple(sweep.trials()))

    def _on_winner(
        self, winner: Finalist, sweep: Sweep, strategy: Strategy, pin: Pin | None, warnings: list[str]
    ) -> Evidence:
        route = winner.row.route
        engine = sweep.engine(winner.row).copied_to(self._case.workload.paths.scratch)  # The journal is about to go.
        reasons, losses = strategy.reasons(route), strategy.layer_losses(route)
        if pin and route == pin.built_route and not (losses and losses.dearest_first):
            losses = pin.layer_losses or losses
        candidate = Candidate(
            str(route), engine, Origin.SEARCHED, winner.speedup, winner.note, reasons, sweep.cut, layer_losses=losses
        )
        return Evidence(candidate=candidate, notes=tuple(reasons), warnings=tuple(warnings)) + _on_dropped_routes(sweep)


def _from_before_a_retraining(status: PinStatus | None) -> LayerLosses | None:
    """What the pin's search learnt still helps, if only the weights and the samples are new."""
    if status and "model" in status.changes and status.changes.keys() <= _RETRAINING and not status.pin.cut:
        return status.pin.layer_losses
    return None


def _on_dropped_routes(sweep: Sweep) -> Evidence:
    found = Evidence()
    if sweep.held_back:
        found += Evidence(notes=(f"{counted(sweep.held_back, 'engine')} passed on data and failed the holdout",))
    broken = [row for row in sweep.in_order() if row.status in DID_NOT_RUN]
    if broken:
        first = broken[0]
        warning = f"{counted(len(broken), 'route')} did not run; {first.route.label}: {first.message}"
        if first.status is Verdict.TIMEOUT:
            warning += f" ({Placeholder.TIMEOUT})"
        found += Evidence(warnings=(warning,))
    return found
