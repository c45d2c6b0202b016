"""A graph's layers, and how a route names them without a group: `-precision:@NAME`.

A layer is a node that multiplies by weights, with the nodes that follow from it up to the next such node. Stored
routes rely on this definition.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

if TYPE_CHECKING:
    import onnx

PREFIX = "-precision:@"

_WEIGHTED = ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "Attention")


def owners(graph: onnx.GraphProto) -> list[str | None]:
    """Each node's layer; None before the first. A node without a name of its own goes by its output's."""
    uses = Counter(node.name for node in graph.node)
    constant = {"", *(tensor.name for tensor in graph.initializer)}
    latest: dict[str, tuple[int, str]] = {}
    found: list[str | None] = []
    for index, node in enumerate(graph.node):
        owner = max((latest[name] for name in node.input if name in latest), default=None)
        if constant.issuperset(node.input):
            constant.update(node.output)
        elif node.op_type in _WEIGHTED and not constant.isdisjoint(node.input[:2]):
            owner = index, node.name if node.name and uses[node.name] == 1 else node.output[0]
        latest.update(dict.fromkeys(node.output, owner) if owner else {})
        found.append(owner[1] if owner else None)
    return found


def names(graph: onnx.GraphProto) -> list[str]:
    return list(dict.fromkeys(filter(None, owners(graph))))


def knob(layer: str) -> str:
    """The knob for this layer alone. What has a meaning in a route is written as %XX."""
    return PREFIX + quote(layer, safe="/:,+()")


def name_in(knob: str) -> str:
    """The inverse of `knob`."""
    return unquote(knob.removeprefix(PREFIX))


def families(layers: Iterable[str]) -> dict[str, list[str]]:
    """The layers that repeat, by a knob that has # for each number in their names. A lone layer keeps its own knob."""
    grouped: dict[str, list[str]] = {}
    for layer in layers:
        pattern = "#".join(knob(part).removeprefix(PREFIX) for part in re.split(r"[0-9]+", layer))
        grouped.setdefault(PREFIX + pattern, []).append(layer)
    return {(name if len(members) > 1 else knob(members[0])): members for name, members in grouped.items()}


def covers(name: str, layer: str) -> bool:
    """Whether the knob with this name applies to the layer."""
    parts = name.removeprefix(PREFIX).split("#")
    return bool(re.fullmatch("[0-9]+".join(re.escape(unquote(part)) for part in parts), layer))
