"""The page of `pytest-gpt log`: loss and speed over the commits, and what each commit changed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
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


def document(history: History) -> str:
    changes = history.changes[::-1]
    rows: list[list[Child]] = [[*listings.change_cells(change), _details(change)] for change in history.changes]
    charts = [
        _chart("loss", "Loss", f"The dashed line is the limit. {_RINGED}", changes, lambda one: one.loss, limits=True),
        _chart("speed", "Relative speed", _SPEED, changes, lambda one: one.relative_speed),
    ]
    return whole(
        f"pytest-gpt log: {history.title}",
        tag("header", tag("h1", "pytest-gpt log"), tag("p", f"{history.title}: {counted(len(changes), 'change')}.")),
        *(tag("p", badge(Status.WAIVED, gap), class_="caveat") for gap in history.gaps),
        tag("section", tag("div", *charts, class_="columns"))
        if any(one.route is not None for one in changes)
        else None,
        tag("section", table([*listings.CHANGE_COLUMNS, "what changed"], rows, (3, 4)), id="changes"),
    )


def _details(change: Change) -> Element:
    lines = (tag("div", tag("span", f"{name} ", class_="quiet"), text) for name, text in listings.change_lines(change))
    return tag("div", tag("strong", change.subject), *lines)


def _chart(
    name: str,
    title: str,
    caption: str,
    changes: Sequence[Change],
    figure: Callable[[Change], float | None],
    limits: bool = False,
) -> Element | None:
    step = (_RIGHT - _LEFT) / len(changes)
    places = [_LEFT + step * (index + 0.5) for index in range(len(changes))]
    points = [(x, one, max(v, 0)) for x, one in zip(places, changes, strict=True) if (v := figure(one)) is not None]
    if not points:
        return None
    thresholds = [(x, one.threshold) for x, one, _ in points if limits and one.threshold is not None]
    y = scale.linear([*(value for *_, value in points), *(value for _, value in thresholds)], _BOTTOM, _TOP)
    every = math.ceil(len(changes) / _MOST_LABELS)

    def marks() -> Iterator[Element]:
        for (x1, first, before), (x2, second, after) in itertools.pairwise(points):
            if limits or first.since == second.since:
                yield line(x1, y(before), x2, y(after), "level")
        for x, one, value in points:
            if one.accepted or one.weaker:
                yield tag("circle", cx=x, cy=y(value), r=8, class_="mark inaccurate")
            hint = tag("title", f"{one.label} {one.subject}: {figures.number(value)}")
            yield tag("circle", hint, cx=x, cy=y(value), r=4, class_="mark ok")

    chart = drawing(
        _WIDTH,
        _HEIGHT,
        f"{title} over the commits, oldest first",
        *(line(_LEFT, y(tick), _RIGHT, y(tick), "grid") for tick in y.ticks),
        *(label(_LEFT - 8, y(tick) + 4, f"{tick:g}", "end") for tick in y.ticks),
        *(label(x, _BOTTOM + 20, one.label) for x, one in list(zip(places, changes, strict=True))[::-every]),
        *(line(x - step / 2, y(value), x + step / 2, y(value), "limit") for x, value in thresholds),
        *marks(),
    )
    return tag("figure", tag("h3", title), chart, tag("figcaption", caption), id=name)
