"""To and from trtexec's tuner: its winner as a candidate for a pin, and our sweep as its tuning cache."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from pytest_gpt.backends.protocol import GraphBackend, TunerFlags
from pytest_gpt.core import files
from pytest_gpt.core.advice import Action, Placeholder, Step
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.routes import KnobValues, Route
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import DID_NOT_RUN
from pytest_gpt.guard import supplied
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.settings import Import
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.tolerance import Tolerance
from pytest_gpt.search.sweep import Sweep
from pytest_gpt.store import tuning_cache
from pytest_gpt.store.tuning_cache import CacheRow
from pytest_gpt.worker.client import Worker
from pytest_gpt.workloads.supplied_engine import SuppliedEngine


def imported(case: Case, worker: Worker, source: Import) -> tuple[SuppliedEngine, str, list[Trial]]:
    """The cache's saved engine, which fits the workload; its route; and the cache's other rows as trials."""
    if case.supplied:
        raise Problem(
            "this guard has an engine= of its own", Step("Give that trtexec's file, and pin it:", Action.UPDATE)
        )
    cache = tuning_cache.read(source.cache, source.cache.name)
    if cache.partition is not None:
        raise Problem(
            f"{source.cache.name} is Torch-TensorRT's cache of one subgraph, and a pin holds a whole model's engine",
            f"Give its expression as routes= and run pytest {Placeholder.UPDATE}.",
        )
    winner = cache.winner
    if winner is None:
        raise Problem(f"no route passed in {source.cache.name}", "See its rows with: pytest-gpt show CACHE")
    kind = worker.backend.load()
    ours = kind if issubclass(kind, GraphBackend) else GraphBackend
    flags = ours.tuner_flags(cache.argv) if cache.argv else TunerFlags()
    route = _route(case, Route.parse(winner.route), flags, cache.expression)
    saved = source.engine or _saved_engine(source.cache, cache.engine)
    files.require_file(saved, saved.name, "engine")
    paths = case.workload.paths
    suffix = case.backend.suffixes[0] if case.backend.suffixes else saved.suffix
    copy = Path(shutil.copyfile(saved, paths.scratch / f"imported{suffix}"))

    def checked(route: Route) -> SuppliedEngine:
        engine = supplied.copy_in([copy, *ours.run_settings(route, paths.scratch)], saved.name, worker, paths)
        engine.check_fit(case.workload, worker, "")
        return engine

    try:
        engine = checked(route)
    except Problem:
        plain = _route(case, Route.parse(winner.route), replace(flags, timed=flags.fallback), cache.expression)
        if plain == route:
            raise
        route = plain
        engine = checked(route)
    if flags.unknown:
        note = f"trtexec built it with {' '.join(flags.unknown)}, for which there is no knob; a replay builds without"
        engine = replace(engine, engine=replace(engine.engine, notes=[note]))
    others = {row.route: row for row in cache.rows if row.route != winner.route}
    trials = []
    for row in others.values():
        message = "from the tuning cache"
        if row.message:
            message += f"; {row.message}"
        trials.append(Trial(row.route, row.status, None, row.ms, None, message))
    return engine, str(route), trials


def _route(case: Case, winner: KnobValues, flags: TunerFlags, expression: str) -> Route:
    """The winner with the tuner's flags, as the guard's own search would spell it."""
    knobs = case.knobs
    space = case.space
    case.check_route({**flags.built, **winner})
    built = {name: value for name, value in flags.built.items() if knobs[name].meaning(value) != knobs[name].default}
    given = {**built, **winner}
    route = {}
    for term in space.terms:
        knob = knobs[term.knob]
        spellings = {knob.meaning(value): value for value in (space.baseline[term.knob], *term.values)}
        if term.knob in given:
            route[term.knob] = spellings.get(knob.meaning(given[term.knob]), given[term.knob])
        elif term.knob in flags.timed:
            route[term.knob] = spellings.get(flags.timed[term.knob], term.values[0])
        elif knob.meaning(space.baseline[term.knob]) == knob.default:
            route[term.knob] = space.baseline[term.knob]
    route = route | {name: value for name, value in given.items() if name not in route}
    if space.auto:
        route = {**flags.timed, **route}
    if not space.allows(route):
        needed = " ".join([expression, *(f"{name}={value}" for name, value in built.items() if name not in winner)])
        raise Problem(
            f"the marker's routes= do not include the winner {Route(given)!s}, so the next search would lose it",
            f"Give the marker routes={needed!r}.",
        )
    return Route(route)


def _saved_engine(cache: Path, recorded: str | None) -> Path:
    """Beside the cache if it is there, since the two have often been copied from another machine together."""
    if recorded is None:
        raise Problem(f"{cache.name} names no saved engine", "Give the file from trtexec --saveEngine with --engine.")
    beside = cache.with_name(PureWindowsPath(recorded).name or cache.name)
    if beside.is_file() and beside != cache:
        return beside
    return cache.parent / recorded


def export(sweep: Sweep, case: Case, path: Path, test: str) -> None:
    # A score's loss is its drop. The tuner knows no such metric, so it goes by its name like any function.
    scores = [Rule(Tolerance(score.metric, score.max_drop or 0), ()) for score in case.workload.scores]
    rule = [*case.workload.rules, *scores][0]
    tolerance = rule.tolerance
    rows = sweep.in_order()
    tuning_cache.write(
        path,
        [CacheRow(str(r.route), r.status in DID_NOT_RUN, r.message, r.losses, sweep.paired_ms(r)) for r in rows],
        metric=rule.metric,
        parameters={
            "atol": 1e-5 if tolerance.atol is None else tolerance.atol,
            "rtol": 1e-5 if tolerance.rtol is None else tolerance.rtol,
            "epsilon": tolerance.threshold,
        },
        search=case.matched.search,
        expression=case.matched.routes,
        default_route=str(Route({name: knob.default for name, knob in case.knobs.items() if knob.native})),
        argv=["pytest", test],
    )
