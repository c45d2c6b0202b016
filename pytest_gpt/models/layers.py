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

_WEIGHTED = ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "Attention", "Einsum", "FusedMatMul")


def nodes_in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The graph's nodes. Each If is followed by those of its branches, where a merged decoder has all its layers."""
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for branch in branches(node):
            nodes += nodes_in_order(branch)
    return nodes


def branches(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    if node.op_type != "If":
        return []
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def owners(graph: onnx.GraphProto, with_branches: bool = False) -> list[str | None]:
    """The layer of each of the graph's nodes, or of its `nodes_in_order`. It is None before the first layer."""
    nodes = nodes_in_order(graph) if with_branches else list(graph.node)
    uses = Counter(node.name for node in nodes)
    constants = {""}
    for own in (graph, *(branch for node in nodes for branch in branches(node))):
        constants.update(tensor.name for tensor in own.initializer)
    # For each value, the index and the name of its layer. Where two layers meet, the later one goes on.
    layer_of: dict[str, tuple[int, str]] = {}
    found: list[str | None] = []
    for index, node in enumerate(nodes):
        owner = max((layer_of[name] for name in node.input if name in layer_of), default=None)
        if constants.issuperset(node.input) and not branches(node):
            constants.update(node.output)
        elif node.op_type in _WEIGHTED and not constants.isdisjoint(node.input[:2]):
            layer = node.name
            if not layer or uses[layer] > 1:
                layer = node.output[0]  # Unlike a node's name, an output's is always unique.
            owner = index, layer
        if owner is None:
            found.append(None)
        else:
            layer_of.update(dict.fromkeys(node.output, owner))
            found.append(owner[1])
    return found


def names(graph: onnx.GraphProto) -> list[str]:
    """The graph's layers, in order."""
    return list(dict.fromkeys(owner for owner in owners(graph, with_branches=True) if owner))


def knob(layer: str) -> str:
    """The knob for this layer alone. What has a meaning in a route is written as %XX."""
    return PREFIX + quote(layer, safe="/:,+()")


def name_in(knob: str) -> str:
    """The inverse of `knob`."""
    return unquote(knob.removeprefix(PREFIX))


def families(layers: Iterable[str]) -> dict[str, list[str]]:
    """Group the layers whose names differ only in their numbers, by a knob that has # for each number.

    A layer that is alone in its family keeps its own knob.
    """
    by_pattern: dict[str, list[str]] = {}
    for layer in layers:
        pieces = [knob(piece).removeprefix(PREFIX) for piece in re.split(r"[0-9]+", layer)]
        by_pattern.setdefault(PREFIX + "#".join(pieces), []).append(layer)
    found = {}
    for pattern, members in by_pattern.items():
        if len(members) == 1:
            found[knob(members[0])] = members
        else:
            found[pattern] = members
    return found


def covers(name: str, layer: str) -> bool:
    """Whether the knob with this name applies to the layer."""
    pieces = name.removeprefix(PREFIX).split("#")
    pattern = "[0-9]+".join(re.escape(unquote(piece)) for piece in pieces)
    return bool(re.fullmatch(pattern, layer))
