"""A guard's explanation on the page: a bar for each layer and each operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from pytest_gpt.core.explanation import Explanation, LayerLoss
from pytest_gpt.core.problem import counted
from pytest_gpt.report import explanation as words
from pytest_gpt.report.html.markup import Child, table, tag

_MOST_OPEN = 12
"""Further rows are folded away."""


def section(found: Explanation) -> Element:
    tables = []
    if found.layers:
        tables.append(_layers(found))
    if found.operators:
        tables.append(_operators(found))
    if not found.about_accuracy:  # What matters most comes first.
        tables.reverse()
    sentences = [tag("p", sentence) for sentence in words.sentences(found)]
    return tag("div", tag("h3", "Explanation"), *sentences, *tables, class_="explanation")


def _layers(found: Explanation) -> Element:
    full = max(layer.loss or 0 for layer in found.layers)
    if any(layer.loss is None for layer in found.layers):
        full *= 2  # An infinite loss fills its bar, so no other may fill more than half.
    rows: list[list[Child]] = [
        [_loss_bar(layer, full or 1), *words.layer_cells(found, layer)] for layer in found.layers
    ]
    return tag("div", *_tables(words.layers_caption(found), words.layer_head(found), rows, "layer"), class_="layers")


def _loss_bar(layer: LayerLoss, full: float) -> Element:
    if layer.loss is None:
        return _bar(1, "bad")
    over = layer.limit is not None and layer.loss > 0 and layer.loss >= layer.limit
    return _bar(layer.loss / full, "bad" if over else "")


def _operators(found: Explanation) -> Element:
    full = max(max(one.ms, one.pinned_ms or 0) for one in found.operators) or 1
    compared = found.pinned_call_ms is not None
    rows: list[list[Child]] = []
    for one in found.operators:
        bars = [_bar(one.ms / full, "bad" if one.worse else "")]
        if compared and one.pinned_ms is not None:
            bars.append(_bar(one.pinned_ms / full, "pinned"))
        rows.append([tag("div", *bars), *words.operator_cells(one)])
    parts = list(_tables(words.operators_caption(found), words.operator_head(found), rows, "operator"))
    if compared:
        parts.append(tag("p", "The thin bar is the pinned engine's.", class_="quiet"))
    return tag("div", *parts, class_="operators")


def _tables(caption: str, head: list[str], rows: Sequence[Sequence[Child]], noun: str) -> Iterator[Element]:
    """The caption, a table of the first rows, and a folded one of the rest. Each row starts with its bar."""
    numeric = tuple(range(1, len(head) - 1))
    head = ["", *head]
    yield tag("p", caption, class_="quiet")
    yield table(head, rows[:_MOST_OPEN], numeric)
    rest = rows[_MOST_OPEN:]
    if rest:
        yield tag("details", tag("summary", counted(len(rest), f"more {noun}")), table(head, rest, numeric))


def _bar(share: float, kind: str) -> Element:
    return tag("div", tag("div", style=f"width:{max(share, 0):.1%}"), class_=f"length {kind}".strip())
