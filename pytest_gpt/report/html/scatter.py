"""Loss against latency, for every route of a guard, with the limit, the winner and the pin."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element

from pytest_gpt.core.problem import counted
from pytest_gpt.core.routes import route_label
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import DID_NOT_RUN, Verdict
from pytest_gpt.guard.record import Record
from pytest_gpt.report import figures
from pytest_gpt.report.html import scale
from pytest_gpt.report.html.markup import drawing, label, line, tag

_WIDTH, _HEIGHT = 600, 350
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 584, 20, 304
_LANE = 30
"""The room for figures that a scale cannot hold: a loss of zero or infinity, and a route that was not timed."""
_MOST_NUMBERED = 40
_SHAPES = {
    "ok": "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
    "inaccurate": "M-4-4l8 8m0-8l-8 8",
    "chosen": "M0-12l12 12l-12 12l-12-12z",
    "pin": "M-12-12h24v24h-24z",
}


@dataclass(frozen=True)
class _Point:
    kind: str
    name: str
    trial: Trial
    """Its loss is infinite if None."""


def figure(record: Record) -> Element | None:
    points = list(_points(record))
    if not points:
        return None
    axes = _Axes([point.trial for point in points], record.threshold)
    limit = []
    if record.threshold is not None:
        y = axes.y(record.threshold)
        x, anchor = (_LEFT + 4, "start") if record.route is None else (_RIGHT - 4, "end")  # Clear of the untimed mark.
        limit = [
            tag("rect", x=_LEFT, y=_TOP, width=_RIGHT - _LEFT, height=y - _TOP, class_="beyond"),
            line(_LEFT, y, _RIGHT, y, "limit"),
            label(x, y - 6, f"limit {record.threshold:g}", anchor, "strong"),
        ]
    marks = [_mark(point.kind, *axes.place(point.trial), _describe(point)) for point in points]
    loss = f"{record.metric or ''} loss".strip()
    chart = drawing(
        _WIDTH,
        _HEIGHT,
        f"{loss} against latency; the table of routes has the figures",
        *axes.lines(loss),
        *limit,
        *marks,
        *_names(points, axes),
    )
    words = {"ok": "accurate", "inaccurate": "inaccurate", "chosen": chosen_word(record), "pin": "pin, as recorded"}
    kinds = {point.kind for point in points}
    keys = [
        tag("span", tag("svg", _mark(kind, 14, 14), viewBox="0 0 28 28", aria_hidden="true"), word)
        for kind, word in words.items()
        if kind in kinds
    ]
    caption = tag("figcaption", tag("div", *keys, class_="legend"), " ".join(_cautions(record)))
    return tag("figure", tag("h3", "Loss against latency"), chart, caption, class_="scatter")


def chosen_word(record: Record) -> str:
    if record.route is None:
        return "moved"
    return "winner" if record.mode in ("tune", "update") and not record.from_pin else "under test"


def _points(record: Record) -> Iterator[_Point]:
    trials = _without_drift(record.trials)
    for number, trial in enumerate(trials, 1):
        if trial.status not in DID_NOT_RUN:
            yield _Point("ok" if trial.status is Verdict.OK else "inaccurate", str(number), trial)
    if record.pinned:
        yield _Point("pin", "pin", record.pinned)
    if record.threshold is not None and (record.route is not None or record.worst_samples):
        own = Trial(record.route or "", Verdict.OK, record.loss, record.latency_ms)
        ranked = (t for t in trials if t.route == record.route and not record.from_pin)
        yield _Point("chosen", chosen_word(record), next(ranked, own))


def _without_drift(trials: list[Trial]) -> list[Trial]:
    """A machine's speed drifts in a sweep, so each route is placed by the paired speed-up that ranked it."""
    defaults = [trial.latency_ms * trial.speedup for trial in trials if trial.latency_ms and trial.speedup]
    if not defaults:
        return trials
    default_ms = statistics.median(defaults)
    return [replace(trial, latency_ms=default_ms / trial.speedup) if trial.speedup else trial for trial in trials]


def _cautions(record: Record) -> Iterator[str]:
    if sum(bool(trial.speedup) for trial in record.trials) > 1:
        yield "A route's time is the default route's over its paired speed-up."
    if record.from_pin and record.trials:
        yield "The routes are as pinned, not measured today."
    if broken := sum(trial.status in DID_NOT_RUN for trial in record.trials):
        yield f"Not drawn: {counted(broken, 'route')} that did not run."
    limit = record.threshold
    if limit and any(t.loss and (t.loss < limit) != (t.status is Verdict.OK) for t in record.trials):
        yield "A route on the unexpected side of the limit was decided by another tolerance, or by a fault."


class _Axes:
    def __init__(self, trials: Sequence[Trial], limit: float | None) -> None:
        losses = [trial.loss for trial in trials] + ([] if limit is None else [limit])
        times = [trial.latency_ms for trial in trials if trial.latency_ms]
        self._zero = any(loss is not None and loss <= 0 for loss in losses)
        self._infinite = None in losses
        self._untimed = len(times) < len(trials)
        bottom, top = _BOTTOM - _LANE * self._zero, _TOP + _LANE * self._infinite
        self._y = scale.logarithmic([loss for loss in losses if loss and loss > 0] or [1], bottom, top)
        fit = scale.logarithmic if times and max(times) > 30 * min(times) else scale.linear
        self._x = fit(times, _LEFT, _RIGHT - 3 * _LANE * self._untimed) if times else None

    def place(self, trial: Trial) -> tuple[float, float]:
        return self._x(trial.latency_ms) if self._x and trial.latency_ms else _RIGHT - _LANE, self.y(trial.loss)

    def y(self, loss: float | None) -> float:
        if loss is None:
            return _TOP + _LANE / 3
        return self._y(loss) if loss > 0 else _BOTTOM - _LANE / 2

    def lines(self, loss: str) -> Iterator[Element]:
        levels = {f"{tick:g}": self.y(tick) for tick in self._y.ticks}
        levels |= {"0": self.y(0)} if self._zero else {}
        levels |= {"inf": self.y(None)} if self._infinite else {}
        for text, y in levels.items():
            yield from (line(_LEFT, y, _RIGHT, y, "grid"), label(_LEFT - 8, y + 4, text, "end"))
        columns = {f"{tick:g}": self._x(tick) for tick in self._x.ticks} if self._x else {}
        columns |= {"not timed": _RIGHT - _LANE} if self._untimed else {}
        for text, x in columns.items():
            yield from (line(x, _TOP, x, _BOTTOM, "grid"), label(x, _BOTTOM + 18, text))
        yield label((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "latency, ms")
        yield tag("g", label(0, 0, loss), transform=f"translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)")


def _mark(kind: str, x: float, y: float, title: str = "") -> Element:
    at = f"translate({x:.1f} {y:.1f})"
    return tag("path", tag("title", title) if title else None, d=_SHAPES[kind], transform=at, class_=f"mark {kind}")


def _describe(point: _Point) -> str:
    trial = point.trial
    loss = figures.measured_loss(trial.loss)
    return f"{point.name}: {route_label(trial.route)}; loss {loss}, {figures.number(trial.latency_ms)} ms"


def _names(points: Sequence[_Point], axes: _Axes) -> Iterator[Element]:
    """The pin and the winner always get their word. A route gets its number where that hides no other mark."""
    places = [axes.place(point.trial) for point in points]
    taken = list(places)
    for point, (x, y) in zip(points, places, strict=True):
        if point.kind in ("pin", "chosen"):
            level = y + (-17 if point.kind == "pin" else 27 if y < _BOTTOM - _LANE else -30)
            taken += [(x + 12, y), *((x + shift, level - 4) for shift in (-24, -12, 0, 12, 24))]
            yield label(x, level, point.name, kind="strong")
    if len(points) <= _MOST_NUMBERED:
        for point, (x, y) in zip(points, places, strict=True):
            if point.name.isdigit() and all(abs(x + 14 - a) > 12 or abs(y - b) > 10 for a, b in taken):
                taken.append((x + 14, y))
                yield label(x + 8, y + 4, point.name, "start")
