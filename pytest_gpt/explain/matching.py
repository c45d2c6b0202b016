"""From a runtime's fused and renamed operators back to the model's nodes and layers."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from pytest_gpt.core.explanation import OperatorTime
from pytest_gpt.explain.ablation_graph import HEAD
from pytest_gpt.explain.profiles import TimedOperator
from pytest_gpt.models import layers

if TYPE_CHECKING:
    import onnx

_PRODUCT = re.compile("matmul|gemm|conv(?!ert)|correlation|fullyconnected|attention|lstm|(?<![a-z])(add|b)?mm", re.I)


def is_product(kind: str) -> bool:
    """Whether this kind of operator multiplies matrices, in any runtime's words."""
    return _PRODUCT.search(kind) is not None


@dataclass(frozen=True)
class Matched:
    """An operator of a profile, with its place in the model."""

    timed: TimedOperator
    name: str
    """The name of the model's node, or else the operator's own."""
    nodes: frozenset[str]
    """All of the model's nodes that it is known to stand for."""
    layers: tuple[str, ...]
    """More than one, if it is a fusion of their products."""
    unplaced: bool = False
    """It is some layer's product, and only counts toward the layer that ran before it."""

    @property
    def operator(self) -> OperatorTime:
        return self.timed.operator

    @property
    def layer(self) -> str:
        """The layer that its time counts toward."""
        return self.layers[0]


@dataclass(frozen=True)
class ModelNames:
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
    def of_graph(cls, graph: onnx.GraphProto) -> ModelNames:
        uses = Counter(node.name for node in graph.node)
        readers = Counter(name for node in graph.node for name in node.input)
        weights = {tensor.name for tensor in graph.initializer if readers[tensor.name] == 1}
        nodes: dict[str, str] = {}
        owners = {}
        kinds = {}
        for node, owner in zip(graph.node, layers.owners(graph), strict=True):
            own = node.name
            if not own or uses[own] > 1:
                own = node.output[0]
            for name in (*weights.intersection(node.input), *node.output):
                if name:
                    nodes[name] = own
            owners[own] = owner or HEAD
            kinds[own] = node.op_type
        undotted = {name.replace(".", "_"): name for name in owners}  # As a compiler spells them.
        order = tuple(name for name, owner in owners.items() if name == owner)
        return cls(undotted | nodes | {name: name for name in owners}, owners, kinds, order)

    @classmethod
    def of_modules(cls, modules: Iterable[str]) -> ModelNames:
        """For a PyTorch model, in which each module is its own layer."""
        own = {name: name for name in modules}
        return cls(own, own)

    def match(self, profile: Sequence[TimedOperator]) -> Iterator[Matched]:
        """Find each operator's nodes and layer. One that names nothing belongs to the layer that ran before it."""
        operators = [timed.operator for timed in profile]
        named = [self._nodes(operator.nodes or (operator.name,)) for operator in operators]
        for index, layer in self._by_place(operators, named).items():
            named[index] = [layer]
        latest: tuple[str, ...] = (HEAD,)
        for timed, nodes in zip(profile, named, strict=True):
            operator = timed.operator
            if nodes:
                name, latest = self._name_and_layers(operator, nodes)
                if not operator.kind:
                    timed = replace(timed, operator=replace(operator, kind=self.kinds.get(name, "")))
            elif self.nodes:
                latest = latest[-1:]
                name = f"{operator.kind or operator.name} in {latest[0]}"
            else:  # The model has no names at all, so each operator stands for itself.
                name = operator.name
                latest = (name,)
            yield Matched(timed, name, frozenset(nodes), latest, unplaced=not nodes and self._is_a_layer(operator))

    def _name_and_layers(self, operator: OperatorTime, nodes: list[str]) -> tuple[str, tuple[str, ...]]:
        """What to call an operator that stands for these nodes, and the layers whose work it does."""
        first = nodes[0]
        heads = tuple(node for node in nodes if self.layers[node] == node)  # A layer is named after its product.
        multiplies = is_product(operator.kind)
        if heads and (multiplies or heads[0] == first):
            if multiplies or not operator.kind:  # It may be a fusion of all these layers' products.
                return heads[0], heads
            return heads[0], heads[:1]
        layer = self.layers[first]
        if multiplies and not is_product(self.kinds.get(first, operator.kind)):
            return layer, (layer,)  # A product that goes by the name of what was fused into it.
        return first, (layer,)

    def _by_place(self, operators: Sequence[OperatorTime], named: Sequence[list[str]]) -> dict[int, str]:
        """The layers of products that name no node, by their index in the profile.

        Where a stretch of the profile has as many such products as the model has layers that nothing names, they are
        paired in order.
        """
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
                waiting = []
                passed = []
        return found

    def _is_a_layer(self, operator: OperatorTime) -> bool:
        """Whether it must be some layer's product. Attention multiplies, but as a rule not by weights."""
        return bool(self.order) and is_product(operator.kind) and "attention" not in operator.kind.lower()

    def _nodes(self, texts: Sequence[str]) -> list[str]:
        """The model's nodes that these names from a profiler stand for."""
        nodes: list[str] = []
        for text in texts:
            node = self._node(text)
            if not node or node in nodes:
                continue
            # A helper that is only named after a node of another layer does not bring that node in.
            if not nodes or text in self.nodes or self.layers[node] == self.layers[nodes[0]]:
                nodes.append(node)
        return nodes

    def _node(self, text: str) -> str | None:
        """The node that is named by the longest start of this text, since runtimes add suffixes."""
        ends = [separator.start() for separator in re.finditer(r"[\W_]", text)]
        for end in [len(text), *reversed(ends)]:
            if text[:end] in self.nodes:
                return self.nodes[text[:end]]
        return None
