"""Two profiles side by side: what got slower, what appeared, and what lost a fusion or its precision."""

from __future__ import annotations

import bisect
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_gpt.core.explanation import OperatorChange, OperatorTime
from pytest_gpt.core.problem import listing
from pytest_gpt.explain.matching import Matched, is_product

_CONVERSION = re.compile(r"Reorder\w*|Reformat|Cast|Convert|Transpose|(Dynamic|De)?[Qq]uantizeLinear")
SAME_SPEED = 0.05
"""Times that differ by a smaller share count as the same."""
_NEGLIGIBLE = 0.002
"""An operator's change is not reported if it is a smaller share of the whole call."""
_RESOLUTION_MS = 0.0025
"""Profilers count whole microseconds."""


@dataclass
class _BothSides:
    """Operators of today's engine, and those of the pinned one that they are compared with."""

    today: list[Matched] = field(default_factory=list)
    pinned: list[Matched] = field(default_factory=list)


def alone(profile: Sequence[Matched]) -> list[OperatorChange]:
    """The rows of a profile that has no other to be compared with."""
    times: dict[tuple[str, str], float] = defaultdict(float)
    for one in profile:
        times[one.name, one.layer] += one.operator.ms
    return [OperatorChange(name, layer, ms, None) for (name, layer), ms in times.items()]


def compared(today: Sequence[Matched], pinned: Sequence[Matched]) -> list[OperatorChange]:
    """A row for each operator, or group of operators, with its time in both profiles and what changed."""
    today = _charged_to_their_causes(today, pinned)
    groups = _fused_together([*today, *pinned])
    by_layer: dict[str, _BothSides] = defaultdict(_BothSides)
    for one in today:
        by_layer[groups[one.layer]].today.append(one)
    for one in pinned:
        by_layer[groups[one.layer]].pinned.append(one)
    least_ms = max(_NEGLIGIBLE * _ms(pinned), _RESOLUTION_MS)
    changes = []
    for layer, whole in by_layer.items():
        for name, row in _rows(layer, whole).items():
            words, worse = _change(row, least_ms)
            changes.append(OperatorChange(name, layer, _ms(row.today), _ms(row.pinned), words, worse))
    return changes


def _charged_to_their_causes(today: Sequence[Matched], pinned: Sequence[Matched]) -> list[Matched]:
    """Today's operators, with each new conversion moved to the nearest layer that changed.

    A layer that changes its type or layout needs conversions, which may go by the names of its neighbours.
    """
    new = _places_of_new(today, pinned)
    causes = [place for place in new if not _CONVERSION.fullmatch(today[place].operator.kind)]
    charged = list(today)
    if not causes:
        return charged
    changed_layers = {layer for place in causes for layer in today[place].layers}
    for place in new:
        if changed_layers.isdisjoint(today[place].layers):
            layer = today[_nearest(causes, place)].layer
            name = f"{today[place].operator.kind} in {layer}"
            charged[place] = replace(today[place], name=name, nodes=frozenset(), layers=(layer,))
    return charged


def _places_of_new(today: Sequence[Matched], pinned: Sequence[Matched]) -> list[int]:
    """Where today's profile has an operator that the pinned one lacks."""
    unpaired = Counter((one.layer, _identity(one)) for one in pinned)
    places = []
    for place, one in enumerate(today):
        key = one.layer, _identity(one)
        if unpaired[key]:
            unpaired[key] -= 1
        else:
            places.append(place)
    return places


def _nearest(ordered: list[int], place: int) -> int:
    after = bisect.bisect(ordered, place)
    neighbours = ordered[max(after - 1, 0) : after + 1]
    return min(neighbours, key=lambda other: abs(other - place))


def _fused_together(operators: Sequence[Matched]) -> dict[str, str]:
    """For each layer, the name of its group. Layers that either engine runs as one can only be compared as one."""
    groups: dict[str, tuple[str, ...]] = {}
    for one in operators:
        members: list[str] = []
        for layer in one.layers:
            members += groups.get(layer, (layer,))
        group = tuple(dict.fromkeys(members))
        groups |= dict.fromkeys(group, group)
    return {layer: _group_name(group) for layer, group in groups.items()}


def _group_name(layers: Sequence[str]) -> str:
    if len(layers) > 3:
        return listing(layers, 2)
    return " + ".join(layers)


def _rows(layer: str, whole: _BothSides) -> dict[str, _BothSides]:
    """A layer's rows, by name. An operator that both engines have is a row by itself."""
    rows: dict[str, _BothSides] = defaultdict(_BothSides)
    twins: dict[object, list[int]] = defaultdict(list)
    for place, one in enumerate(whole.pinned):
        twins[_identity(one)].append(place)
    new = []
    gone = dict(enumerate(whole.pinned))
    for one in whole.today:
        places = twins[_identity(one)]
        if places:
            rows[one.name].today.append(one)
            rows[one.name].pinned.append(gone.pop(places.pop(0)))
        else:
            new.append(one)
    # Several operators that came or went are one change, under the layer's name.
    unpaired = [*new, *gone.values()]
    if unpaired:
        name = layer if len(unpaired) > 1 else unpaired[0].name
        rows[name].today += new
        rows[name].pinned += gone.values()
    return rows


def _identity(one: Matched) -> object:
    """What must be equal for two engines' operators to count as the same one."""
    operator = one.operator
    return one.nodes, operator.kind or one.nodes or operator.name, operator.precision


def _change(row: _BothSides, least_ms: float) -> tuple[str, bool]:
    """What changed, in words, and whether that is for the worse. The words are empty if nothing did."""
    if not row.pinned:
        return "appeared", True
    if not row.today:
        return "is gone", False
    extra = _ms(row.today) - _ms(row.pinned)
    noise = sum(one.timed.noise_ms for one in (*row.today, *row.pinned)) / 2
    least = max(noise, least_ms, SAME_SPEED * _ms(row.pinned))
    cause = _other_precision(row) or _other_shape(row) or _other_operators(row)
    if extra < -least:
        return cause or "faster", False
    if extra > least:
        return cause or "slower", True
    return cause, bool(cause)


def _other_precision(row: _BothSides) -> str:
    now = _main(row.today).precision
    before = _main(row.pinned).precision
    if not now or not before or now == before:
        return ""
    if now == "fp32":
        return f"fell back to fp32 from {before}"
    return f"runs in {now}, and the pinned one in {before}"


def _other_shape(row: _BothSides) -> str:
    now = _main(row.today).shape
    before = _main(row.pinned).shape
    if now and before and _elements(now) != _elements(before):  # Not just another layout.
        return f"gives {now}, and the pinned one {before}"
    return ""


def _other_operators(row: _BothSides) -> str:
    now = _kinds(row.today)
    before = _kinds(row.pinned)
    new = listing(list(now - before), 5)
    gone = listing(list(before - now), 5)
    if len(row.today) > len(row.pinned):
        if gone:
            return f"lost a fusion: {gone} is now {new}"
        replaced = {_identity(one) for one in row.pinned} - {_identity(one) for one in row.today}
        if replaced:
            return f"lost a fusion with {new}"
        return f"gained {new}"
    if new and gone:
        return f"{gone} is now {new}"
    if gone:
        return f"does without {gone}"
    return ""


def _kinds(operators: Sequence[Matched]) -> Counter[str]:
    return Counter(one.operator.kind or one.name for one in operators)


def _elements(shape: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", shape)))


def _main(operators: Sequence[Matched]) -> OperatorTime:
    """The one that does the real work: the slowest product, or else the slowest of all."""
    return max((one.operator for one in operators), key=lambda operator: (is_product(operator.kind), operator.ms))


def _ms(operators: Sequence[Matched]) -> float:
    return float(sum(one.operator.ms for one in operators))
