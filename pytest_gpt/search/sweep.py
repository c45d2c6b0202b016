"""Measuring the routes that a strategy proposes: build each, check it on `data`, and time it against the first."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import counted
from pytest_gpt.core.progress import Position, Progress
from pytest_gpt.core.race import GAIN, PairedTimer
from pytest_gpt.core.routes import KnobValues, Route
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import DID_NOT_RUN, Origin, Status, Verdict
from pytest_gpt.limits import kinds
from pytest_gpt.limits.accuracy.findings import share_of
from pytest_gpt.limits.accuracy.limit import result_of
from pytest_gpt.limits.accuracy.summary import AccuracySummary
from pytest_gpt.limits.bench import Candidate, Contender
from pytest_gpt.limits.determinism import DeterminismLimit
from pytest_gpt.limits.figures import GateResult
from pytest_gpt.limits.limit import Limit
from pytest_gpt.measure.bench import Bench
from pytest_gpt.measure.builders import Builders, Prebuilt
from pytest_gpt.measure.smooth_loss import SmoothLoss
from pytest_gpt.search import ranking
from pytest_gpt.search.holdout_order import HoldoutOrder
from pytest_gpt.search.strategy import OutOfTime, Strategy
from pytest_gpt.store.journal import Journal, Measurement
from pytest_gpt.store.kept import KeptEngines
from pytest_gpt.worker.client import WorkerError
from pytest_gpt.worker.server import Server

_KEPT_ON_DISK = 8
"""How many of the fastest accurate engines stay. Any other is built again if it is needed."""
_ROUTES_WITH_A_LINE_EACH = 64
_ROOMY_SHARE = 0.5
"""Of the tolerance. It decides only how many safer routes a search has ready, and nothing about its confidence."""


@dataclass(frozen=True)
class _Stage:
    name: str = ""
    builds: int = 0
    """As the strategy expects them."""
    builds_before: int = 0


@dataclass(frozen=True)
class SweepLimits:
    timeout: float
    """The seconds for one route."""
    budget: float | None
    """The seconds after which no new route starts."""
    declared: Sequence[Limit]
    """The guard's limits, which a route must meet to be admitted."""


Check = Callable[[], Iterable[GateResult]]


class Sweep:
    """The `Evaluator` of strategies."""

    def __init__(
        self,
        bench: Bench,
        strategy: Strategy,
        journal: Journal,
        limits: SweepLimits,
        progress: Progress,
        builders: Builders,
        kept: KeptEngines | None = None,
    ) -> None:
        self.bench = bench
        self.rows: dict[Route, Measurement] = {}
        """The default route is first."""
        self.planned: list[Route] = []
        """In the strategy's order."""
        self.resumed = 0
        self.cut = False
        """Whether its time ran out."""
        self.held_back = 0
        """How many engines passed on `data` and failed the holdout."""
        self._pinned_route: Route | None = None
        self._admitted: set[Route] = set()
        self._portable: dict[tuple[str, ...], bool] = {}
        self._strategy = strategy
        self._journal = journal
        self._limits = limits
        self._progress = progress
        self._builders = builders
        self._kept = kept
        self._seconds: list[float] = []
        self._smooth: SmoothLoss | None = None
        self._priced: dict[Route, float] = {}
        """By route, the smooth losses that were measured."""
        self._stage = _Stage()
        self._tests_in_order = bench.has_holdout and bench.workload.states_confidence
        self._holdout_order: HoldoutOrder | None = None
        """Set once the strategy has ended, where it may not see the holdout."""

    def run(self, pinned_route: Route | None) -> None:
        self._pinned_route = pinned_route
        with suppress(OutOfTime):
            self._strategy.run(self, pinned_route)
        if self.cut:
            self._time_the_boldest_mix()
        if self._tests_in_order:
            self._holdout_order = HoldoutOrder(self._passes_holdout)

    def _time_the_boldest_mix(self) -> None:
        """A search checks many mixes before it times one. If it is cut meanwhile, one of those may be its only gain."""
        untimed = [row for row in self.rows.values() if _is_untimed(row) and self.fits(row)]
        for row in sorted(untimed, key=lambda row: row.share or 0, reverse=True):
            if self.admit(row):
                self._add_row(row.route, timed=True, ready=Prebuilt())
                return

    @property
    def default(self) -> Measurement:
        return self.rows[self._strategy.default_route]

    def begin(self, stage: str, builds: int) -> None:
        self._stage = _Stage(stage, builds, len(self._seconds))

    def measure(
        self, routes: Sequence[KnobValues], timed: bool = True, early: Route | None = None
    ) -> list[Measurement]:
        wanted, default = [Route(knobs) for knobs in routes], self._strategy.default_route
        self.planned = list(dict.fromkeys([*self.planned, *wanted]))
        order = list(dict.fromkeys([default, *(route for route in wanted if route == early), *wanted]))
        self._resume(order)
        waiting = [route for route in order if route not in self.rows or (timed and _is_untimed(self.rows[route]))]
        prebuilt: dict[Route, Prebuilt] = {}
        for index, route in enumerate(waiting):
            if self._is_out_of_time():
                break
            self.bench.workload.get_ready(route)
            if route not in self.rows:
                self._show(queued=len(waiting) - index)
            start = time.monotonic()
            if route not in prebuilt and route not in self.rows:
                prebuilt = self._builders.prebuild([later for later in waiting[index:] if later not in self.rows])
            self._add_row(route, timed or route == default, prebuilt.get(route, Prebuilt()))
            self._seconds.append(time.monotonic() - start)
        self.rows = {route: self.rows[route] for route in (default, *self.planned) if route in self.rows}
        if self.cut:
            raise OutOfTime
        return [self.rows[route] for route in wanted]

    def _add_row(self, route: Route, timed: bool, ready: Prebuilt) -> None:
        self.bench.worker.take_log()  # What was printed so far is not about this route.
        row = self._attempt(route, timed, ready)
        log = "\n".join(filter(None, [ready.log, self.bench.worker.take_log()]))
        self.rows[route] = replace(row, log=log)
        self._journal.append(self.rows[route])
        self._delete_unwanted_engines(row)

    def smooth_loss(self, knobs: KnobValues) -> float | None:
        route, baseline = Route(knobs), self._baseline()
        if not self.bench.workload.has_stepwise_loss or baseline is None:
            return None
        if route not in self._priced:
            self._priced[route] = self._price(route, baseline)
        return self._priced[route]

    def _price(self, route: Route, baseline: Measurement) -> float:
        if self._is_out_of_time():
            raise OutOfTime
        self._show(queued=1, builds_a_route=False)
        start = time.monotonic()
        try:
            with self.bench.worker.one_timeout(), TemporaryDirectory(dir=self.bench.workload.paths.scratch) as folder:
                self._smooth = self._smooth or SmoothLoss(self.bench, self.engine(baseline))
                return self._smooth(self.bench.build(route, Path(folder)))
        except WorkerError:
            return math.inf
        finally:
            self._seconds.append(time.monotonic() - start)

    def fits(self, row: Measurement) -> bool:
        if row.status is not Verdict.OK:
            return False
        if row.route == self.default.route:
            return True
        margin = self._strategy.margin
        # A pinned route has some slack, or each retraining could cost it a layer and so some speed.
        most_projected = 1 if row.route == self._pinned_route else margin
        leaves_room = margin >= 1 or (row.projected or 0) <= most_projected
        return (row.share or 0) <= margin and leaves_room

    def ranked(self) -> list[Measurement]:
        fitting = [row for row in self.rows.values() if row.ratio and self.fits(row)]
        return sorted(fitting, key=lambda row: row.timed.value)

    def has_room(self, row: Measurement) -> bool:
        return not self._tests_in_order or (row.projected is not None and row.projected <= _ROOMY_SHARE)

    def admit(self, row: Measurement) -> bool:
        if not self._meets_limits(row):
            return False
        if self._holdout_order is None:
            return True
        return self._holdout_order.admits(row, [other for other in self.ranked() if not other.over_budget])

    def _passes_holdout(self, row: Measurement) -> bool:
        def check() -> list[GateResult]:
            return [result_of(self.bench.judge(self.engine(row), holdout_only=not row.elsewhere).summary)]

        failure = self.first_failure(row, [check])
        self.held_back += failure is Verdict.INACCURATE
        return failure is None

    def _meets_limits(self, row: Measurement) -> bool:
        if row.route in self._admitted:
            return True
        if self.rows[row.route].over_budget:
            return False
        contender, limits = self._contender(row), kinds.for_a_search(self._limits.declared)
        failure = self.first_failure(row, [partial(limit.admit, self.bench, contender) for limit in limits])
        if failure is None:
            self._admitted.add(row.route)
        elif failure is Verdict.INACCURATE and self.bench.has_holdout and not row.elsewhere:
            self.held_back += 1
        return failure is None

    def _contender(self, row: Measurement) -> Contender:
        # The default and the pinned engine were not chosen for fitting `data`, so they need no room for other samples.
        settled = [self.default, self.rows.get(self._pinned_route or Route())]
        is_settled = any(other and other.identity == row.identity for other in settled)
        needs_room = self._strategy.margin < 1 and not is_settled
        return Contender(
            lambda: Candidate(str(row.route), self.engine(row), Origin.SEARCHED),
            row.elsewhere,
            needs_room,
            waits_for_holdout=self._tests_in_order,
        )

    def is_deterministic(self, row: Measurement) -> bool:
        limits = [limit for limit in self._limits.declared if isinstance(limit, DeterminismLimit)]
        checks: list[Check] = [partial(limit.admit, self.bench, self._contender(row)) for limit in limits]
        return self.first_failure(row, checks) is None

    def is_portable(self, row: Measurement) -> bool:
        if row.identity not in self._portable:
            plugins = self.bench.workload.plugins
            self._portable[row.identity] = self.bench.worker.ask(Server.is_portable, self.engine(row), plugins)
        return self._portable[row.identity]

    def first_failure(self, row: Measurement, checks: Iterable[Check]) -> Verdict | None:
        """Put a row's engine through checks. If it fails one, so does every row with that engine."""
        twins = [other for other in self.rows.values() if other.identity == row.identity]
        try:
            for check in checks:
                for result in check():
                    if result.status is Status.FAILED:
                        self._disqualify(judged(twin, result) for twin in twins)
                        return result.verdict
        except WorkerError as fault:
            self._disqualify([replace(twin, status=fault.status, message=str(fault)) for twin in twins])
            return fault.status
        return None

    def is_faster(self, row: Measurement, other: Measurement) -> bool:
        return self.paired_timer(row, other).beats(1 / GAIN)

    def paired_timer(self, row: Measurement, other: Measurement) -> PairedTimer:
        return self.bench.ranking.paired_timer(self.engine(row), self.engine(other))

    def engine(self, row: Measurement) -> Engine:
        row = self.rows[row.route]
        paths = [self._journal.engine_dir / name for name in row.engine]
        if all(path.is_file() for path in paths):
            return replace(Engine.of(paths, row.engine_names, row.engine_parts), recipe=row.recipe, notes=row.notes)
        engine = self.bench.build(row.route, self._journal.engine_dir)
        self.rows[row.route] = replace(
            row, engine=[path.name for path in engine.paths], engine_names=engine.names, engine_parts=engine.parts
        )
        return engine

    def speedup(self, row: Measurement) -> float | None:
        if row.ratio and self.default.ratio:
            return self.default.ratio.value / row.ratio.value
        return None

    def paired_ms(self, row: Measurement) -> float | None:
        """The row's time, free of the machine's drift: its ratio times the first engine's time."""
        baseline = self._baseline()
        if row.ratio and baseline and baseline.latency_ms:
            return row.ratio.value * baseline.latency_ms
        return None

    def in_order(self) -> list[Measurement]:
        return [self.rows[route] for route in self.planned if route in self.rows]

    def trials(self) -> list[Trial]:
        def trial(row: Measurement) -> Trial:
            message = "; ".join(filter(None, [row.message, *row.notes]))
            return Trial(str(row.route), row.status, row.loss, row.latency_ms, self.speedup(row), message, row.log)

        return list(map(trial, self.in_order()))

    def _is_out_of_time(self) -> bool:
        budget = self._limits.budget
        self.cut = self.cut or (budget is not None and bool(self.rows) and sum(self._seconds) >= budget)
        return self.cut

    def _resume(self, routes: Sequence[Route]) -> None:
        """Take rows from the journal, but not a timeout that today's limit would not have had."""
        journal = self._journal.rows
        stored = [journal[route] for route in routes if route in journal and route not in self.rows]
        known = [row for row in stored if row.timeout is None or row.timeout >= self._limits.timeout]
        self.rows.update({row.route: row for row in known})
        if known and not self.resumed:
            self._progress.say(f"resuming: {counted(len(self._journal.rows), 'route')} already in the journal")
        self.resumed += len(known)

    def _disqualify(self, rows: Iterable[Measurement]) -> None:
        for row in rows:
            self.rows[row.route] = row
            self._admitted.discard(row.route)

    def _attempt(self, route: Route, timed: bool, ready: Prebuilt) -> Measurement:
        try:
            with self.bench.worker.one_timeout():
                if route in self.rows:  # It was checked earlier, and only its time is missing.
                    engine = self.engine(self.rows[route])
                    return self._timed(self.rows[route], engine)
                folder = self._journal.engine_dir
                engine = ready.take(self.bench.worker, folder) or self.bench.build(route, folder)
                if self._kept:
                    self._kept.add(self.planned.index(route), str(route), engine)
                row = self._checked(route, engine, ready.summary)
                if timed and _is_untimed(row):
                    return self._timed(row, engine)
                return row
        except WorkerError as fault:
            timeout = self._limits.timeout if fault.status is Verdict.TIMEOUT else None
            return Measurement(route, fault.status, str(fault), timeout=timeout)

    def _checked(self, route: Route, engine: Engine, from_elsewhere: AccuracySummary | None) -> Measurement:
        for twin in self.rows.values():
            if twin.identity == engine.identity:
                return replace(twin, route=route, notes=[*engine.notes, f"the same engine as {twin.route.label}"])
        data = self.bench.workload.data
        # The whole loss is needed to name the nearest miss, and to steer an adaptive search.
        stop_early = bool(self.ranked()) and not self._strategy.adaptive
        summary = from_elsewhere or self.bench.accuracy(engine, [data], stop_early)
        row = Measurement(
            route,
            Verdict.OK,
            engine=[path.name for path in engine.paths],
            engine_names=engine.names,
            engine_parts=engine.parts,
            recipe=engine.recipe,
            notes=engine.notes,
            elsewhere=from_elsewhere is not None,
            typical=summary.typical,
            projected=summary.projected,
            missed=summary.missed,
        )
        row = judged(row, result_of(summary))
        if summary.seen < len(data.items) and stop_early:
            return replace(row, message=f"{row.message}; stopped there, so the worst loss may be larger")
        return row

    def _timed(self, row: Measurement, engine: Engine) -> Measurement:
        baseline = self._baseline()
        if baseline is None:
            ratio, latency_ms = ranking.first_time(self.bench, engine)
        else:
            lead = next(iter(self.ranked()), None)
            contest = ranking.Contest(self._strategy, self.fits(row), lead.timed.value if lead else None)
            ratio, latency_ms = contest.time(self.bench, engine, self.engine(baseline), baseline.latency_ms or 0)
        return replace(row, ratio=ratio, latency_ms=latency_ms)

    def _baseline(self) -> Measurement | None:
        """The engine that every other is timed against: the default route's, unless that does not run."""
        return next((row for row in self.rows.values() if row.ratio), None)

    def _delete_unwanted_engines(self, latest: Measurement) -> None:
        wanted = [*self.ranked()[:_KEPT_ON_DISK], self._baseline(), latest]
        names = {name for row in wanted if row for name in row.engine}
        for path in self._journal.engine_dir.iterdir():
            if path.name not in names:
                path.unlink()

    def _show(self, queued: int, builds_a_route: bool = True) -> None:
        """The progress, before a build. `queued` are the builds that wait, this one included."""
        number, is_adaptive = len(self.rows) + 1, self._strategy.adaptive
        if is_adaptive:
            done = len(self._seconds) - self._stage.builds_before
            left = max(self._stage.builds - done, queued)
            doing = f"route {number}" if builds_a_route else "measuring what single changes cost in accuracy"
            stage = ", ".join(filter(None, [self._stage.name, doing]))
        else:
            done, left = len(self.rows), len(self.planned) - len(self.rows)
            stage = f"route {number} of {len(self.planned)}"
            if len(self.planned) == 1:
                return
        is_short = builds_a_route and (number if is_adaptive else len(self.planned)) <= _ROUTES_WITH_A_LINE_EACH
        seconds_left = self._seconds_left(left)
        self._progress.show(
            Position(stage, done / (done + left), seconds_left, not is_adaptive, self._lead(), is_short)
        )

    def _seconds_left(self, routes: int) -> float | None:
        if not self._seconds:
            return None
        left = statistics.fmean(self._seconds) * routes
        if self._limits.budget is not None:
            return min(left, self._limits.budget - sum(self._seconds))
        return left

    def _lead(self) -> str:
        best = next(iter(self.ranked()), None)
        speedup = self.speedup(best) if best else None
        if best is None or speedup is None:
            return ""
        baseline = self._strategy.baseline
        changed = Route({knob: value for knob, value in best.route.items() if value != baseline.get(knob)})
        return f"best so far {speedup:.2f}x: {changed.label}"


def judged(row: Measurement, result: GateResult) -> Measurement:
    """The row with a gate's result."""
    if result.verdict is Verdict.OVER_BUDGET:
        return replace(row, message=f"over budget: {result.message}", over_budget=True)
    figures = result.figures
    if figures.loss is None or figures.threshold is None:
        return replace(row, status=result.verdict, message=result.message)
    row = replace(row, loss=figures.loss, share=share_of(figures.loss, figures.threshold), losses=figures.losses)
    if result.status is Status.PASSED:
        return row
    message = f"{result.message} at {figures.worst_samples[0].sample}"
    return replace(row, status=result.verdict, message=message, details=[list(line) for line in result.details])


def _is_untimed(row: Measurement) -> bool:
    return row.ratio is None and row.status not in DID_NOT_RUN
