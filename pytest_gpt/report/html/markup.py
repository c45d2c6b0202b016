"""Elements of HTML and SVG. The page is built as a tree, so no text can turn into markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from pytest_gpt.core.text import printable
from pytest_gpt.core.verdicts import Status

Child = Element | str | None

_SIGNS = {Status.PASSED: "✓", Status.FAILED: "✗", Status.UNDECIDED: "?", Status.NOT_CHECKED: "○", Status.WAIVED: "!"}


def tag(name: str, /, *children: Child, **attributes: str | float) -> Element:
    """An element. `class_` is written as class and `text_anchor` as text-anchor. A child that is None is left out."""
    element = Element(name)
    for key, value in attributes.items():
        text = printable(value) if isinstance(value, str) else f"{round(value, 1):g}"
        element.set(key.rstrip("_").replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):  # ElementTree keeps text that follows a child on that child.
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def table(head: Sequence[str], rows: Iterable[Sequence[Child]], numeric: tuple[int, ...] = ()) -> Element:
    """A table that scrolls if it is too wide. The columns whose index is in `numeric` are aligned to the right."""

    def row(kind: str, children: Sequence[Child]) -> Element:
        cells = [tag(kind, child) for child in children]
        for index, cell in enumerate(cells):
            if index in numeric:
                cell.set("class", "number")
        return tag("tr", *cells)

    parts = []
    if head:
        parts.append(tag("thead", row("th", head)))
    parts.append(tag("tbody", *(row("td", cells) for cells in rows)))
    return scrolling(tag("table", *parts))


def scrolling(wide: Element) -> Element:
    return tag("div", wide, class_="scroll")


def badge(status: Status, text: str = "") -> Element:
    """A status as a sign and a word, so that it can be read without its colour."""
    return tag("span", f"{_SIGNS[status]} {text or status}", class_=f"badge {status.replace(' ', '-')}")


def drawing(width: int, height: int, description: str, *children: Child) -> Element:
    return tag("svg", *children, viewBox=f"0 0 {width} {height}", role="img", aria_label=description)


def label(x: float, y: float, text: str, anchor: str = "middle", kind: str = "tick") -> Element:
    return tag("text", text, x=x, y=y, text_anchor=anchor, class_=kind)


def line(x1: float, y1: float, x2: float, y2: float, kind: str) -> Element:
    return tag("line", x1=x1, y1=y1, x2=x2, y2=y2, class_=kind)
