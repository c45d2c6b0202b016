"""The page of `pytest-gpt log`: loss and speed over the commits, and what each commit changed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from pytest_gpt.core.problem import counted
from pytest_gpt.core.verdicts import Status
from pytest_gpt.report import figures, listings
from pytest_gpt.report.history import Change, History
from pytest_gpt.report.html import scale
from pytest_gpt.report.html.markup import Child, badge, drawing, label, line, table, tag
from pytest_gpt.report.html.page import whole

_WIDTH, _HEIGHT = 520, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 510, 14, 200
_MOST_LABELS = 7
_RINGED = "A ring marks a commit that accepted something or weakened the guard."
_SPEED = (
    "Each point is the one before it, divided by the ratio of their race. The line starts again at 1 where an engine "
    "was not raced against a committed one."
)


@dataclass(frozen=True)
class _Dot:
    """A commit's figure in a chart."""

    x: float
    change: Change
    value: float


def document(history: History) -> str:
    changes = history.changes[::-1]
    parts = [
        tag("header", tag("h1", "pytest-gpt log"), tag("p", f"{history.title}: {counted(len(changes), 'change')}."))
    ]
    parts += [tag("p", badge(Status.WAIVED, gap), class_="caveat") for gap in history.gaps]
    if any(one.route is not None for one in changes):
        caption = f"The dashed line is the limit. {_RINGED}"
        loss = _chart("loss", "Loss", caption, changes, lambda one: one.loss, is_loss=True)
        speed = _chart("speed", "Relative speed", _SPEED, changes, lambda one: one.relative_speed)
        parts.append(tag("section", tag("div", loss, speed, class_="columns")))
    rows: list[list[Child]] = [[*listings.change_cells(change), _details(change)] for change in history.changes]
    parts.append(
        tag("section", table([*listings.CHANGE_COLUMNS, "what changed"], rows, listings.CHANGE_NUMBERS), id="changes")
    )
    return whole(f"pytest-gpt log: {history.title}", *parts)


def _details(change: Change) -> Element:
    lines = (tag("div", tag("span", f"{name} ", class_="quiet"), text) for name, text in listings.change_lines(change))
    return tag("div", tag("strong", change.subject), *lines)


def _chart(
    name: str,
    title: str,
    caption: str,
    changes: Sequence[Change],
    figure: Callable[[Change], float | None],
    is_loss: bool = False,
) -> Element | None:
    """One figure over the commits, oldest first. None if no commit has it."""
    step = (_RIGHT - _LEFT) / len(changes)
    places = [(_LEFT + step * (index + 0.5), change) for index, change in enumerate(changes)]
    dots = []
    limits = []
    for x, change in places:
        value = figure(change)
        if value is None:
            continue
        dots.append(_Dot(x, change, max(value, 0)))
        if is_loss and change.threshold is not None:
            limits.append((x, change.threshold))
    if not dots:
        return None
    y = scale.linear([dot.value for dot in dots] + [limit for _, limit in limits], _BOTTOM, _TOP)
    labelled = places[:: -math.ceil(len(changes) / _MOST_LABELS)]  # From the newest, so that it always has its label.
    chart = drawing(
        _WIDTH,
        _HEIGHT,
        f"{title} over the commits, oldest first",
        *(line(_LEFT, y(tick), _RIGHT, y(tick), "grid") for tick in y.ticks),
        *(label(_LEFT - 8, y(tick) + 4, f"{tick:g}", "end") for tick in y.ticks),
        *(label(x, _BOTTOM + 20, change.label) for x, change in labelled),
        *(line(x - step / 2, y(limit), x + step / 2, y(limit), "limit") for x, limit in limits),
        *_marks(dots, y, is_loss),
    )
    return tag("figure", tag("h3", title), chart, tag("figcaption", caption), id=name)


def _marks(dots: Sequence[_Dot], y: scale.Scale, is_loss: bool) -> Iterator[Element]:
    for before, after in itertools.pairwise(dots):
        # Two speeds can be compared only if both are relative to the same engine.
        if is_loss or before.change.since == after.change.since:
            yield line(before.x, y(before.value), after.x, y(after.value), "level")
    for dot in dots:
        change = dot.change
        if change.accepted or change.weaker:
            yield tag("circle", cx=dot.x, cy=y(dot.value), r=8, class_="mark inaccurate")
        hint = tag("title", f"{change.label} {change.subject}: {figures.number(dot.value)}")
        yield tag("circle", hint, cx=dot.x, cy=y(dot.value), r=4, class_="mark ok")
