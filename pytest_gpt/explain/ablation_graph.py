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

_OURS = "explain/"
_GOOD = "explain/good/"
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_NUMBERS = (*_FLOATS, TensorProto.INT32, TensorProto.INT64)
_OPSET_OF_WHERE = 9


@dataclass(frozen=True)
class LayerNode:
    """A node of the source model, with the layer that it belongs to."""

    name: str
    layer: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class LayerMap:
    """How a source model falls into layers."""

    nodes: list[LayerNode]
    """Those whose results depend on the inputs' values, in order."""
    types: dict[str, int]
    outputs: list[str]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> LayerMap:
        graph = model.graph
        from_data = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
        nodes = []
        for node, owner in zip(graph.node, layers.owners(graph), strict=True):
            read = onnx_files.names_read(node)
            if node.op_type in ("Shape", "Size") or from_data.isdisjoint(read):
                continue
            # An optional input or output that is left out has an empty name.
            inputs = tuple(sorted(name for name in read if name))
            outputs = tuple(name for name in node.output if name)
            from_data.update(outputs)
            nodes.append(LayerNode(node.name, owner or HEAD, inputs, outputs))
        return cls(nodes, edit.element_types(model), [value.name for value in graph.output])

    def borders(self) -> dict[str, str]:
        """The tensors that leave their layer, each with that layer."""
        made_by = {name: node.layer for node in self.nodes for name in node.outputs}
        leaving = {name for node in self.nodes for name in node.inputs if made_by.get(name) != node.layer}
        floats = {name for name in leaving if self.types.get(name) in _FLOATS}
        outputs = {name for name in self.outputs if self.types.get(name) in _NUMBERS}
        return {name: layer for name, layer in made_by.items() if name in floats or name in outputs}


@dataclass(frozen=True)
class AblationGraph:
    """A good version of a model and a suspect one in one graph, with a switch after each layer."""

    model: onnx.ModelProto
    layers: list[str]
    """In the order of the switches."""
    fixed: list[str]
    """The nodes that a route must leave as they are: the good version's, and the switches."""
    outputs: dict[str, str]
    """Its name for each of the model's outputs."""
    watched: dict[str, tuple[str, str]]
    """For a tensor of the model: the outputs that show it in the good version, and in the suspect one."""


def splice(
    layer_map: LayerMap, good: onnx.ModelProto, suspect: onnx.ModelProto, watch: Collection[str] = ()
) -> AblationGraph:
    """Join two tidy versions of a model, which are used up. The tensors in `watch` become outputs too.

    The suspect's nodes keep their names, so a route's groups still find them.
    """
    good, suspect = _in_one_opset(good, suspect)
    good_side = _Side(good, _GOOD)
    suspect_side = _Side(suspect, "")

    def in_both(name: str) -> bool:
        return bool(good_side.find(name) and suspect_side.find(name))

    inputs = {value.name: value for value in (*good.graph.input, *suspect.graph.input)}
    shared = {name: layer for name, layer in layer_map.borders().items() if in_both(name)}
    if not shared:
        raise CannotTell("the two graphs have no tensor in common")
    switched = list(dict.fromkeys(shared.values()))
    wiring = _Wiring((good_side, suspect_side))
    for name, value in inputs.items():
        wiring.feed(name, value.type.tensor_type.elem_type)
    for name, layer in shared.items():
        wiring.switch(name, layer_map.types[name], switched.index(layer))

    outputs = {}
    for name in layer_map.outputs:
        if name in shared and suspect_side.has_type(name, layer_map.types[name]):
            outputs[name] = wiring.show(suspect_side.reads(name), layer_map.types[name])
    if not outputs:
        raise CannotTell("the two graphs have no output of numbers in common")
    watched = {}
    for name in watch:
        is_input = name in inputs
        if layer_map.types.get(name) in _FLOATS and (is_input or in_both(name)):
            watched[name] = wiring.watch(good_side, name, is_input), wiring.watch(suspect_side, name, is_input)
    good_side.rewire()
    suspect_side.rewire()

    switches = helper.make_tensor_value_info(SWITCHES, TensorProto.INT32, [len(switched)])
    added = _merge_into(suspect, good, wiring, [*inputs.values(), switches])
    return AblationGraph(suspect, switched, added, outputs, watched)


def _merge_into(
    suspect: onnx.ModelProto, good: onnx.ModelProto, wiring: _Wiring, inputs: list[onnx.ValueInfoProto]
) -> list[str]:
    """Add the good version and the wiring to the suspect model. Return the names of the added nodes."""
    graph = suspect.graph
    added = [*good.graph.node, *wiring.nodes]
    for index, node in enumerate(added):
        node.name = f"{_OURS}{index}"
    graph.node.extend(added)
    own_inputs = {value.name for value in graph.input}
    graph.input.extend([value for value in inputs if value.name not in own_inputs])
    del graph.output[:], graph.value_info[:]
    graph.output.extend(wiring.outputs)
    graph.initializer.extend([*good.graph.initializer, *wiring.weights])
    known = {(function.domain, function.name) for function in suspect.functions}
    suspect.functions.extend(function for function in good.functions if (function.domain, function.name) not in known)
    domains = {entry.domain for entry in suspect.opset_import} | {"", "ai.onnx"}
    suspect.opset_import.extend(entry for entry in good.opset_import if entry.domain not in domains)
    suspect.ir_version = max(suspect.ir_version, good.ir_version)
    onnx_files.sort_nodes(graph)
    return [node.name for node in added]


class _Side:
    """One of the two versions. Its tensors get `prefix` before their names, to keep them from the other's."""

    def __init__(self, model: onnx.ModelProto, prefix: str) -> None:
        self._graph = model.graph
        self.prefix = prefix
        self.types = edit.element_types(model)
        self.redirected: dict[str, str] = {}
        """What its nodes read in place of a tensor."""
        self._places = {name: index for index, node in enumerate(model.graph.node) for name in node.output}

    def find(self, name: str) -> str | None:
        """Its own name for a tensor of the source. A node that was narrowed writes to a new one."""
        forms = [form for form in (name, f"{name}.fp16", f"{name}.bf16") if form in self._places]
        return min(forms, key=self._places.__getitem__, default=None)

    def has_type(self, name: str, kind: int) -> bool:
        """A tensor whose type is not known is taken to have this one."""
        return self.types.get(name, kind) == kind

    def reads(self, name: str) -> str:
        """What its nodes read for this tensor in the joined graph."""
        return self.redirected.get(name) or self._writes(name)

    def rewire(self) -> None:
        """Give every tensor its name in the joined graph, in subgraphs too."""
        for graph in list(onnx_files.graphs(self._graph)):
            for node in graph.node:
                node.input[:] = [self.reads(name) for name in node.input]
                node.output[:] = [self._writes(name) for name in node.output]
            _rename(graph.initializer, self._writes)
            if graph is not self._graph:
                _rename((*graph.input, *graph.value_info), self._writes)
                _rename(graph.output, self.reads)

    def _writes(self, name: str) -> str:
        if not name:  # An optional input or output that is left out.
            return name
        return self.prefix + name


class _Wiring:
    """The nodes between the two versions."""

    def __init__(self, sides: tuple[_Side, _Side]) -> None:
        self._sides = sides
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []

    def feed(self, name: str, kind: int) -> None:
        """Give an input of the graph to both sides."""
        for side in self._sides:
            self._hand_over(side, name, name, kind)

    def switch(self, name: str, kind: int, place: int) -> None:
        """Make both sides go on with the suspect's tensor if the switch at `place` is on, else with the good one."""
        self.weights.append(numpy_helper.from_array(np.array(place, np.int64), f"{_OURS}place{len(self.weights)}"))
        is_on = self._add("Cast", [self._add("Gather", [SWITCHES, self.weights[-1].name])], to=TensorProto.BOOL)
        good, suspect = (self._take(side, name, kind) for side in self._sides)
        chosen = self._add("Where", [is_on, suspect, good])
        for side in self._sides:
            self._hand_over(side, side.find(name) or name, chosen, kind)

    def watch(self, side: _Side, name: str, is_input: bool) -> str:
        """Make a side's tensor an output, in fp32, and return that output's name."""
        own = name if is_input else f"{side.prefix}{side.find(name)}"
        return self.show(self._add("Cast", [own], to=TensorProto.FLOAT), TensorProto.FLOAT)

    def show(self, name: str, kind: int) -> str:
        """Make a tensor an output, and return that output's name."""
        output = self._add("Identity", [name])
        self.outputs.append(helper.make_tensor_value_info(output, kind, None))
        return output

    def _take(self, side: _Side, name: str, kind: int) -> str:
        """A side's result for a tensor of the source, in the source's type."""
        own = side.find(name) or name
        if side.has_type(own, kind):
            return side.prefix + own
        return self._add("Cast", [side.prefix + own], to=kind)

    def _hand_over(self, side: _Side, own: str, value: str, kind: int) -> None:
        """Make a side read `value` in place of its own tensor."""
        # Each side gets a node even where no cast is needed, since a quantiser rewires all readers of a tensor.
        if side.has_type(own, kind):
            side.redirected[own] = self._add("Identity", [value])
        else:
            side.redirected[own] = self._add("Cast", [value], to=side.types[own])

    def _add(self, operator: str, inputs: list[str], **attributes: int) -> str:
        output = f"{_OURS}value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], None, None, None, None, **attributes))
        return output


def _in_one_opset(*models: onnx.ModelProto) -> Iterator[onnx.ModelProto]:
    """The models, converted to the newest opset among them. That must have `Where`, of which switches are made."""
    newest = max(_OPSET_OF_WHERE, *map(edit.opset, models))
    for model in models:
        if edit.opset(model) == newest:
            yield model
        else:
            yield onnx.version_converter.convert_version(model, newest)


def _rename(items: Collection[onnx.ValueInfoProto | onnx.TensorProto], new_name: Callable[[str], str]) -> None:
    for item in items:
        item.name = new_name(item.name)
