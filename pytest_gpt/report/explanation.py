"""An explanation in words. The terminal, the job summary and the page all take theirs from here."""

from __future__ import annotations

import json
from collections.abc import Iterator

from pytest_gpt.core.explanation import Explanation, LayerLoss, OperatorChange
from pytest_gpt.core.problem import counted, listing
from pytest_gpt.core.text import one_line
from pytest_gpt.report import figures
from pytest_gpt.report.text_table import table

_MOST_ROWS = 5
_MOST_VERBOSE_ROWS = 20


def lines(found: Explanation, verbose: bool = False) -> list[str]:
    """The explanation as lines of text."""
    most = _MOST_VERBOSE_ROWS if verbose else _MOST_ROWS
    layers = []
    if found.layers:
        rows = [layer_cells(found, layer) for layer in found.layers]
        layers = [layers_caption(found), *_table(layer_head(found), rows, most, "layer")]
    operators = []
    if found.operators:
        rows = [operator_cells(operator) for operator in found.operators]
        operators = [operators_caption(found), *_table(operator_head(found), rows, most, "operator")]
    # What matters most comes last, next to what to do.
    tables = operators + layers if found.about_accuracy else layers + operators
    return [one_line(line) for line in (*tables, *sentences(found))]


def _table(head: list[str], rows: list[list[str]], most: int, noun: str) -> Iterator[str]:
    numeric = tuple(range(len(head) - 2))
    for line in table([head, *rows[:most]], numeric):
        yield f"  {line}"
    if len(rows) > most:
        yield f"  and {counted(len(rows) - most, f'more {noun}')}"


def layers_caption(found: Explanation) -> str:
    what = "each one's change since the pin" if found.moved else "each"
    measure = "loss"
    if found.layers[0].limit is None:  # The guard's tolerance could not be used.
        measure = found.layers[0].metric
    return f"Layers, by the {measure} that {what} causes alone, on {found.layers_on}:"


def layer_head(found: Explanation) -> list[str]:
    """The head of the table of layers. The last two columns are words, and all others numbers."""
    numbers = ["loss", "of the limit"]
    if _was_searched(found):
        numbers.append("in the search")
    return [*numbers, "precision", "layer"]


def layer_cells(found: Explanation, layer: LayerLoss) -> list[str]:
    share = "-"
    if layer.limit and layer.loss is not None:
        share = f"{layer.loss / layer.limit:,.0%}"
    numbers = [figures.measured_loss(layer.loss), share]
    if _was_searched(found):
        numbers.append(figures.number(layer.searched_loss))
    return [*numbers, layer.precision or "-", layer.name]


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
    if found.pinned_call_ms is None:
        return ["ms", "pinned", "operator", ""]
    return ["ms", "pinned", "operator", "change"]


def operator_cells(operator: OperatorChange) -> list[str]:
    return [figures.number(operator.ms), figures.number(operator.pinned_ms), operator.name, operator.change]


def sentences(found: Explanation) -> Iterator[str]:
    """What the tables do not show: an overflow, a confirmed remedy, and what could not be found out."""
    if found.moved and len(found.layers) > 1:
        yield "A layer that did not change still shows what the pinned engine's precision costs it."
    overflow = found.overflow
    if overflow:
        span = f"{figures.number(overflow.low)} to {figures.number(overflow.high)}"
        yield (
            f'"{overflow.tensor}", in the layer {overflow.layer}, is the first tensor that {overflow.fault}: in the '
            f"source model it spans {span}, and {overflow.precision} ends at {figures.number(overflow.limit)}."
        )
    remedy = found.remedy
    if remedy:
        figure = f"loss {figures.number(remedy.loss)}, limit {remedy.limit:g}"
        yield f"Confirmed: a build with {listing(remedy.restored, 3)} in fp32 passes, at {figure}."
    for gap in found.gaps:
        yield f"{gap[:1].upper()}{gap[1:].removesuffix('.')}."


def steps(found: Explanation, test: str = "") -> Iterator[str]:
    """Advice to paste: the route that was confirmed to pass, for each part."""
    if found.remedy is None:
        return
    for part, route in found.remedy.routes.items():
        pasted = f"routes={json.dumps(route)}"
        if part:
            pasted = f"Part(..., {pasted})"
        advice = "Use this route"
        owners = [name for name in (part, test) if name]
        if owners:
            advice += f" for {' in '.join(owners)}"
        yield one_line(f"{advice}, which passes:  {pasted}")
