"""Visiting routes in the tuner's order: build each, check it on `data`, and time it against the first engine."""

from __future__ import annotations

import dataclasses
import math
import statistics
import time
from collections.abc import Sequence

from pytest_gpt.backends.protocol import Engine
from pytest_gpt.core.budget import median_ms
from pytest_gpt.core.findings import Tally
from pytest_gpt.core.problem import counted
from pytest_gpt.core.race import GAIN, Ratio
from pytest_gpt.core.record import Trial, route_label
from pytest_gpt.core.routes import Route, parse_route, text_of
from pytest_gpt.guard.bench import Bench
from pytest_gpt.guard.builders import Builders, Prebuilt
from pytest_gpt.guard.case import refuse_too_many
from pytest_gpt.guard.progress import Position, Progress
from pytest_gpt.guard.references import References
from pytest_gpt.guard.settings import Settings
from pytest_gpt.guard.worker.client import Fault
from pytest_gpt.store.journal import Journal, Row
from pytest_gpt.store.kept import KeptEngines

_GLANCE = 8
_ROUGH = 1.1
_GLIMPSE_DOUBT = 1.05
_CHEAP_SECONDS = 0.25
_ONE_LOAD_GAIN = 0.9
"""Two loads of the same bytes can differ by 8%, so a ratio above this needs more than one."""
_SHELVED = 8
"""How many of the fastest accurate engines stay on disk. Any other is built again if it is needed."""


class Sweep:
    def __init__(
        self,
        bench: Bench,
        references: References,
        journal: Journal,
        settings: Settings,
        progress: Progress,
        kept: KeptEngines | None = None,
        builders: Builders | None = None,
    ) -> None:
        self.bench = bench
        self.references = references
        self.rows: dict[str, Row] = {}
        """The default route is first."""
        self.planned: list[str] = []
        """In the tuner's order."""
        self.resumed = 0
        self.cut = False
        """Whether --trt-budget ended it early."""
        self.margin = 1.0
        """The share of its tolerance that a winner may use on `data`."""
        self.admitted: set[str] = set()
        """The routes that have passed the holdout and the budgets."""
        self.held_back = 0
        """How many engines passed on `data` and failed the holdout."""
        self.unsteady: list[str] = []
        """The routes that won, and then failed a check that they had passed."""
        self._journal = journal
        self._settings = settings
        self._progress = progress
        self._kept = kept
        self._builders = builders
        self._seconds: list[float] = []

    @property
    def default(self) -> Row:
        return self.rows[text_of(self.bench.case.default_route)]

    def search(self, pinned_route: str | None = None) -> None:
        """The tuner's own orders. The pinned route is measured early, so that a search that is cut still has it."""
        case = self.bench.case
        routes = case.space.first_phase(case.matched.search)
        self.visit(routes, early=pinned_route)
        if case.matched.search == "mixed" and self.default.status == "ok" and not self.cut:
            gaining = [parse_route(row.route) for row in self.ranked() if _gains(row)]
            if knobs := case.space.gaining_knobs(gaining):
                refuse_too_many(case.space.size(knobs), self._settings.max_routes, "phase 2 of the mixed search")
                self.visit(list(case.space.full(knobs)), early=pinned_route)

    def visit(self, routes: Sequence[Route], timed: bool = True, early: str | None = None) -> None:
        texts = list(map(text_of, routes))
        self.planned = list(dict.fromkeys([*self.planned, *texts]))
        default = text_of(self.bench.case.default_route)
        order = list(dict.fromkeys([default, *(text for text in texts if text == early), *texts]))
        known = [text for text in order if text not in self.rows and self._is_known(text)]
        self.rows.update({text: self._journal.rows[text] for text in known})
        if known and not self.resumed:
            self._progress.say(f"resuming: {counted(len(self._journal.rows), 'route')} already in the journal")
        self.resumed += len(known)
        waiting = [text for text in order if text not in self.rows or (timed and _is_untimed(self.rows[text]))]
        prebuilt: dict[str, Prebuilt] = {}
        for index, text in enumerate(waiting):
            budget = self._settings.budget
            if budget is not None and self.rows and sum(self._seconds) >= budget:
                self.cut = True
                break
            self._progress.route(self._position())
            start = time.monotonic()
            if self._builders and text not in prebuilt and text not in self.rows:
                prebuilt = self._builders.prebuild([later for later in waiting[index:] if later not in self.rows])
            self.bench.worker.take_log()
            ready = prebuilt.get(text)
            row = self._attempt(text, timed or text == default, ready)
            log = "\n".join(filter(None, [ready.log if ready else None, self.bench.worker.take_log()]))
            self.rows[text] = dataclasses.replace(row, log=log)
            self._journal.append(self.rows[text])
            self._clear_shelf(row)
            self._seconds.append(time.monotonic() - start)
        self.rows = {text: self.rows[text] for text in (default, *self.planned) if text in self.rows}

    def fits(self, row: Row) -> bool:
        """Whether the row is accurate on `data`, with the margin that this search keeps."""
        return row.status == "ok" and ((row.share or 0) <= self.margin or row.route == self.default.route)

    def ranked(self) -> list[Row]:
        """The timed rows that fit, fastest first. A tie keeps the earlier."""
        return sorted(
            (row for row in self.rows.values() if row.ratio and self.fits(row)), key=lambda r: _ratio(r).value
        )

    def engine(self, row: Row) -> Engine:
        paths = [self._journal.shelf / name for name in row.engine]
        if all(path.is_file() for path in paths):
            return Engine(paths, row.recipe, row.notes)
        engine = self.bench.build(parse_route(row.route), self._journal.shelf)
        self.rows[row.route] = dataclasses.replace(row, engine=[path.name for path in engine.files])
        return engine

    def speedup(self, row: Row) -> float | None:
        return self.default.ratio.value / row.ratio.value if row.ratio and self.default.ratio else None

    def paired_ms(self, row: Row) -> float | None:
        """The row's time, free of the machine's drift: its ratio times the first engine's time."""
        yardstick = self._yardstick()
        return row.ratio.value * yardstick.latency_ms if row.ratio and yardstick and yardstick.latency_ms else None

    def trials(self) -> list[Trial]:
        rows = [self.rows[text] for text in self.planned if text in self.rows]
        return [
            Trial(
                row.route,
                row.status,
                row.loss,
                row.latency_ms,
                self.speedup(row),
                "; ".join(filter(None, [row.message, *row.notes])),
                row.log,
            )
            for row in rows
        ]

    def _is_known(self, text: str) -> bool:
        row = self._journal.rows.get(text)
        return row is not None and (row.timeout is None or row.timeout >= self._settings.timeout)

    def _attempt(self, text: str, timed: bool, ready: Prebuilt | None) -> Row:
        try:
            with self.bench.worker.one_timeout():
                if text in self.rows:
                    return self._timed(self.rows[text], self.engine(self.rows[text]))
                engine = ready and ready.take(self.bench.worker, self._journal.shelf)
                engine = engine or self.bench.build(parse_route(text), self._journal.shelf)
                if self._kept:
                    self._kept.add(self.planned.index(text), text, engine.files)
                row = self._checked(text, engine, ready.tally if ready else None)
                return self._timed(row, engine) if timed and _is_untimed(row) else row
        except Fault as fault:
            timeout = self._settings.timeout if fault.status == "timeout" else None
            return Row(text, fault.status, str(fault), timeout=timeout)

    def _checked(self, text: str, engine: Engine, tally: Tally | None) -> Row:
        case, names = self.bench.case, [path.name for path in engine.files]
        if twin := next((row for row in self.rows.values() if row.engine == names), None):
            notes = [*engine.notes, f"the same engine as {route_label(twin.route)}"]
            return dataclasses.replace(twin, route=text, notes=notes)
        # The whole loss is needed to name the nearest miss, and to steer the automatic search.
        hasty = bool(self.ranked()) and not case.space.auto
        row = Row(text, "ok", engine=names, recipe=engine.recipe, notes=engine.notes, elsewhere=tally is not None)
        tally = tally or self.bench.accuracy(engine, self.references, [case.data], hasty=hasty)
        row = judged(row, tally)
        if hasty and tally.failed and tally.seen < len(case.data.items):
            return dataclasses.replace(row, message=f"{row.message}; stopped there, so the worst loss may be larger")
        return row

    def _timed(self, row: Row, engine: Engine) -> Row:
        yardstick = self._yardstick()
        if yardstick is None:
            latency = statistics.fmean(map(median_ms, self.bench.calls(engine).values()))
            return dataclasses.replace(row, ratio=Ratio(1.0, 1.0, 1.0), latency_ms=latency)
        best = min((_ratio(other).value for other in self.ranked()), default=math.inf)
        # The automatic search steers by the times of routes that cannot win, too.
        auto, mixed = self.bench.case.space.auto, self.bench.case.matched.search == "mixed"
        if not auto and (few := self.bench.glimpse(engine, self.engine(yardstick))):
            ratio, latency = few
            gain_is_open = mixed and ratio.low < _ROUGH and ratio.high > _ONE_LOAD_GAIN
            if not self.fits(row) or (ratio.low > best * _ROUGH and not gain_is_open):
                # It may yet be a finalist, if the leaders fail the holdout or a budget.
                wide = Ratio(ratio.value, ratio.low / _GLIMPSE_DOUBT, ratio.high * _GLIMPSE_DOUBT)
                return dataclasses.replace(row, ratio=wide, latency_ms=latency)
        heats = self.bench.heats(engine, self.engine(yardstick), warm=True)
        start = time.monotonic()
        heats.run(_GLANCE)
        while heats.loads < 3:
            ratio = heats.total()
            # More loads where they cost little, and where it is open whether an accurate route gains or leads.
            may_gain = mixed and ratio.value < 1 and ratio.high > _ONE_LOAD_GAIN
            may_lead = ratio.low < best and (auto or best < ratio.high) and ratio.high > ratio.low * _ROUGH
            cheap = time.monotonic() - start + 2 * self.bench.worker.load_seconds <= _CHEAP_SECONDS
            if not cheap and not (self.fits(row) and (may_gain or may_lead)):
                break
            heats.run()
        return dataclasses.replace(row, ratio=heats.total(), latency_ms=heats.latency_ms(0))

    def _yardstick(self) -> Row | None:
        """The engine that every other is timed against: the default route's, unless that does not run."""
        return next((row for row in self.rows.values() if row.ratio), None)

    def _clear_shelf(self, latest: Row) -> None:
        wanted = [*self.ranked()[:_SHELVED], self._yardstick(), latest]
        names = {name for row in wanted if row for name in row.engine}
        for path in self._journal.shelf.iterdir():
            if path.name not in names:
                path.unlink()

    def _position(self) -> Position:
        best = next(iter(self.ranked()), None)
        left = statistics.fmean(self._seconds) * (len(self.planned) - len(self.rows)) if self._seconds else None
        if left is not None and self._settings.budget is not None:
            left = min(left, self._settings.budget - sum(self._seconds))
        growing = self.bench.case.space.auto
        baseline = self.bench.case.space.baseline
        route = text_of({k: v for k, v in parse_route(best.route).items() if v != baseline.get(k)}) if best else None
        speedup = self.speedup(best) if best else None
        return Position(
            min(len(self.rows) + 1, len(self.planned)),
            None if growing else len(self.planned),
            route,
            speedup,
            None if growing else left,
        )


def judged(row: Row, tally: Tally) -> Row:
    """The row with this tally's verdict."""
    worst = tally.worst
    assert worst is not None
    row = dataclasses.replace(row, loss=worst.loss, share=worst.share, losses=dict(tally.losses))
    if tally.passed:
        return row
    details = [list(line) for line in tally.details()]
    return dataclasses.replace(row, status="inaccurate", message=f"{worst} at {tally.sample}", details=details)


def _is_untimed(row: Row) -> bool:
    return row.ratio is None and row.status in ("ok", "inaccurate")


def _gains(row: Row) -> bool:
    return _ratio(row).high < 1 and _ratio(row).value < 1 / GAIN


def _ratio(row: Row) -> Ratio:
    assert row.ratio is not None
    return row.ratio
