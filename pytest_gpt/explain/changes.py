"""Two profiles side by side: what got slower, what appeared, and what lost a fusion or its precision."""

from __future__ import annotations

import bisect
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from pytest_gpt.core.explanation import OperatorChange
from pytest_gpt.core.problem import listing
from pytest_gpt.explain.matching import PRODUCT, Matched

_CONVERSION = re.compile(r"Reorder\w*|Reformat|Cast|Convert|Transpose|(Dynamic|De)?[Qq]uantizeLinear")
SAME_SPEED = 0.05
_NEGLIGIBLE = 0.002
"""Of the whole call."""
_RESOLUTION_MS = 0.0025
"""Profilers count whole microseconds."""


@dataclass
class _Row:
    today: list[Matched] = field(default_factory=list)
    pinned: list[Matched] = field(default_factory=list)


def alone(profile: Sequence[Matched]) -> list[OperatorChange]:
    times: dict[tuple[str, str], float] = {}
    for one in profile:
        times[one.name, one.layers[0]] = times.get((one.name, one.layers[0]), 0.0) + one.timed.operator.ms
    return [OperatorChange(name, layer, ms, None) for (name, layer), ms in times.items()]


def compared(today: Sequence[Matched], pinned: Sequence[Matched]) -> list[OperatorChange]:
    today = _charged_to_their_causes(today, pinned)
    groups, least_ms = _fused_together([*today, *pinned]), max(_NEGLIGIBLE * _ms(pinned), _RESOLUTION_MS)
    by_layer: dict[str, _Row] = {}
    for one in today:
        by_layer.setdefault(groups[one.layers[0]], _Row()).today.append(one)
    for one in pinned:
        by_layer.setdefault(groups[one.layers[0]], _Row()).pinned.append(one)
    return [
        OperatorChange(name, layer, _ms(row.today), _ms(row.pinned), *_change(row, least_ms))
        for layer, whole in by_layer.items()
        for name, row in _rows(layer, whole).items()
    ]


def _charged_to_their_causes(today: Sequence[Matched], pinned: Sequence[Matched]) -> list[Matched]:
    """A layer that changes its type or layout needs conversions, which may go by the names of its neighbours."""
    unpaired, new = Counter((one.layers[0], _identity(one)) for one in pinned), []
    for place, one in enumerate(today):
        unpaired[key := (one.layers[0], _identity(one))] -= 1
        new += [place] if unpaired[key] < 0 else []
    causes = [place for place in new if not _CONVERSION.fullmatch(today[place].timed.operator.kind)]
    changed, charged = {layer for place in causes for layer in today[place].layers}, list(today)
    for place in new if causes else ():
        if changed.isdisjoint(today[place].layers):
            after = bisect.bisect(causes, place)
            layer = today[min(causes[max(after - 1, 0) : after + 1], key=lambda cause: abs(cause - place))].layers[0]
            name = f"{today[place].timed.operator.kind} in {layer}"
            charged[place] = replace(today[place], name=name, nodes=frozenset(), layers=(layer,))
    return charged


def _fused_together(operators: Sequence[Matched]) -> dict[str, str]:
    """Layers that either engine runs as one can only be compared as one."""
    groups: dict[str, tuple[str, ...]] = {}
    for one in operators:
        group = tuple(dict.fromkeys(member for layer in one.layers for member in groups.get(layer, (layer,))))
        groups |= dict.fromkeys(group, group)
    return {layer: " + ".join(group) if len(group) <= 3 else listing(group, 2) for layer, group in groups.items()}


def _rows(layer: str, whole: _Row) -> dict[str, _Row]:
    """An operator that both have stands by itself. Several others are one change, under the layer's name."""
    rows: dict[str, _Row] = {}
    new, unpaired = [], {id(one): one for one in whole.pinned}
    waiting: dict[object, list[Matched]] = {}
    for one in whole.pinned:
        waiting.setdefault(_identity(one), []).append(one)
    for one in whole.today:
        if twins := waiting.get(_identity(one)):
            row = rows.setdefault(one.name, _Row())
            row.today.append(one)
            row.pinned.append(unpaired.pop(id(twins.pop(0))))
        else:
            new.append(one)
    for one in new:
        rows.setdefault(layer if len(new) + len(unpaired) > 1 else one.name, _Row()).today.append(one)
    for one in unpaired.values():
        rows.setdefault(layer if len(new) + len(unpaired) > 1 else one.name, _Row()).pinned.append(one)
    return rows


def _identity(one: Matched) -> object:
    operator = one.timed.operator
    return one.nodes, operator.kind or (one.nodes or operator.name), operator.precision


def _change(row: _Row, least_ms: float) -> tuple[str, bool]:
    """In words, and whether it is for the worse."""
    if not (row.today and row.pinned):
        return "appeared" if row.today else "is gone", bool(row.today)
    extra = _ms(row.today) - _ms(row.pinned)
    noise = sum(one.timed.noise_ms for one in (*row.today, *row.pinned)) / 2
    clear = abs(extra) > max(noise, least_ms, SAME_SPEED * _ms(row.pinned))
    words = next(_differences(row), ("slower" if extra > 0 else "faster") if clear else "")
    return words, bool(words) and not (clear and extra < 0)


def _differences(row: _Row) -> Iterator[str]:
    """The most telling first."""
    yield from _recast(row)
    ours, theirs = (_main(side).timed.operator.shape for side in (row.today, row.pinned))
    if ours and theirs and _elements(ours) != _elements(theirs):  # Not just another layout.
        yield f"gives {ours}, and the pinned one {theirs}"
    now, before = (Counter(one.timed.operator.kind or one.name for one in side) for side in (row.today, row.pinned))
    new, gone = (listing(list(kinds), 5) for kinds in (now - before, before - now))
    if len(row.today) > len(row.pinned):
        replaced = {_identity(one) for one in row.pinned} - {_identity(one) for one in row.today}
        if gone:
            yield f"lost a fusion: {gone} is now {new}"
        yield f"lost a fusion with {new}" if replaced else f"gained {new}"
    elif new or gone:
        yield f"{gone} is now {new}" if new and gone else f"does without {gone}"


def _recast(row: _Row) -> Iterator[str]:
    now, before = (_main(side).timed.operator.precision for side in (row.today, row.pinned))
    if now != before and now and before:
        yield f"fell back to fp32 from {before}" if now == "fp32" else f"runs in {now}, and the pinned one in {before}"


def _elements(shape: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", shape)))


def _main(operators: Sequence[Matched]) -> Matched:
    return max(operators, key=lambda one: (bool(PRODUCT.search(one.timed.operator.kind)), one.timed.operator.ms))


def _ms(operators: Sequence[Matched]) -> float:
    return float(sum(one.timed.operator.ms for one in operators))
