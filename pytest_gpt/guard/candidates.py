"""The two ways to a new engine: a search, or the pinned route built again."""

from __future__ import annotations

import dataclasses
import shutil
from contextlib import AbstractContextManager, ExitStack, closing

from filelock import Timeout

from pytest_gpt import __version__
from pytest_gpt.backends.protocol import Engine
from pytest_gpt.core import routes
from pytest_gpt.core.identity import digest
from pytest_gpt.core.problem import Problem, Step, counted
from pytest_gpt.core.record import Record, Trial, route_label
from pytest_gpt.core.schema import to_plain
from pytest_gpt.guard import exchange
from pytest_gpt.guard.auto import AutoSearch
from pytest_gpt.guard.bench import UNSTEADY, Bench
from pytest_gpt.guard.builders import Builders, LocalBuilders
from pytest_gpt.guard.case import check_terms
from pytest_gpt.guard.progress import Progress
from pytest_gpt.guard.references import References
from pytest_gpt.guard.selection import Choice, select
from pytest_gpt.guard.settings import Settings
from pytest_gpt.guard.sweep import Sweep, judged
from pytest_gpt.guard.worker.client import Fault
from pytest_gpt.store import files
from pytest_gpt.store.journal import Journal, Row
from pytest_gpt.store.kept import KeptEngines
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import folder_name

SEARCH_AGAIN = Step("Look for another route:", "--trt-tune")


def search(
    bench: Bench, references: References, settings: Settings, progress: Progress, record: Record, pin: Pin | None
) -> Choice:
    """Sweep and select. The journal outlives an interrupted sweep, and one that the budget cut."""
    case = bench.case
    name = folder_name(record.test, case.matched.platform.target)
    kept = KeptEngines(settings.keep_engines / name) if settings.keep_engines else None
    depends_on = [to_plain(case.matched), [a.path.name for a in references.archives], str(settings.keep_engines)]
    with ExitStack() as stack:
        folder = (settings.journals or case.places.scratch) / name
        try:
            stack.enter_context(files.machine_lock(str(folder)).acquire(timeout=0))
        except Timeout:  # Another run is sweeping this very test.
            folder = case.places.scratch / name
        journal = Journal(folder, digest([__version__, depends_on]))
        pinned_route = pin.route if pin else None
        with _builders(bench, references, settings, record) as builders:
            sweep = Sweep(bench, references, journal, settings, progress, kept, builders)
            auto = AutoSearch(sweep) if case.space.auto else None
            (auto.run if auto else sweep.search)(pinned_route)
        if sweep.resumed:
            record.notes.append(f"resumed an earlier sweep; {counted(sweep.resumed, 'route')} came from its journal")
        if sweep.cut:
            planned = f"{len(sweep.planned)}{' or more' * bool(auto)}"
            record.warnings.append(
                f"--trt-budget cut the search after {len(sweep.rows)} of {planned} routes; "
                f"the next search goes on from there (--trt-tune{' --trt-update' * settings.update})"
            )
        if len(sweep.rows) > 1:
            progress.say("confirming the winner")
        try:
            choice = select(sweep, pinned_route)
            reasons = auto.explain(choice.route) if auto else []
            record.notes += reasons
            copies = [shutil.copyfile(path, case.places.scratch / path.name) for path in choice.engine.files]
        except (Problem, Fault):
            if not sweep.cut:
                journal.discard()
            raise
        finally:
            record.trials = sweep.trials()
            if settings.tuning_cache:
                exchange.export(sweep, settings.tuning_cache / f"{name}.jsonl", record.test)
        if not sweep.cut:
            journal.discard()
    if sweep.held_back:
        record.notes.append(f"{counted(sweep.held_back, 'engine')} passed on data and failed the holdout")
    record.warnings += [f"{route_label(route)} was the fastest, but {UNSTEADY}" for route in sweep.unsteady]
    if broken := [trial for trial in record.trials if trial.status in ("crashed", "timeout")]:
        record.warnings.append(
            f"{counted(len(broken), 'route')} did not run; {route_label(broken[0].route)}: {broken[0].message}"
        )
    engine = dataclasses.replace(choice.engine, files=copies)
    return dataclasses.replace(choice, engine=engine, reasons=reasons, cut=sweep.cut)


def _builders(
    bench: Bench, references: References, settings: Settings, record: Record
) -> AbstractContextManager[Builders]:
    if settings.scheduler:
        from pytest_gpt.guard.cluster import connect

        return connect(settings.scheduler, bench, references, settings.timeout, record)
    return closing(LocalBuilders(bench, hurried=settings.budget is not None))


def rebuild(bench: Bench, pin: Pin) -> Choice:
    """Build the pinned route from today's model, with the pinned recipe."""
    case = bench.case
    try:
        route = {**pin.recipe, **routes.parse_route(pin.route)}
        check_terms(routes.fixed_terms(route), case.knobs, case.matched.platform)
        return Choice(pin.route, bench.build(route, case.places.scratch), None, reasons=pin.reasons, cut=pin.cut)
    except Problem as problem:
        if not problem.headline.startswith("routes: "):
            raise
        why, verdict = problem.headline.removeprefix("routes: "), "stale"
    except Fault as fault:
        why, verdict = str(fault), fault.status
    raise Problem(
        f"the pinned route can no longer be built: {why}",
        SEARCH_AGAIN,
        verdict=verdict,
        details=[("route", route_label(pin.route))],
    )


def against_default(bench: Bench, engine: Engine, references: References) -> tuple[float | None, Trial | None]:
    """A rebuilt engine's speed-up over today's default route, and that route's trial unless it is the same engine."""
    case = bench.case
    text = routes.text_of(case.default_route)
    try:
        default = bench.build(case.default_route, case.places.scratch)
        if default.name == engine.name:
            return 1.0, None
        row = judged(Row(text, "ok"), bench.accuracy(default, references, [case.data]))
        heats = bench.heats(engine, default)
        while heats.loads < 3:
            heats.run()
    except Fault as fault:
        return None, Trial(text, fault.status, message=str(fault))
    return 1 / heats.total().value, Trial(text, row.status, row.loss, heats.latency_ms(1), 1.0, row.message)
