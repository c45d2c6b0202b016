"""Visiting routes in the tuner's order: build each, check it on `data`, and time it against the first engine."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Sequence

from pytest_gpt.backends.protocol import Engine
from pytest_gpt.core.accuracy import Tally
from pytest_gpt.core.budget import median_ms
from pytest_gpt.core.problem import counted
from pytest_gpt.core.race import GAIN, Ratio
from pytest_gpt.core.record import Trial, route_label
from pytest_gpt.core.routes import Route, parse_route, text_of
from pytest_gpt.guard.bench import Bench
from pytest_gpt.guard.case import refuse_too_many
from pytest_gpt.guard.progress import Position, Progress
from pytest_gpt.guard.references import References
from pytest_gpt.guard.settings import Settings
from pytest_gpt.guard.worker.client import Fault
from pytest_gpt.store.journal import Journal, Row
from pytest_gpt.store.kept import KeptEngines

_CHEAP_SECONDS = 0.5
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
    ) -> None:
        self.bench = bench
        self.references = references
        self.rows: dict[str, Row] = {}
        """In the order of measuring, so the default route is first."""
        self.planned: list[str] = []
        """In the tuner's order."""
        self.resumed = 0
        self._journal = journal
        self._settings = settings
        self._progress = progress
        self._kept = kept
        self._seconds: list[float] = []

    @property
    def default(self) -> Row:
        return self.rows[text_of(self.bench.case.default_route)]

    @property
    def cut(self) -> bool:
        """Whether --trt-budget ended it early."""
        return len(self.rows) < len(self.planned)

    def search(self) -> None:
        case = self.bench.case
        self.visit(case.space.first_phase(case.matched.search))
        if case.matched.search == "mixed" and self.default.status == "ok" and not self.cut:
            gaining = [parse_route(row.route) for row in self.ranked() if _gains(row)]
            if knobs := case.space.gaining_knobs(gaining):
                refuse_too_many(case.space.size(knobs), self._settings.max_routes, "phase 2 of the mixed search")
                self.visit(list(case.space.full(knobs)))

    def visit(self, routes: Sequence[Route]) -> None:
        self.planned = list(dict.fromkeys([*self.planned, *map(text_of, routes)]))
        order = list(dict.fromkeys([text_of(self.bench.case.default_route), *self.planned]))
        known = [text for text in order if text not in self.rows and self._is_known(text)]
        self.rows.update({text: self._journal.rows[text] for text in known})
        self.resumed += len(known)
        if known:
            self._progress.say(f"resuming: {counted(len(known), 'route')} already in the journal")
        for text in order:
            if text in self.rows:
                continue
            budget = self._settings.budget
            if budget is not None and self.rows and sum(self._seconds) >= budget:
                break
            self._progress.route(self._position())
            start = time.monotonic()
            self.bench.worker.take_log()
            row = self._attempt(text)
            self.rows[text] = dataclasses.replace(row, log=self.bench.worker.take_log())
            self._journal.append(self.rows[text])
            self._clear_shelf()
            self._seconds.append(time.monotonic() - start)
        self.rows = {text: self.rows[text] for text in order if text in self.rows}

    def ranked(self) -> list[Row]:
        """The accurate rows, fastest first. A tie keeps the earlier."""
        return sorted((row for row in self.rows.values() if row.status == "ok"), key=lambda row: _ratio(row).value)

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

    def _attempt(self, text: str) -> Row:
        try:
            with self.bench.worker.one_timeout():
                engine = self.bench.build(parse_route(text), self._journal.shelf)
                if self._kept:
                    self._kept.add(self.planned.index(text), text, engine.files)
                return self._measure(text, engine)
        except Fault as fault:
            timeout = self._settings.timeout if fault.status == "timeout" else None
            return Row(text, fault.status, str(fault), timeout=timeout)

    def _measure(self, text: str, engine: Engine) -> Row:
        names = [path.name for path in engine.files]
        if twin := next((row for row in self.rows.values() if row.engine == names), None):
            notes = [*engine.notes, f"the same engine as {route_label(twin.route)}"]
            return dataclasses.replace(twin, route=text, notes=notes)
        tally = self.bench.accuracy(engine, self.references, [self.bench.case.data])
        row = judged(Row(text, "ok", engine=names, recipe=engine.recipe, notes=engine.notes), tally)
        yardstick = self._yardstick()
        if yardstick is None:
            latency = statistics.fmean(map(median_ms, self.bench.calls(engine).values()))
            return dataclasses.replace(row, ratio=Ratio(1.0, 1.0, 1.0), latency_ms=latency)
        heats = self.bench.heats(engine, self.engine(yardstick))
        start = time.monotonic()
        heats.run()
        # More loads where they cost little, and where it is a close call whether an accurate route gains.
        while heats.loads < 3 and (
            time.monotonic() - start < _CHEAP_SECONDS
            or (tally.passed and heats.total().value < 1 and heats.total().high > _ONE_LOAD_GAIN)
        ):
            heats.run()
        return dataclasses.replace(row, ratio=heats.total(), latency_ms=heats.latency_ms(0))

    def _yardstick(self) -> Row | None:
        """The engine that every other is timed against: the default route's, unless that does not run."""
        return next((row for row in self.rows.values() if row.ratio), None)

    def _clear_shelf(self) -> None:
        wanted = [*self.ranked()[:_SHELVED], self._yardstick()]
        names = {name for row in wanted if row for name in row.engine}
        for path in self._journal.shelf.iterdir():
            if path.name not in names:
                path.unlink()

    def _position(self) -> Position:
        best = next(iter(self.ranked()), None)
        left = statistics.fmean(self._seconds) * (len(self.planned) - len(self.rows)) if self._seconds else None
        if left is not None and self._settings.budget is not None:
            left = min(left, self._settings.budget - sum(self._seconds))
        baseline = self.bench.case.space.baseline
        route = text_of({k: v for k, v in parse_route(best.route).items() if v != baseline[k]}) if best else None
        speedup = self.speedup(best) if best else None
        return Position(len(self.rows) + 1, len(self.planned), route, speedup, left)


def judged(row: Row, tally: Tally) -> Row:
    """The row with this tally's verdict."""
    worst = tally.worst
    assert worst is not None
    row = dataclasses.replace(row, loss=worst.loss, share=worst.share, losses=dict(tally.losses))
    if tally.passed:
        return row
    details = [list(line) for line in tally.details()]
    return dataclasses.replace(row, status="inaccurate", message=f"{worst} at {tally.sample}", details=details)


def _gains(row: Row) -> bool:
    return _ratio(row).high < 1 and _ratio(row).value < 1 / GAIN


def _ratio(row: Row) -> Ratio:
    assert row.ratio is not None
    return row.ratio
