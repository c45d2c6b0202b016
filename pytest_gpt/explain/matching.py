"""From a runtime's fused and renamed operators back to the model's nodes and layers."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from pytest_gpt.core.explanation import OperatorTime
from pytest_gpt.explain.ablation_graph import HEAD
from pytest_gpt.explain.profiles import Timed
from pytest_gpt.models import layers

if TYPE_CHECKING:
    import onnx

PRODUCT = re.compile("matmul|gemm|conv(?!ert)|correlation|fullyconnected|attention|lstm|(?<![a-z])(add|b)?mm", re.I)
"""The kinds of operator that multiply, in any runtime's words."""


@dataclass(frozen=True)
class Matched:
    timed: Timed
    name: str
    """Of the model's node, or else its own."""
    nodes: frozenset[str]
    """All of the model's that it is known to stand for."""
    layers: tuple[str, ...]
    """More than one, if it is a fusion of their products."""
    unplaced: bool = False
    """It is some layer's product, and only counts toward the layer that ran before it."""


@dataclass(frozen=True)
class Names:
    """The names in a model, each with the node that it belongs to."""

    nodes: dict[str, str] = field(default_factory=dict)
    """By a node's own name, an output's, or that of a weight which it alone reads."""
    layers: dict[str, str] = field(default_factory=dict)
    """By node."""
    kinds: dict[str, str] = field(default_factory=dict)
    """By node, where they are known."""
    order: tuple[str, ...] = ()
    """The layers, if the order in which they follow each other is known."""

    @classmethod
    def of_graph(cls, graph: onnx.GraphProto) -> Names:
        uses = Counter(node.name for node in graph.node)
        readers = Counter(name for node in graph.node for name in node.input)
        weights = {tensor.name for tensor in graph.initializer if readers[tensor.name] == 1}
        nodes: dict[str, str] = {}
        owners, kinds = {}, {}
        for node, owner in zip(graph.node, layers.owners(graph), strict=True):
            own = node.name if node.name and uses[node.name] == 1 else node.output[0]
            nodes |= dict.fromkeys(filter(None, [*weights.intersection(node.input), *node.output]), own)
            owners[own], kinds[own] = owner or HEAD, node.op_type
        undotted = {name.replace(".", "_"): name for name in owners}  # As a compiler spells them.
        order = tuple(name for name, owner in owners.items() if name == owner)
        return cls(undotted | nodes | {name: name for name in owners}, owners, kinds, order)

    @classmethod
    def of_modules(cls, modules: Iterable[str]) -> Names:
        own = {name: name for name in modules}
        return cls(own, own)

    def match(self, profile: Sequence[Timed]) -> Iterator[Matched]:
        """An operator that names nothing in the model belongs to the layer that ran before it."""
        latest: tuple[str, ...] = (HEAD,)
        named = [self._nodes(timed.operator.nodes or (timed.operator.name,)) for timed in profile]
        by_place = self._by_place([timed.operator for timed in profile], named)
        for index, timed in enumerate(profile):
            operator, nodes = timed.operator, [by_place[index]] if index in by_place else named[index]
            heads = [node for node in nodes if self.layers[node] == node]
            multiplies = bool(PRODUCT.search(operator.kind))
            if heads and (multiplies or heads[0] == nodes[0]):
                name, latest = heads[0], tuple(heads) if multiplies or not operator.kind else (heads[0],)
            elif nodes:
                latest = (self.layers[nodes[0]],)
                # A product that goes by the name of what was fused into it.
                misnamed = multiplies and not PRODUCT.search(self.kinds.get(nodes[0], operator.kind))
                name = latest[0] if misnamed else nodes[0]
            elif self.nodes:
                name, latest = f"{operator.kind or operator.name} in {latest[-1]}", latest[-1:]
            else:
                name, latest = operator.name, (operator.name,)
            if nodes and not operator.kind:
                timed = replace(timed, operator=replace(operator, kind=self.kinds.get(name, "")))
            yield Matched(timed, name, frozenset(nodes), latest, not nodes and self._is_a_layer(operator))

    def _by_place(self, operators: Sequence[OperatorTime], named: Sequence[list[str]]) -> dict[int, str]:
        """Products that name no node are the layers that nothing names, in each stretch that has as many of both."""
        places = {layer: place for place, layer in enumerate(self.order)}
        claimed = {node for nodes in named for node in nodes}
        ahead = deque(layer for layer in self.order if layer not in claimed)
        found: dict[int, str] = {}
        waiting: list[int] = []
        passed: list[str] = []
        for index, nodes in enumerate(named):
            if not nodes and self._is_a_layer(operators[index]):
                waiting.append(index)
            reached = max((places.get(node, -1) for node in nodes), default=-1)
            if index == len(named) - 1:
                reached = len(self.order)  # The end passes every layer.
            while ahead and places[ahead[0]] < reached:
                passed.append(ahead.popleft())
            if reached >= 0 and 0 < len(waiting) <= len(passed):
                if len(waiting) == len(passed):
                    found.update(zip(waiting, passed, strict=True))
                waiting, passed = [], []
        return found

    def _is_a_layer(self, operator: OperatorTime) -> bool:
        """Attention multiplies, but as a rule not by weights."""
        return bool(self.order and PRODUCT.search(operator.kind)) and "attention" not in operator.kind.lower()

    def _nodes(self, texts: Sequence[str]) -> list[str]:
        """A helper that is only named after a node of another layer does not bring that node in."""
        found = [(text, node) for text in texts if (node := self._node(text))]
        layer = self.layers[found[0][1]] if found else None
        return list(dict.fromkeys(node for text, node in found if text in self.nodes or self.layers[node] == layer))

    def _node(self, text: str) -> str | None:
        """Runtimes add suffixes, so the longest start of the text that is a name."""
        ends = [len(text), *(found.start() for found in reversed(list(re.finditer(r"[\W_]", text))))]
        return next((self.nodes[text[:end]] for end in ends if text[:end] in self.nodes), None)
