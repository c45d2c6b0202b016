"""Small edits and questions that every rewrite of a graph needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper

from pytest_gpt.core.arrays import Array
from pytest_gpt.models.onnx import onnx_files

STANDARD_DOMAINS = ("", "ai.onnx")
"""The two spellings of the domain of ONNX's own operators."""

_SMALL = 64
"""A tensor up to this size may be a shape or a list of axes, which inference needs to read."""


class Names:
    """Hands out names that nothing in the graph has."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._taken = {name for inner in onnx_files.graphs(graph) for name in names_defined(inner)}
        self._taken |= {node.name for node in nodes(graph)}

    def new(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def weight(self, name: str, array: Array, graph: onnx.GraphProto | None = None) -> str:
        """Add a weight to a graph; by default to the outermost, where every subgraph sees it."""
        name = self.new(name)
        if graph is None:
            graph = self._graph
        graph.initializer.append(numpy_helper.from_array(array, name))
        return name


def nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes of the graph and of all its subgraphs."""
    return (node for inner in onnx_files.graphs(graph) for node in inner.node)


def weights(graph: onnx.GraphProto) -> dict[str, TensorProto]:
    """The weights of the graph and of all its subgraphs, by name."""
    return {tensor.name: tensor for inner in onnx_files.graphs(graph) for tensor in inner.initializer}


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name), default)


def replace_nodes(graph: onnx.GraphProto, new: Iterable[onnx.NodeProto]) -> None:
    holder = onnx.GraphProto(node=new)  # A copy, since some of the new nodes may be the graph's own.
    del graph.node[:]
    graph.node.extend(holder.node)


def remove_where(items: Any, unwanted: Callable[[Any], bool]) -> None:
    """Delete from a repeated protobuf field in place, which copies no weights."""
    for index in reversed(range(len(items))):
        if unwanted(items[index]):
            del items[index]


def drop_unused(graph: onnx.GraphProto) -> None:
    """Remove nodes and weights that nothing reads, and the recorded types of values that are gone."""
    read = {value.name for value in graph.output}

    def is_unused(node: onnx.NodeProto) -> bool:
        if read.isdisjoint(outputs_of(node)):
            return True
        for inner in onnx_files.subgraphs(node):
            drop_unused(inner)
        read.update(onnx_files.names_read(node))
        return False

    remove_where(graph.node, is_unused)  # It starts at the end, so a node's readers are seen before the node.
    remove_where(graph.initializer, lambda tensor: tensor.name not in read)
    made = {name for node in graph.node for name in node.output}
    remove_where(graph.value_info, lambda value: value.name not in made)


def outputs_of(node: onnx.NodeProto) -> list[str]:
    """The names of a node's outputs, without the optional ones that it leaves out."""
    return [name for name in node.output if name]


def names_defined(graph: onnx.GraphProto) -> set[str]:
    """The names of the graph's inputs, weights and nodes' outputs. Its subgraphs' are not among them."""
    names = {item.name for item in (*graph.input, *graph.initializer)}
    names.update(sparse.values.name for sparse in graph.sparse_initializer)
    for node in graph.node:
        names.update(outputs_of(node))
    return names


def opset(model: onnx.ModelProto, domain: str = "") -> int:
    """The version of a domain's operators that the model uses."""
    for entry in model.opset_import:
        both_standard = entry.domain in STANDARD_DOMAINS and domain in STANDARD_DOMAINS
        if both_standard or entry.domain == domain:
            return int(entry.version)
    return 1


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with inputs in place of its large weights, for tools that copy it or stop at 2 GB."""
    graph = model.graph
    light = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    light.graph.CopyFrom(
        helper.make_graph(graph.node, "outline", graph.input, graph.output, None, None, graph.value_info)
    )
    light.graph.sparse_initializer.extend(graph.sparse_initializer)
    for tensor in graph.initializer:
        if len(tensor.dims) <= 1 and sum(tensor.dims) <= _SMALL:
            light.graph.initializer.append(tensor)
        else:
            light.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return light


def adopt(model: onnx.ModelProto, light: onnx.ModelProto) -> None:
    """Give the model the nodes, opsets and new weights of `light`, which a tool made of `without_weights(model)`."""
    known = {tensor.name for tensor in model.graph.initializer}
    model.graph.initializer.extend(tensor for tensor in light.graph.initializer if tensor.name not in known)
    replace_nodes(model.graph, light.graph.node)
    for field in ("opset_import", "functions"):
        model.ClearField(field)
        getattr(model, field).extend(getattr(light, field))


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    """The type of each tensor that inference can tell."""
    inferred = onnx.shape_inference.infer_shapes(without_weights(model))
    types = {}
    for graph in onnx_files.graphs(inferred.graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            types[value.name] = value.type.tensor_type.elem_type
        for tensor in graph.initializer:
            types[tensor.name] = tensor.data_type
    return {name: kind for name, kind in types.items() if kind}


def uses_fp16(model: onnx.ModelProto) -> bool:
    """Whether a weight, an input, an output or the result of a Cast is in fp16."""
    graph = model.graph
    kinds = {tensor.data_type for tensor in graph.initializer}
    kinds |= {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    for node in nodes(graph):
        if node.op_type == "Cast":
            kinds.update(entry.i for entry in node.attribute)
    return TensorProto.FLOAT16 in kinds
