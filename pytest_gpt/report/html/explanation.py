"""A guard's explanation on the page: a bar for each layer and each operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from pytest_gpt.core.explanation import Explanation
from pytest_gpt.core.problem import counted
from pytest_gpt.report import explanation as words
from pytest_gpt.report.html.markup import Child, table, tag

_MOST_OPEN = 12


def section(found: Explanation) -> Element:
    tables = [_layers(found) if found.layers else None, _operators(found) if found.operators else None]
    return tag(
        "div",
        tag("h3", "Explanation"),
        *(tag("p", sentence) for sentence in words.sentences(found)),
        *(tables if found.about_accuracy else reversed(tables)),
        class_="explanation",
    )


def _layers(found: Explanation) -> Element:
    """A loss that no number describes fills its bar."""
    most = max(layer.loss or 0 for layer in found.layers) * (2 if any(one.loss is None for one in found.layers) else 1)
    rows: list[list[Child]] = []
    for layer in found.layers:
        over = layer.loss is None or (layer.limit is not None and layer.loss > 0 and layer.loss >= layer.limit)
        bar = _bar(1 if layer.loss is None else layer.loss / (most or 1), "bad" if over else "")
        rows.append([bar, *words.layer_cells(found, layer)])
    return tag("div", *_tables(words.layers_caption(found), words.layer_head(found), rows, "layer"), class_="layers")


def _operators(found: Explanation) -> Element:
    most = max(max(one.ms, one.pinned_ms or 0) for one in found.operators) or 1
    rows: list[list[Child]] = []
    for one in found.operators:
        pinned = None if found.pinned_call_ms is None or one.pinned_ms is None else _bar(one.pinned_ms / most, "pinned")
        bars = tag("div", _bar(one.ms / most, "bad" if one.worse else ""), pinned)
        rows.append([bars, *words.operator_cells(one)])
    parts = _tables(words.operators_caption(found), words.operator_head(found), rows, "operator")
    legend = None if found.pinned_call_ms is None else tag("p", "The thin bar is the pinned engine's.", class_="quiet")
    return tag("div", *parts, legend, class_="operators")


def _tables(caption: str, head: list[str], rows: Sequence[Sequence[Child]], noun: str) -> Iterator[Element]:
    head, numeric = ["", *head], tuple(range(1, len(head) - 1))
    yield tag("p", caption, class_="quiet")
    yield table(head, rows[:_MOST_OPEN], numeric)
    if rest := rows[_MOST_OPEN:]:
        yield tag("details", tag("summary", counted(len(rest), f"more {noun}")), table(head, rest, numeric))


def _bar(share: float, kind: str) -> Element:
    return tag("div", tag("div", style=f"width:{max(share, 0):.1%}"), class_=f"length {kind}".strip())
