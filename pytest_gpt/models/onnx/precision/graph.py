"""Small edits and questions that every rewrite of a graph needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper

from pytest_gpt.core.arrays import Array
from pytest_gpt.models.onnx import onnx_files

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
    """Those of its subgraphs too."""
    return (node for inner in onnx_files.graphs(graph) for node in inner.node)


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name), default)


def replace_nodes(graph: onnx.GraphProto, new: Iterable[onnx.NodeProto]) -> None:
    holder = onnx.GraphProto(node=new)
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
        if read.isdisjoint(filter(None, node.output)):
            return True
        for inner in onnx_files.subgraphs(node):
            drop_unused(inner)
        read.update(onnx_files.names_read(node))
        return False

    remove_where(graph.node, is_unused)
    remove_where(graph.initializer, lambda tensor: tensor.name not in read)
    made = {name for node in graph.node for name in node.output}
    remove_where(graph.value_info, lambda value: value.name not in made)


def names_defined(graph: onnx.GraphProto) -> set[str]:
    named = (*graph.input, *graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
    return {item.name for item in named} | {name for node in graph.node for name in node.output if name}


def opset(model: onnx.ModelProto, domain: str = "") -> int:
    aliases = ("", "ai.onnx") if domain in ("", "ai.onnx") else (domain,)
    return next((entry.version for entry in model.opset_import if entry.domain in aliases), 1)


def outline(model: onnx.ModelProto) -> onnx.ModelProto:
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


def take_outline(model: onnx.ModelProto, light: onnx.ModelProto) -> None:
    """Bring back what a tool made of the outline."""
    known = {tensor.name for tensor in model.graph.initializer}
    model.graph.initializer.extend(tensor for tensor in light.graph.initializer if tensor.name not in known)
    replace_nodes(model.graph, light.graph.node)
    for field in ("opset_import", "functions"):
        model.ClearField(field)
        getattr(model, field).extend(getattr(light, field))


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    """The type of each tensor that inference can tell."""
    types = {}
    for graph in onnx_files.graphs(onnx.shape_inference.infer_shapes(outline(model)).graph):
        types.update({v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)})
        types.update({tensor.name: tensor.data_type for tensor in graph.initializer})
    return {name: kind for name, kind in types.items() if kind}


def uses_fp16(model: onnx.ModelProto) -> bool:
    graph = model.graph
    kinds = {tensor.data_type for tensor in graph.initializer}
    kinds |= {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    kinds |= {entry.i for node in nodes(graph) if node.op_type == "Cast" for entry in node.attribute}
    return TensorProto.FLOAT16 in kinds
