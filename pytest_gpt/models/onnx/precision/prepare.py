"""Putting any graph into the one form that the rewrites expect, and telling which knob governs each node.

In that form the nodes are in order, no function is left, and each node and value has a name of its own. A node's knob
is in its `doc_string`, which ONNX's tools carry along.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import onnx
from onnx import inliner, version_converter

from pytest_gpt.models import layers
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import graph as edit

_IR_VERSIONS = {19: 9, 21: 10}
"""The first that has an opset's types."""


def tidy(model: onnx.ModelProto) -> None:
    """Drop exporters' stack traces, which hold paths, and stop listing weights as inputs, which blocks rewrites."""
    for graph in onnx_files.graphs(model.graph):
        for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
            item.ClearField("doc_string")
            item.ClearField("metadata_props")
    weights = {tensor.name for tensor in model.graph.initializer}
    edit.remove_where(model.graph.input, lambda value: value.name in weights)
    model.ir_version = max(model.ir_version, 4)  # The first to allow weights that are not inputs.
    onnx_files.sort_nodes(model.graph)


def normalise(model: onnx.ModelProto, knobs: Collection[str], groups: Mapping[str, list[str]]) -> None:
    _mark(model.graph, knobs, groups)
    if model.functions:
        _through(model, inliner.inline_local_functions(edit.outline(model), convert_version=True))
    names, seen = edit.Names(model.graph), set[str]()
    _rename_twins(model.graph, {}, set(), names)
    _name_nodes(model.graph, names, seen)


def raise_opset(model: onnx.ModelProto, least: int) -> bool:
    """Whether the model now has this opset or a later one."""
    if edit.opset(model) < 9 and any(node.op_type == "Scan" for node in edit.nodes(model.graph)):
        return False  # ONNX's converter drops its batch axis.
    if edit.opset(model) < least:
        try:
            _through(model, _converted(edit.outline(model), least))
        except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
            return False
        _name_nodes(model.graph, edit.Names(model.graph), set())
    model.ir_version = max(model.ir_version, _IR_VERSIONS.get(least, 0))
    return True


def _converted(light: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """An old Softmax of unknown rank is wrapped in reshapes, which keep runtimes from fusing attention.

    Inference knows more ranks in the newer opset, so they are taken from a first conversion.
    """
    if edit.opset(light) < 13 and (read := {n.input[0] for n in light.graph.node if n.op_type.endswith("Softmax")}):
        first = onnx.shape_inference.infer_shapes(version_converter.convert_version(light, 14), data_prop=True)
        edit.remove_where(light.graph.value_info, lambda value: value.name in read)
        light.graph.value_info.extend(value for value in first.graph.value_info if value.name in read)
    return version_converter.convert_version(light, opset)


def _mark(graph: onnx.GraphProto, knobs: Collection[str], groups: Mapping[str, list[str]]) -> None:
    grouped = {name: f"-precision:{group}" for group, names in groups.items() for name in names}
    owners = layers.owners(graph)
    by_layer = {}
    for knob in filter(lambda knob: knob.startswith(layers.PREFIX), knobs):  # Of two for one layer, the later wins.
        covered = {layer for layer in set(owners) if layer and layers.covers(knob, layer)}
        if not covered:
            raise ValueError(f"{knob} matches no layer of the model")
        by_layer.update(dict.fromkeys(covered, knob))
    for node, owner in zip(graph.node, owners, strict=True):
        knob = by_layer.get(owner or "") or grouped.get(node.name, "")
        node.doc_string = knob if knob in knobs else "-precision"


def _through(model: onnx.ModelProto, rewritten: onnx.ModelProto) -> None:
    """Take a tool's result. A node that it added gets the knob of the one whose output it helps to make."""
    knob_of = {name: node.doc_string for node in model.graph.node for name in node.output}
    edit.take_outline(model, rewritten)
    for node in reversed(model.graph.node):
        node.doc_string = next((knob_of[name] for name in node.output if name in knob_of), "-precision")
        for name in onnx_files.names_read(node):
            knob_of.setdefault(name, node.doc_string)


def _rename_twins(graph: onnx.GraphProto, outer: Mapping[str, str], seen: set[str], names: edit.Names) -> None:
    """Two branches may each have a value of one name."""
    own = edit.names_defined(graph)
    renamed = {**outer, **{name: names.new(name) for name in sorted(own & seen)}}
    seen |= own
    for item in (*graph.input, *graph.output, *graph.value_info, *graph.initializer) if renamed else ():
        item.name = renamed.get(item.name, item.name)
    for node in graph.node:
        for side in (node.input, node.output) if renamed else ():
            side[:] = [renamed.get(name, name) for name in side]
        for inner in onnx_files.subgraphs(node):
            _rename_twins(inner, renamed, seen, names)


def _name_nodes(graph: onnx.GraphProto, names: edit.Names, seen: set[str], knob: str = "") -> None:
    """The nodes of a subgraph go by the knob of the node that holds it."""
    for index, node in enumerate(graph.node):
        if not node.name or node.name in seen:
            node.name = names.new(f"{node.name or node.op_type}_{index}")
        seen.add(node.name)
        node.doc_string = knob or node.doc_string
        for inner in onnx_files.subgraphs(node):
            _name_nodes(inner, names, seen, node.doc_string)
