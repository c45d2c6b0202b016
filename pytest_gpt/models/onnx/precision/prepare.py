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
"""For an opset, the first IR version that has its types."""
_RUNTIMES_OWN = "pytest_gpt.unconverted"


def tidy(model: onnx.ModelProto, given: Collection[str] = ()) -> None:
    """Drop exporters' stack traces, which hold paths, and stop listing weights as inputs, which blocks rewrites.

    An input that the samples have `given` stays an input, and loses its default.
    """
    edit.remove_where(model.graph.initializer, lambda tensor: tensor.name in given)
    for graph in onnx_files.graphs(model.graph):
        for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
            item.ClearField("doc_string")
            item.ClearField("metadata_props")
    weights = {tensor.name for tensor in model.graph.initializer}
    edit.remove_where(model.graph.input, lambda value: value.name in weights)
    model.ir_version = max(model.ir_version, 4)  # The first to allow weights that are not inputs.
    onnx_files.sort_nodes(model.graph)


def normalise(model: onnx.ModelProto, knobs: Collection[str], groups: Mapping[str, list[str]]) -> None:
    """Mark each node with its knob, inline the functions, and make all names unique."""
    _mark(model.graph, knobs, groups)
    if model.functions:
        adopt(model, inliner.inline_local_functions(edit.without_weights(model), convert_version=True))
    names = edit.Names(model.graph)
    _rename_twins(model.graph, {}, set(), names)
    _name_nodes(model.graph, names, set())


def raise_opset(model: onnx.ModelProto, least: int) -> bool:
    """Convert the model to the opset `least` if it has an older one. Return False if that cannot be done."""
    if edit.opset(model) < 9 and any(node.op_type == "Scan" for node in edit.nodes(model.graph)):
        return False  # ONNX's converter drops its batch axis.
    if edit.opset(model) < least:
        try:
            adopt(model, _converted(edit.without_weights(model), least))
        except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
            return False
        _name_nodes(model.graph, edit.Names(model.graph), set())
    model.ir_version = max(model.ir_version, _IR_VERSIONS.get(least, 0))
    return True


def _converted(light: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Run ONNX's version converter on a model without its weights."""
    # It passes over operators of other domains, and stops at a runtime's own in the standard one.
    own = [node for node in edit.nodes(light.graph) if not node.domain and not onnx.defs.has(node.op_type)]
    if own:
        for node in own:
            node.domain = _RUNTIMES_OWN
        light.opset_import.add(domain=_RUNTIMES_OWN, version=1)
        converted = _converted(light, opset)
        edit.remove_where(converted.opset_import, lambda entry: entry.domain == _RUNTIMES_OWN)
        for node in edit.nodes(converted.graph):
            node.domain = node.domain.removeprefix(_RUNTIMES_OWN)
        return converted
    softmax_inputs = {node.input[0] for node in light.graph.node if node.op_type.endswith("Softmax")}
    if edit.opset(light) < 13 and softmax_inputs:
        # It wraps an old Softmax of unknown rank in reshapes, which keep runtimes from fusing attention. Inference
        # knows more ranks in a newer opset, so we take them from a trial conversion.
        trial = onnx.shape_inference.infer_shapes(version_converter.convert_version(light, 14), data_prop=True)
        edit.remove_where(light.graph.value_info, lambda value: value.name in softmax_inputs)
        light.graph.value_info.extend(value for value in trial.graph.value_info if value.name in softmax_inputs)
    return version_converter.convert_version(light, opset)


def _mark(graph: onnx.GraphProto, knobs: Collection[str], groups: Mapping[str, list[str]]) -> None:
    """Put each node's knob in its `doc_string`: its layer's if the route has one, else its group's, else -precision."""
    by_node = {}
    for group, names in groups.items():
        knob = f"-precision:{group}"
        if knob not in knobs:
            knob = "-precision"
        by_node.update(dict.fromkeys(names, knob))
    owners = layers.owners(graph, with_branches=True)
    by_layer = {}
    for knob in knobs:  # Of two for one layer, the later wins.
        if not knob.startswith(layers.PREFIX):
            continue
        covered = {layer for layer in set(owners) if layer and layers.covers(knob, layer)}
        if not covered:
            raise ValueError(f"{knob} matches no layer of the model")
        by_layer.update(dict.fromkeys(covered, knob))
    for node, owner in zip(layers.nodes_in_order(graph), owners, strict=True):
        if owner in by_layer:
            node.doc_string = by_layer[owner]
        elif node.name in by_node:
            node.doc_string = by_node[node.name]
        elif not node.doc_string:
            node.doc_string = "-precision"
        for branch in layers.branches(node):  # Its nodes come next, and may have knobs of their own.
            for inner in branch.node:
                inner.doc_string = node.doc_string


def adopt(model: onnx.ModelProto, rewritten: onnx.ModelProto) -> None:
    """Take over a tool's result. A node that it added gets the knob of the one whose output it helps to make."""
    knob_of = {name: node.doc_string for node in layers.nodes_in_order(model.graph) for name in node.output}
    edit.adopt(model, rewritten)
    for node in reversed(layers.nodes_in_order(model.graph)):
        node.doc_string = next((knob_of[name] for name in node.output if name in knob_of), "-precision")
        for name in onnx_files.names_read(node):
            knob_of.setdefault(name, node.doc_string)


def _rename_twins(graph: onnx.GraphProto, outer: Mapping[str, str], seen: set[str], names: edit.Names) -> None:
    """Rename each value whose name was `seen` in another graph, as happens in the two branches of an If.

    `outer` has the new names of the values in the graphs around this one.
    """
    own = edit.names_defined(graph)
    renamed = dict(outer)
    for name in sorted(own & seen):
        renamed[name] = names.new(name)
    seen |= own
    if renamed:
        for item in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            item.name = renamed.get(item.name, item.name)
        for node in graph.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
    for node in graph.node:
        for inner in onnx_files.subgraphs(node):
            _rename_twins(inner, renamed, seen, names)


def _name_nodes(graph: onnx.GraphProto, names: edit.Names, seen: set[str], knob: str = "") -> None:
    """Give each node a unique name. The nodes in the body of a loop also get the `knob` of that loop."""
    for index, node in enumerate(graph.node):
        if not node.name or node.name in seen:
            node.name = names.new(f"{node.name or node.op_type}_{index}")
        seen.add(node.name)
        node.doc_string = knob or node.doc_string
        for inner in onnx_files.subgraphs(node):
            _name_nodes(inner, names, seen, knob if layers.branches(node) else node.doc_string)
