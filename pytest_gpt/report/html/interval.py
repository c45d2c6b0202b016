"""A timed figure with its interval, beside its limit: the race and the budget."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from pytest_gpt.core.budget import Budget
from pytest_gpt.core.race import Race
from pytest_gpt.report.html import scale
from pytest_gpt.report.html.markup import drawing, label, line, tag

_WIDTH, _HEIGHT = 400, 92
_LEFT, _RIGHT, _TOP, _BOTTOM = 30, 370, 20, 68
_MIDDLE = (_TOP + _BOTTOM) / 2


def race(result: Race, name: str = "") -> Element:
    ratio = result.ratio
    caption = (
        f"{result}. The bar is the 98% interval, from {result.pairs} pairs in {result.loads} loads at shape "
        f"{result.shape}, by {result.clock} time. At 1 the engines are level."
    )
    title = f"{_titled('Race', name)}: time over the pin's"
    return _figure(title, caption, (ratio.low, ratio.value, ratio.high), result.limit, level=1)


def budget(result: Budget, name: str = "") -> Element:
    caption = f"{result}. From {result.calls} calls at shape {result.shape}."
    title = f"{_titled('Budget', name)}, ms"
    return _figure(title, caption, (result.low_ms, result.ms, result.high_ms), result.limit_ms)


def _titled(kind: str, name: str) -> str:
    if not name:
        return kind
    return f"{kind} of {name}"


def _figure(
    title: str, caption: str, span: tuple[float, float, float], limit: float, level: float | None = None
) -> Element:
    """Draw a `span` of low, value and high beside its limit. `level` marks where two engines are equal."""
    x = scale.linear([*span, limit, level or limit], _LEFT, _RIGHT)
    low, value, high = map(x, span)
    chart = drawing(
        _WIDTH,
        _HEIGHT,
        f"{title}: {caption}",
        *(line(x(tick), _TOP, x(tick), _BOTTOM, "grid") for tick in x.ticks),
        *(label(x(tick), _BOTTOM + 18, f"{tick:g}") for tick in x.ticks),
        tag("rect", x=x(limit), y=_TOP, width=_RIGHT - x(limit), height=_BOTTOM - _TOP, class_="beyond"),
        line(x(level), _TOP, x(level), _BOTTOM, "level") if level else None,
        line(x(limit), _TOP, x(limit), _BOTTOM, "limit"),
        label(x(limit), _TOP - 6, f"limit {limit:.4g}", kind="strong"),
        line(low, _MIDDLE, high, _MIDDLE, "span"),
        *(line(end, _MIDDLE - 8, end, _MIDDLE + 8, "cap") for end in (low, high)),
        tag("circle", cx=value, cy=_MIDDLE, r=4, class_="estimate"),
    )
    return tag("figure", tag("h3", title), chart, tag("figcaption", caption), class_="interval")
