"""Small edits and questions that every rewrite of a graph needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx
from onnx import TensorProto

from pytest_gpt.models.onnx import onnx_files


def remove_where(items: Any, unwanted: Callable[[Any], bool]) -> None:
    """Delete from a repeated protobuf field in place, which copies no weights."""
    for index in reversed(range(len(items))):
        if unwanted(items[index]):
            del items[index]


def tidy(model: onnx.ModelProto) -> None:
    """Drop exporters' stack traces, which hold paths, and stop listing weights as inputs, which blocks rewrites."""
    for graph in onnx_files.graphs(model.graph):
        for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
            item.ClearField("doc_string")
            item.ClearField("metadata_props")
    weights = {tensor.name for tensor in model.graph.initializer}
    remove_where(model.graph.input, lambda value: value.name in weights)
    model.ir_version = max(model.ir_version, 4)  # The first to allow weights that are not inputs.


def lift_constants(graph: onnx.GraphProto) -> None:
    """Turn float Constant nodes into weights, since only weights get converted."""
    outputs = {value.name for value in graph.output}

    def lifted(node: onnx.NodeProto) -> bool:
        if (
            node.op_type != "Constant"
            or node.output[0] in outputs
            or node.attribute[0].t.data_type != TensorProto.FLOAT
        ):
            return False
        graph.initializer.append(node.attribute[0].t)
        graph.initializer[-1].name = node.output[0]
        return True

    remove_where(graph.node, lifted)


def drop_unused(graph: onnx.GraphProto) -> None:
    """Remove weights that nothing reads, and the recorded types of values that are gone."""
    read = names_read(graph)
    remove_where(graph.initializer, lambda tensor: tensor.name not in read)
    made = {name for node in graph.node for name in node.output}
    remove_where(graph.value_info, lambda value: value.name not in made)


def names_read(graph: onnx.GraphProto) -> set[str]:
    inner = list(onnx_files.graphs(graph))
    return {name for g in inner for node in g.node for name in node.input} | {v.name for g in inner for v in g.output}


def opset(model: onnx.ModelProto, domain: str = "") -> int:
    aliases = ("", "ai.onnx") if domain in ("", "ai.onnx") else (domain,)
    return next((entry.version for entry in model.opset_import if entry.domain in aliases), 1)


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    """The type of each tensor that inference can tell. It runs without the large weights, so size is no limit."""
    graph = model.graph
    outline = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    outline.graph.CopyFrom(
        onnx.helper.make_graph(graph.node, "outline", graph.input, graph.output, value_info=graph.value_info)
    )
    for tensor in graph.initializer:
        if len(tensor.dims) <= 1 and sum(tensor.dims) <= 64:
            outline.graph.initializer.append(tensor)
        else:
            outline.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    inferred = onnx.shape_inference.infer_shapes(outline).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*inferred.input, *inferred.value_info, *inferred.output)}
    types.update({tensor.name: tensor.data_type for tensor in graph.initializer})
    return {name: kind for name, kind in types.items() if kind}


def uses_fp16(model: onnx.ModelProto) -> bool:
    graph = model.graph
    kinds = {tensor.data_type for tensor in graph.initializer}
    kinds |= {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    kinds |= {attribute.i for node in graph.node if node.op_type == "Cast" for attribute in node.attribute}
    return TensorProto.FLOAT16 in kinds
