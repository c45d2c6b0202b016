"""Two versions of a model in one graph, with an input that chooses, layer by layer, whose result goes on.

With one switch on, the outputs show what that layer alone does to them. So one build serves for all layers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pytest_gpt.explain.subject import CannotTell
from pytest_gpt.models import layers
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import graph as edit

SWITCHES = "explain/switches"
HEAD = "(before the first layer)"

_OURS, _GOOD = "explain/", "explain/good/"
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


@dataclass(frozen=True)
class Node:
    name: str
    layer: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """How a source model falls into layers."""

    nodes: list[Node]
    """Those whose results depend on the inputs' values, in order."""
    types: dict[str, int]
    outputs: list[str]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Layout:
        graph = model.graph
        from_data = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
        nodes = []
        for node, owner in zip(graph.node, layers.owners(graph), strict=True):
            if node.op_type not in ("Shape", "Size") and not from_data.isdisjoint(read := onnx_files.names_read(node)):
                from_data.update(filter(None, node.output))
                nodes.append(
                    Node(node.name, owner or HEAD, tuple(sorted(filter(None, read))), tuple(filter(None, node.output)))
                )
        return cls(nodes, edit.element_types(model), [value.name for value in graph.output])

    def borders(self) -> dict[str, str]:
        """The tensors that leave their layer, each with that layer."""
        made_by = {name: node.layer for node in self.nodes for name in node.outputs}
        leaving = {name for node in self.nodes for name in node.inputs if made_by.get(name) != node.layer}
        floats = {name for name in leaving if self.types.get(name) in _FLOATS}
        numbers = (*_FLOATS, TensorProto.INT32, TensorProto.INT64)
        outputs = {name for name in self.outputs if self.types.get(name) in numbers}
        return {name: layer for name, layer in made_by.items() if name in floats or name in outputs}


@dataclass(frozen=True)
class Switchboard:
    model: onnx.ModelProto
    layers: list[str]
    """In the order of the switches."""
    fixed: list[str]
    """The nodes that a route must leave as they are: the good version's, and the switches."""
    outputs: dict[str, str]
    """Its name for each of the model's outputs."""
    watched: dict[str, tuple[str, str]]
    """For a tensor of the model: the outputs that show it in the good version, and in the suspect one."""


def splice(layout: Layout, good: onnx.ModelProto, suspect: onnx.ModelProto, watch: Collection[str] = ()) -> Switchboard:
    """Both tidy models are used up. The suspect's nodes keep their names, so a route's groups still find them."""
    good, suspect = _in_one_opset(good, suspect)
    sides = _Side(good, _GOOD), _Side(suspect, "")
    inputs = {value.name: value for side in (good, suspect) for value in side.graph.input}
    shared = {name: layer for name, layer in layout.borders().items() if all(side.find(name) for side in sides)}
    if not shared:
        raise CannotTell("the two graphs have no tensor in common")
    names = list(dict.fromkeys(shared.values()))
    wiring = _Wiring(sides)
    for name, value in inputs.items():
        wiring.feed(name, value.type.tensor_type.elem_type)
    for name, layer in shared.items():
        wiring.switch(name, layout.types[name], names.index(layer))
    outputs = {
        name: wiring.show(sides[1].reads(name), layout.types[name])
        for name in layout.outputs
        if name in shared and sides[1].types.get(name, layout.types[name]) == layout.types[name]
    }
    if not outputs:
        raise CannotTell("the two graphs have no output of numbers in common")
    watched = {
        name: (wiring.watch(sides[0], name, name in inputs), wiring.watch(sides[1], name, name in inputs))
        for name in watch
        if layout.types.get(name) in _FLOATS and (name in inputs or all(side.find(name) for side in sides))
    }
    for side in sides:
        side.rewire()

    graph, ours = suspect.graph, [*good.graph.node, *wiring.nodes]
    for index, node in enumerate(ours):
        node.name = f"{_OURS}{index}"
    graph.node.extend(ours)
    switches = helper.make_tensor_value_info(SWITCHES, TensorProto.INT32, [len(names)])
    own = {value.name for value in graph.input}
    graph.input.extend([*(value for name, value in inputs.items() if name not in own), switches])
    del graph.output[:], graph.value_info[:]
    graph.output.extend(wiring.outputs)
    graph.initializer.extend([*good.graph.initializer, *wiring.weights])
    known = {(function.domain, function.name) for function in suspect.functions}
    suspect.functions.extend(function for function in good.functions if (function.domain, function.name) not in known)
    domains = {entry.domain for entry in suspect.opset_import} | {"", "ai.onnx"}
    suspect.opset_import.extend(entry for entry in good.opset_import if entry.domain not in domains)
    suspect.ir_version = max(suspect.ir_version, good.ir_version)
    onnx_files.sort_nodes(graph)
    return Switchboard(suspect, names, [node.name for node in ours], outputs, watched)


class _Side:
    """One of the two versions."""

    def __init__(self, model: onnx.ModelProto, prefix: str) -> None:
        self._graph, self.prefix = model.graph, prefix
        self.types = edit.element_types(model)
        self.redirected: dict[str, str] = {}
        """What its nodes read in place of a tensor."""
        self._places = {name: index for index, node in enumerate(model.graph.node) for name in node.output}

    def find(self, name: str) -> str | None:
        """Its own name for a tensor of the source. A node that was narrowed writes to a new one."""
        forms = [form for form in (name, f"{name}.fp16", f"{name}.bf16") if form in self._places]
        return min(forms, key=self._places.__getitem__, default=None)

    def reads(self, name: str) -> str:
        return self.redirected.get(name) or (name and self.prefix + name)

    def rewire(self) -> None:
        def written(name: str) -> str:
            return name and self.prefix + name

        for graph in list(onnx_files.graphs(self._graph)):
            for node in graph.node:
                node.input[:] = map(self.reads, list(node.input))
                node.output[:] = map(written, list(node.output))
            _rename(graph.initializer, written)
            if graph is not self._graph:
                _rename((*graph.input, *graph.value_info), written)
                _rename(graph.output, self.reads)


class _Wiring:
    """The nodes between the two versions."""

    def __init__(self, sides: tuple[_Side, _Side]) -> None:
        self._sides = sides
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []

    def feed(self, name: str, kind: int) -> None:
        for side in self._sides:
            self._hand_over(side, name, name, kind)

    def switch(self, name: str, kind: int, place: int) -> None:
        self.weights.append(numpy_helper.from_array(np.array(place, np.int64), f"{_OURS}place{len(self.weights)}"))
        is_on = self._add("Cast", [self._add("Gather", [SWITCHES, self.weights[-1].name])], to=TensorProto.BOOL)
        good, suspect = (self._take(side, name, kind) for side in self._sides)
        chosen = self._add("Where", [is_on, suspect, good])
        for side in self._sides:
            self._hand_over(side, side.find(name) or name, chosen, kind)

    def watch(self, side: _Side, name: str, is_input: bool) -> str:
        own = name if is_input else f"{side.prefix}{side.find(name)}"
        return self.show(self._add("Cast", [own], to=TensorProto.FLOAT), TensorProto.FLOAT)

    def show(self, name: str, kind: int) -> str:
        self.outputs.append(helper.make_tensor_value_info(self._add("Identity", [name]), kind, None))
        return str(self.outputs[-1].name)

    def _take(self, side: _Side, name: str, kind: int) -> str:
        own = side.find(name) or name
        return (
            side.prefix + own if side.types.get(own, kind) == kind else self._add("Cast", [side.prefix + own], to=kind)
        )

    def _hand_over(self, side: _Side, own: str, value: str, kind: int) -> None:
        """Through a node of the side's own, since a quantiser rewires all readers of a tensor."""
        wanted = side.types.get(own, kind)
        side.redirected[own] = (
            self._add("Identity", [value]) if wanted == kind else self._add("Cast", [value], to=wanted)
        )

    def _add(self, operator: str, inputs: list[str], **attributes: int) -> str:
        output = f"{_OURS}value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], None, None, None, None, **attributes))
        return output


def _in_one_opset(*models: onnx.ModelProto) -> Iterator[onnx.ModelProto]:
    """`Where` came with opset 9."""
    newest = max(9, *map(edit.opset, models))
    for model in models:
        yield model if edit.opset(model) == newest else onnx.version_converter.convert_version(model, newest)


def _rename(items: Collection[onnx.ValueInfoProto | onnx.TensorProto], new_name: Callable[[str], str]) -> None:
    for item in items:
        item.name = new_name(item.name)
