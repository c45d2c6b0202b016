"""The candidates that need no search: the pinned route built again, and the user's own engine."""

from __future__ import annotations

from dataclasses import replace

from pytest_gpt.core import routes
from pytest_gpt.core.advice import Action, Step
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.routes import SUPPLIED_ROUTE, Route, route_label
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import Origin, Verdict
from pytest_gpt.guard import trtexec_cache
from pytest_gpt.guard.advice import SEARCH_AGAIN
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.evidence import Evidence
from pytest_gpt.guard.pin_status import PinStatus
from pytest_gpt.guard.settings import Import
from pytest_gpt.limits.accuracy.limit import result_of
from pytest_gpt.limits.bench import Candidate
from pytest_gpt.measure.bench import Bench
from pytest_gpt.search.sweep import judged
from pytest_gpt.store.journal import Measurement
from pytest_gpt.worker.client import WorkerError
from pytest_gpt.workloads.supplied_engine import SuppliedEngine

_SEARCH_TODAYS = Step("Search today's routes:", Action.UPDATE)
_LOADS_FOR_A_SPEEDUP = 3


def rebuilt(case: Case, bench: Bench, status: PinStatus, will_be_pinned: bool) -> Evidence:
    """The pinned route, from today's model, with the pinned recipe."""
    pin, scratch = status.pin, case.workload.paths.scratch
    if status.engine:
        status.engine.share_caches(scratch)
    if pin.matched.supplied:
        headline = "the pinned engine was given as engine=, so there is no route to build again"
        raise Problem(headline, _SEARCH_TODAYS, verdict=Verdict.STALE)
    try:
        route = Route.parse(pin.route)
        if will_be_pinned and not case.space.allows(route):
            headline = f"routes= no longer allows the pinned route {route_label(pin.route)}"
            raise Problem(headline, _SEARCH_TODAYS, verdict=Verdict.STALE)
        case.check_route({**pin.recipe, **route})
        engine = bench.build({**pin.recipe, **route}, scratch)
    except routes.BadRoute as problem:
        raise _cannot_be_built(pin.route, problem.fault, Verdict.STALE) from None
    except WorkerError as fault:
        raise _cannot_be_built(pin.route, str(fault), fault.status) from None
    candidate = Candidate(pin.route, engine, Origin.REBUILT, reasons=pin.reasons, cut=pin.cut)
    return Evidence(candidate=replace(candidate, layer_losses=pin.layer_losses))


def _cannot_be_built(route: str, why: str, verdict: Verdict) -> Problem:
    details = [("route", route_label(route))]
    return Problem(f"the pinned route can no longer be built: {why}", SEARCH_AGAIN, verdict=verdict, details=details)


def supplied(case: Case, status: PinStatus | None, imported: Import | None) -> Evidence:
    """The engines of `engine=`, or the one that is `imported` from a tuning cache."""
    if imported:
        return _imported(case, imported)
    for part, own in case.own_engines.items():
        own.check_fit(case.workload, case.worker, part)
    own = SuppliedEngine.joined(case.own_engines)
    if case.supplied or status is None or status.engine is None:
        return Evidence(candidate=Candidate(SUPPLIED_ROUTE, own.engine, Origin.SUPPLIED, label=own.name))
    # Only some parts are the user's. The others stay as they were pinned.
    pin, engine = status.pin, Engine.joined({**status.engine.split(), **own.engine.split()})
    return Evidence(candidate=Candidate(pin.route, engine, Origin.SUPPLIED, reasons=pin.reasons, label=own.name))


def _imported(case: Case, source: Import) -> Evidence:
    if case.matched.parts:
        raise Problem("a tuning cache has one engine, and this guard has parts", "Give it as Part(engine=).")
    own, route, trials = trtexec_cache.imported(case, case.worker, source)
    note = f"imported from {source.cache.name} and {own.name}"
    candidate = Candidate(route, own.engine, Origin.SUPPLIED, note=note, label=own.name)
    return Evidence(candidate=candidate, trials=tuple(trials))


def against_default(
    case: Case, bench: Bench, candidate: Candidate, found: Evidence
) -> tuple[Candidate, tuple[Trial, ...]]:
    """A candidate that has passed, with its speed-up over today's default route; and the trials, with both in them."""
    speedup, default = _race_the_default(case, bench, candidate.engine)
    figures, notes = found.figures(), "; ".join(candidate.engine.notes)
    trials = {trial.route: trial for trial in found.trials}
    if default:
        trials[default.route] = default
    trials[candidate.route] = Trial(candidate.route, Verdict.OK, figures.loss, figures.latency_ms, speedup, notes)
    return replace(candidate, speedup=speedup), tuple(trials.values())


def _race_the_default(case: Case, bench: Bench, engine: Engine) -> tuple[float | None, Trial | None]:
    """The speed-up, if the default route runs; and that route's trial, unless it gives the same engine."""
    workload, route = case.workload, case.strategy().default_route
    for part, source in workload.parts.items():
        if workload.format(source.variant(routes.within(part, route))) is None:
            return None, None
    text = str(route)
    try:
        default = bench.build(route, workload.paths.scratch)
        if default.identity == engine.identity:
            return 1.0, None
        result = result_of(bench.accuracy(default, [workload.data]))
        timer = bench.ranking.paired_timer(engine, default)
        while timer.loads < _LOADS_FOR_A_SPEEDUP:
            timer.run()
    except WorkerError as fault:
        return None, Trial(text, fault.status, message=str(fault))
    except Problem as problem:  # The user's engine needs no export of ours.
        return None, Trial(text, Verdict.CRASHED, message=problem.headline)
    row = judged(Measurement(route, Verdict.OK), result)
    return 1 / timer.total().value, Trial(text, row.status, row.loss, timer.latency_ms(1), 1.0, row.message)
