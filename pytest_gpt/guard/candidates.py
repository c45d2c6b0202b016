"""The engines that we build: by a search, or by the pinned route again. And their speed-up over the default route."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from filelock import Timeout

from pytest_gpt import __version__
from pytest_gpt.core import files, routes
from pytest_gpt.core.advice import Action, Step, Term
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.identity import digest
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.core.routes import route_label
from pytest_gpt.core.schema import to_plain
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import DID_NOT_RUN, Origin, Verdict
from pytest_gpt.gates import accuracy
from pytest_gpt.gates.budget import BudgetGate
from pytest_gpt.gates.determinism import SteadinessGate
from pytest_gpt.gates.gate import Candidate, Gate
from pytest_gpt.guard import trtexec_cache
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.pin_status import PinStatus
from pytest_gpt.guard.record import Remarks
from pytest_gpt.guard.settings import Settings
from pytest_gpt.measure.bench import Bench
from pytest_gpt.measure.builders import Builders, LocalBuilders
from pytest_gpt.search.finals import Finals
from pytest_gpt.search.progress import Progress
from pytest_gpt.search.sweep import Sweep, SweepLimits, judged
from pytest_gpt.store.journal import Journal, Measurement
from pytest_gpt.store.kept import KeptEngines
from pytest_gpt.store.names import folder_name
from pytest_gpt.store.pin import Pin
from pytest_gpt.worker.client import WorkerError
from pytest_gpt.workloads.references import References

SEARCH_AGAIN = Step("Look for another route:", Action.SEARCH)

_RETRAINING = {"model", "data", "holdout"}


@dataclass(frozen=True)
class Candidates:
    test: str
    case: Case
    bench: Bench
    settings: Settings
    progress: Progress
    remarks: Remarks
    steadiness: SteadinessGate
    determinism: Gate | None
    ending: ExitStack
    """Closes when the guard's gates have ended, with the failure if there was one."""

    @property
    def references(self) -> References:
        return self.steadiness.references

    def searched(self, status: PinStatus | None) -> Candidate:
        """The journal outlives a sweep that is interrupted, runs out of time, or ends in an undecided gate."""
        case, settings, pin = self.case, self.settings, status.pin if status else None
        retrained = status is not None and "model" in status.changes and status.changes.keys() <= _RETRAINING
        strategy = case.strategy(pin.layer_losses if pin and retrained and not pin.cut else None)
        name = folder_name(self.test, case.matched.platform.target)
        kept = KeptEngines(settings.keep_engines / name) if settings.keep_engines else None
        limits = SweepLimits(
            settings.timeout, settings.budget, case.matched.footprint, self.determinism, self._budgets()
        )
        pinned_route = pin.built_route if pin else None
        journal = self._journal(name)
        self.remarks.warnings += filter(None, [journal.damage])
        with self._builders() as builders:
            sweep = Sweep(self.bench, self.references, strategy, journal, limits, self.progress, builders, kept)
            sweep.run(pinned_route)
        if not sweep.cut:
            self.ending.enter_context(_discarded_once_decided(journal))
        self._note_progress(sweep, strategy.adaptive)
        finals = Finals(sweep, pinned_route, case.matched.latency.max_regression, self.steadiness)
        try:
            winner = finals.winner()
            engine = winner.engine.copied_to(case.workload.paths.scratch)
        finally:
            self.remarks.trials = sweep.trials()
            if settings.tuning_cache:
                trtexec_cache.export(sweep, case, settings.tuning_cache / f"{name}.jsonl", self.test)
        reasons = strategy.reasons(winner.route)
        self.remarks.notes += reasons
        self.remarks.warnings += finals.warnings
        self._note_dropped(sweep)
        losses = strategy.layer_losses(winner.route)
        if pin and winner.route == pinned_route and not (losses and losses.dearest_first):
            losses = pin.layer_losses or losses
        return replace(winner, engine=engine, reasons=reasons, layer_losses=losses)

    def rebuilt(self, pin: Pin) -> Candidate:
        """The pinned route, from today's model, with the pinned recipe."""
        if pin.built_route is None:
            headline = "the pinned engine was given as engine=, so there is no route to build again"
            raise Problem(headline, Step("Search today's routes:", Action.UPDATE), verdict=Verdict.STALE)
        try:
            route = routes.parse_route(pin.route)
            if self.settings.mode.pins and not self.case.space.allows(route):
                headline = f"routes= no longer allows the pinned route {route_label(pin.route)}"
                raise Problem(headline, Step("Search today's routes:", Action.UPDATE), verdict=Verdict.STALE)
            self.case.check_route({**pin.recipe, **route})
            engine = self.bench.build({**pin.recipe, **route}, self.case.workload.paths.scratch)
            return Candidate(
                pin.route, engine, Origin.REBUILT, reasons=pin.reasons, cut=pin.cut, layer_losses=pin.layer_losses
            )
        except routes.BadRoute as problem:
            why, verdict = problem.fault, Verdict.STALE
        except WorkerError as fault:
            why, verdict = str(fault), fault.status
        details = [("route", route_label(pin.route))]
        raise Problem(f"the pinned route can no longer be built: {why}", SEARCH_AGAIN, verdict=verdict, details=details)

    def against_default(self, engine: Engine) -> tuple[float | None, Trial | None]:
        """An engine's speed-up over today's default route, and that route's trial unless it is the same engine."""
        bench, workload, route = self.bench, self.case.workload, self.case.strategy().default_route
        if any(
            workload.format(one.variant(routes.within(part, route))) is None for part, one in workload.parts.items()
        ):
            return None, None
        text = routes.text_of(route)
        try:
            default = bench.build(route, workload.paths.scratch)
            if default.identity == engine.identity:
                return 1.0, None
            result = accuracy.result_of(bench.accuracy(default, self.references, [workload.data]).summary)
            timer = bench.ranking.paired_timer(engine, default)
            while timer.loads < 3:
                timer.run()
        except WorkerError as fault:
            return None, Trial(text, fault.status, message=str(fault))
        except Problem as problem:  # The user's engine needs no export of ours.
            return None, Trial(text, Verdict.CRASHED, message=problem.headline)
        row = judged(Measurement(text, Verdict.OK), result)
        return 1 / timer.total().value, Trial(text, row.status, row.loss, timer.latency_ms(1), 1.0, row.message)

    def _budgets(self) -> list[Gate]:
        matched = self.case.matched
        unranked = [*matched.latencies, *([matched.latency] if matched.throughput else [])]
        return [BudgetGate(latency, for_a_pin=False) for latency in unranked if latency.budget_ms]

    def _journal(self, name: str) -> Journal:
        scratch, settings = self.case.workload.paths.scratch, self.settings
        folder = scratch / name
        if settings.journals:
            try:
                self.ending.enter_context(files.machine_lock(str(settings.journals / name)).acquire(timeout=0))
                folder = settings.journals / name
            except Timeout:  # Another run is sweeping this very test.
                pass
        references = [archive.path.name for archive in self.references.archives]
        return Journal(
            folder, digest([__version__, to_plain(self.case.matched), references, str(settings.keep_engines)])
        )

    def _builders(self) -> AbstractContextManager[Builders]:
        settings = self.settings
        if settings.scheduler and self.case.matched.run:
            self.remarks.warnings.append(f"run= stays on this machine, so {Term.SCHEDULER} was not used")
        elif settings.scheduler:
            from pytest_gpt.measure.cluster import connect

            return connect(settings.scheduler, self.bench, self.references, settings.timeout, self.remarks)
        return closing(LocalBuilders(self.bench, hurried=settings.budget is not None))

    def _note_progress(self, sweep: Sweep, adaptive: bool) -> None:
        if sweep.resumed:
            resumed = counted(sweep.resumed, "route")
            self.remarks.notes.append(f"resumed an earlier sweep; {resumed} came from its journal")
        if sweep.cut:
            planned = f"{len(sweep.planned)} or more" if adaptive else len(sweep.planned)
            flags = f"{Term.SEARCH} {Term.UPDATE}" if self.settings.mode.pins else Term.SEARCH
            later = f"; the next search goes on from there ({flags})" if self.settings.journals else ""
            self.remarks.warnings.append(
                f"{Term.BUDGET} cut the search after {len(sweep.rows)} of {planned} routes{later}"
            )
        if len(sweep.rows) > 1:
            self.progress.say("confirming the winner")

    def _note_dropped(self, sweep: Sweep) -> None:
        if sweep.held_back:
            self.remarks.notes.append(f"{counted(sweep.held_back, 'engine')} passed on data and failed the holdout")
        if broken := [row for row in sweep.in_order() if row.status in DID_NOT_RUN]:
            first = broken[0]
            limit = f" ({Term.TIMEOUT})" if first.status is Verdict.TIMEOUT else ""
            self.remarks.warnings.append(
                f"{counted(len(broken), 'route')} did not run; {route_label(first.route)}: {first.message}{limit}"
            )


@contextmanager
def _discarded_once_decided(journal: Journal) -> Iterator[None]:
    try:
        yield
    except (Problem, WorkerError) as failure:
        if not (isinstance(failure, Problem) and failure.verdict is Verdict.INCONCLUSIVE):
            journal.discard()
        raise
    journal.discard()
