"""An explanation in words. The terminal, the job summary and the page all take theirs from here."""

from __future__ import annotations

import json
from collections.abc import Iterator

from pytest_gpt.core.explanation import Explanation, LayerLoss, OperatorChange
from pytest_gpt.core.problem import counted, listing
from pytest_gpt.core.text import one_line
from pytest_gpt.report import figures
from pytest_gpt.report.text_table import table

_MOST_ROWS, _MOST_VERBOSE_ROWS = 5, 20


def lines(found: Explanation, verbose: bool = False) -> list[str]:
    """What matters most comes last, next to what to do."""
    most = _MOST_VERBOSE_ROWS if verbose else _MOST_ROWS
    layers, operators = [layer_cells(found, one) for one in found.layers], list(map(operator_cells, found.operators))
    tables = [
        [layers_caption(found), *_table(layer_head(found), layers, most, "layer")] if layers else [],
        [operators_caption(found), *_table(operator_head(found), operators, most, "operator")] if operators else [],
    ]
    first, last = reversed(tables) if found.about_accuracy else tables
    return list(map(one_line, [*first, *last, *sentences(found)]))


def _table(head: list[str], rows: list[list[str]], most: int, noun: str) -> Iterator[str]:
    yield from (f"  {line}" for line in table([head, *rows[:most]], tuple(range(len(head) - 2))))
    if len(rows) > most:
        yield f"  and {counted(len(rows) - most, f'more {noun}')}"


def layers_caption(found: Explanation) -> str:
    what = "each one's change since the pin" if found.moved else "each"
    measure = found.layers[0].metric if found.layers[0].limit is None else "loss"
    return f"Layers, by the {measure} that {what} causes alone, on {found.layers_on}:"


def layer_head(found: Explanation) -> list[str]:
    """The last two columns are words, and all others numbers."""
    return ["loss", "of the limit", *(["in the search"] if _was_searched(found) else []), "precision", "layer"]


def layer_cells(found: Explanation, layer: LayerLoss) -> list[str]:
    share = f"{layer.loss / layer.limit:,.0%}" if layer.limit and layer.loss is not None else "-"
    searched = [figures.number(layer.searched_loss)] if _was_searched(found) else []
    return [figures.measured_loss(layer.loss), share, *searched, layer.precision or "-", layer.name]


def _was_searched(found: Explanation) -> bool:
    return any(layer.searched_loss is not None for layer in found.layers)


def operators_caption(found: Explanation) -> str:
    caption = f"Operators, at {found.operators_at}: a call takes {figures.number(found.call_ms)} ms"
    if found.pinned_call_ms is not None:
        caption += f", and the pinned engine's {figures.number(found.pinned_call_ms)}"
    elif all(operator.pinned_ms is None for operator in found.operators):
        caption += ", with no pinned engine to compare"
    if found.explained is not None:
        caption += f"; those that changed explain {found.explained:.0%} of the difference"
    return caption + ":"


def operator_head(found: Explanation) -> list[str]:
    return ["ms", "pinned", "operator", "change" if found.pinned_call_ms is not None else ""]


def operator_cells(operator: OperatorChange) -> list[str]:
    return [figures.number(operator.ms), figures.number(operator.pinned_ms), operator.name, operator.change]


def sentences(found: Explanation) -> Iterator[str]:
    if found.moved and len(found.layers) > 1:
        yield "A layer that did not change still shows what the pinned engine's precision costs it."
    if overflow := found.overflow:
        span = f"{figures.number(overflow.low)} to {figures.number(overflow.high)}"
        yield (
            f'"{overflow.tensor}", in the layer {overflow.layer}, is the first tensor that {overflow.fault}: in the '
            f"source model it spans {span}, and {overflow.precision} ends at {figures.number(overflow.limit)}."
        )
    if remedy := found.remedy:
        figure = f"loss {figures.number(remedy.loss)}, limit {remedy.limit:g}"
        yield f"Confirmed: a build with {listing(remedy.restored, 3)} in fp32 passes, at {figure}."
    yield from (f"{gap[:1].upper()}{gap[1:].removesuffix('.')}." for gap in found.gaps)


def steps(found: Explanation, test: str = "") -> Iterator[str]:
    for part, route in found.remedy.routes.items() if found.remedy else ():
        owner, keyword = " in ".join(filter(None, [part, test])), f"routes={json.dumps(route)}"
        pasted = f"Part(..., {keyword})" if part else keyword
        yield one_line(f"Use this route{f' for {owner}' if owner else ''}, which passes:  {pasted}")
