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
    """A key of _SHAPES."""
    name: str
    """A route's number, or the word for the pin or the chosen engine."""
    trial: Trial
    """Its loss is infinite if None."""


def figure(record: Record) -> Element | None:
    """The chart with its legend, or None if nothing was measured."""
    points = list(_points(record))
    if not points:
        return None
    axes = _Axes([point.trial for point in points], record.threshold)
    marks = [_mark(point.kind, *axes.place(point.trial), _describe(point)) for point in points]
    loss = f"{record.metric or ''} loss".strip()
    chart = drawing(
        _WIDTH,
        _HEIGHT,
        f"{loss} against latency; the table of routes has the figures",
        *axes.lines(loss),
        *_limit(record, axes),
        *marks,
        *_names(points, axes),
    )
    caption = tag("figcaption", _legend(record, points), " ".join(_cautions(record)))
    return tag("figure", tag("h3", "Loss against latency"), chart, caption, class_="scatter")


def chosen_word(record: Record) -> str:
    """What to call the engine that the guard judged."""
    if record.route is None:
        return "moved"
    if record.mode in ("tune", "update") and not record.from_pin:
        return "winner"
    return "under test"


def _limit(record: Record, axes: _Axes) -> Iterator[Element]:
    """The line of the tolerance, and the shade above it."""
    if record.threshold is None:
        return
    y = axes.y(record.threshold)
    yield tag("rect", x=_LEFT, y=_TOP, width=_RIGHT - _LEFT, height=y - _TOP, class_="beyond")
    yield line(_LEFT, y, _RIGHT, y, "limit")
    text = f"limit {record.threshold:g}"
    if record.route is None:  # A model that moved is not timed, so its mark is at the right.
        yield label(_LEFT + 4, y - 6, text, "start", "strong")
    else:
        yield label(_RIGHT - 4, y - 6, text, "end", "strong")


def _legend(record: Record, points: Sequence[_Point]) -> Element:
    words = {"ok": "accurate", "inaccurate": "inaccurate", "chosen": chosen_word(record), "pin": "pin, as recorded"}
    kinds = {point.kind for point in points}
    keys = []
    for kind, word in words.items():
        if kind in kinds:
            keys.append(tag("span", tag("svg", _mark(kind, 14, 14), viewBox="0 0 28 28", aria_hidden="true"), word))
    return tag("div", *keys, class_="legend")


def _points(record: Record) -> Iterator[_Point]:
    trials = _without_drift(record.trials)
    for number, trial in enumerate(trials, 1):
        if trial.status is Verdict.OK:
            yield _Point("ok", str(number), trial)
        elif trial.status not in DID_NOT_RUN:
            yield _Point("inaccurate", str(number), trial)
    if record.pinned:
        yield _Point("pin", "pin", record.pinned)
    if record.threshold is not None and (record.route is not None or record.worst_samples):
        chosen = Trial(record.route or "", Verdict.OK, record.loss, record.latency_ms)
        if not record.from_pin:  # The winner of today's search is marked where its trial is.
            chosen = next((trial for trial in trials if trial.route == record.route), chosen)
        yield _Point("chosen", chosen_word(record), chosen)


def _without_drift(trials: list[Trial]) -> list[Trial]:
    """A machine's speed drifts in a sweep, so each route is placed by the paired speed-up that ranked it."""
    defaults = [trial.latency_ms * trial.speedup for trial in trials if trial.latency_ms and trial.speedup]
    if not defaults:
        return trials
    default_ms = statistics.median(defaults)
    placed = []
    for trial in trials:
        if trial.speedup:
            trial = replace(trial, latency_ms=default_ms / trial.speedup)
        placed.append(trial)
    return placed


def _cautions(record: Record) -> Iterator[str]:
    if sum(bool(trial.speedup) for trial in record.trials) > 1:
        yield "A route's time is the default route's over its paired speed-up."
    if record.from_pin and record.trials:
        yield "The routes are as pinned, not measured today."
    broken = sum(trial.status in DID_NOT_RUN for trial in record.trials)
    if broken:
        yield f"Not drawn: {counted(broken, 'route')} that did not run."
    limit = record.threshold
    if limit and any(_is_on_the_wrong_side(trial, limit) for trial in record.trials):
        yield "A route on the unexpected side of the limit was decided by another tolerance, or by a fault."


def _is_on_the_wrong_side(trial: Trial, limit: float) -> bool:
    if not trial.loss:
        return False
    return (trial.loss < limit) != (trial.status is Verdict.OK)


class _Axes:
    """The scales of time and loss. Each gives up a lane at its end for the figures that it cannot hold."""

    def __init__(self, trials: Sequence[Trial], limit: float | None) -> None:
        losses = [trial.loss for trial in trials]
        if limit is not None:
            losses.append(limit)
        self._zero = any(loss is not None and loss <= 0 for loss in losses)
        self._infinite = None in losses
        bottom = _BOTTOM - _LANE * self._zero
        top = _TOP + _LANE * self._infinite
        positive = [loss for loss in losses if loss is not None and loss > 0]
        self._y = scale.logarithmic(positive or [1], bottom, top)

        times = [trial.latency_ms for trial in trials if trial.latency_ms]
        self._untimed = len(times) < len(trials)
        right = _RIGHT - 3 * _LANE * self._untimed
        self._x: scale.Scale | None = None
        if times:
            fit = scale.logarithmic if max(times) > 30 * min(times) else scale.linear
            self._x = fit(times, _LEFT, right)

    def place(self, trial: Trial) -> tuple[float, float]:
        return self.x(trial.latency_ms), self.y(trial.loss)

    def x(self, ms: float | None) -> float:
        if self._x is None or not ms:
            return _RIGHT - _LANE
        return self._x(ms)

    def y(self, loss: float | None) -> float:
        if loss is None:
            return _TOP + _LANE / 3
        if loss > 0:
            return self._y(loss)
        return _BOTTOM - _LANE / 2

    def lines(self, loss: str) -> Iterator[Element]:
        """The grid and its labels. `loss` is the title of the vertical axis."""
        levels = {f"{tick:g}": self.y(tick) for tick in self._y.ticks}
        if self._zero:
            levels["0"] = self.y(0)
        if self._infinite:
            levels["inf"] = self.y(None)
        for text, y in levels.items():
            yield line(_LEFT, y, _RIGHT, y, "grid")
            yield label(_LEFT - 8, y + 4, text, "end")
        columns = {}
        if self._x:
            columns = {f"{tick:g}": self._x(tick) for tick in self._x.ticks}
        if self._untimed:
            columns["not timed"] = self.x(None)
        for text, x in columns.items():
            yield line(x, _TOP, x, _BOTTOM, "grid")
            yield label(x, _BOTTOM + 18, text)
        yield label((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "latency, ms")
        yield tag("g", label(0, 0, loss), transform=f"translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)")


def _mark(kind: str, x: float, y: float, title: str = "") -> Element:
    mark = tag("path", d=_SHAPES[kind], transform=f"translate({x:.1f} {y:.1f})", class_=f"mark {kind}")
    if title:
        mark.append(tag("title", title))
    return mark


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
            level = _level_of_word(point, y)
            taken.append((x + 12, y))
            taken += [(x + shift, level - 4) for shift in (-24, -12, 0, 12, 24)]
            yield label(x, level, point.name, kind="strong")
    if len(points) > _MOST_NUMBERED:
        return
    for point, (x, y) in zip(points, places, strict=True):
        is_free = all(abs(x + 14 - other_x) > 12 or abs(y - other_y) > 10 for other_x, other_y in taken)
        if point.kind in ("ok", "inaccurate") and is_free:
            taken.append((x + 14, y))
            yield label(x + 8, y + 4, point.name, "start")


def _level_of_word(point: _Point, y: float) -> float:
    """The pin's word goes above its mark. The chosen engine's goes below, or above the pin's if it has no room."""
    if point.kind == "pin":
        return y - 17
    if y < _BOTTOM - _LANE:
        return y + 27
    return y - 30
