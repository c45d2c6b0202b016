"""Reading and writing ONNX files, with their weights inside or in external files."""

from __future__ import annotations

import graphlib
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.signature import Signature, Tensor
from pytest_gpt.models import layers
from pytest_gpt.models.source import Graph

INLINE_BYTES = 1_500_000_000
"""Weights beyond this go to a file of their own, since protobuf stops at 2 GB."""

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_QUANTISED = re.compile("[Qq]uantize|^QLinear|^QAttention|^QGemm|Integer|NBits|Bnb4")
_EXPORT_AGAIN = "Export the model again, or restore it from version control."


def read_graph(path: Path, name: str, what: str = "model") -> onnx.ModelProto:
    """The model without its external weights."""
    files.require_file(path, name, what)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError:
        raise Problem(f"{what}: {name} is corrupt, or is not an ONNX file", _EXPORT_AGAIN) from None
    if not model.graph.output or not model.opset_import:
        raise Problem(f"{what}: {name} is empty or cut short: it has no outputs or no opset", _EXPORT_AGAIN)
    return model


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """This graph and all those inside it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs(inner)


def names_read(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and all that its subgraphs read."""
    inner = [graph for own in subgraphs(node) for graph in graphs(own)]
    read = {*node.input, *(name for graph in inner for other in graph.node for name in other.input)}
    return read.union(value.name for graph in inner for value in graph.output) - {""}


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Put each node after those that it reads, as ONNX asks and not every writer does. A sorted graph is untouched."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needs = {i: sorted(makers[name] for name in names_read(node) & makers.keys()) for i, node in enumerate(graph.node)}
    if any(needed and needed[-1] > index for index, needed in needs.items()):
        with suppress(graphlib.CycleError):  # The runtime says what is wrong with such a graph.
            ordered = onnx.GraphProto(node=[graph.node[i] for i in graphlib.TopologicalSorter(needs).static_order()])
            del graph.node[:]
            graph.node.extend(ordered.node)
    for node in graph.node:
        for inner in subgraphs(node):
            sort_nodes(inner)


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor that can hold weights."""
    function_nodes = [node for function in model.functions for node in function.node]
    tops = [model.graph, *(inner for node in function_nodes for inner in subgraphs(node))]
    every = [graph for top in tops for graph in graphs(top)]
    for graph in every:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for node in itertools.chain(function_nodes, *(graph.node for graph in every)):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors


def weight_files(model: onnx.ModelProto, folder: Path, name: str) -> list[Path]:
    """The external files, checked to lie in the model's folder and to be long enough."""
    needed: dict[str, int] = {}
    for _, location, offset, length in _external(model, name):
        needed[location] = max(needed.get(location, 0), offset + max(length, 0))
    for location, size in needed.items():
        files.require_file(folder / location, location, f"model: the weights of {name}")
        if (folder / location).stat().st_size < size:
            raise Problem(f"model: {location}, the weights of {name}, is cut short of {size:,} bytes", _EXPORT_AGAIN)
    return [folder / location for location in sorted(needed)]


def load_weights(model: onnx.ModelProto, folder: Path, name: str) -> None:
    """Bring external weights into the model. Unlike ONNX's own loader this follows links, as model caches use."""
    for tensor, location, offset, length in _external(model, name):
        with (folder / location).open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def load(path: Path) -> onnx.ModelProto:
    model = read_graph(path, path.name)
    load_weights(model, path.parent, path.name)
    return model


def is_large(model: onnx.ModelProto) -> bool:
    return sum(len(tensor.raw_data) for tensor in tensors(model)) > INLINE_BYTES


def save(model: onnx.ModelProto, path: Path) -> list[Path]:
    """Write the model, and return its weight file if it needs one. That is named by content, and leaves `model`."""
    weights = []
    if is_large(model):
        moved = []
        with path.with_suffix(".data").open("wb") as file:
            for tensor in tensors(model):
                if len(data := tensor.raw_data) >= 1024:
                    file.write(bytes(-file.tell() % 4096))  # Aligned, so that a runtime can map it.
                    moved.append((tensor, file.tell(), file.write(data)))
                    tensor.ClearField("raw_data")
        weights.append(files.name_by_content(path.with_suffix(".data"), path.parent))
        for tensor, offset, length in moved:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", weights[0].name), ("offset", offset), ("length", length)):
                tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString(deterministic=True))
    return weights


def describe(path: Path, model: onnx.ModelProto) -> Graph:
    nodes = [node for graph in graphs(model.graph) for node in graph.node]
    nodes += [node for function in model.functions for node in function.node]
    quantised = any(_QUANTISED.search(node.op_type) for node in nodes)
    switched_off = {
        t.name for t in model.graph.initializer if t.data_type == t.BOOL and not any(t.raw_data or t.int32_data)
    }
    random = [
        f"{node.name or node.output[0]} ({node.op_type})"
        for node in nodes
        if node.op_type.startswith(_RANDOM) or (node.op_type == "Dropout" and set(node.input[2:]) - {"", *switched_off})
    ]
    sort_nodes(model.graph)
    return Graph(path, [node.name for node in model.graph.node], layers.names(model.graph), quantised, random)


def signature(model: onnx.ModelProto, name: str) -> Signature:
    weights = {tensor.name for tensor in model.graph.initializer}
    return Signature(
        {value.name: _tensor(value, f"{name}: input") for value in model.graph.input if value.name not in weights},
        {value.name: _tensor(value, f"{name}: output") for value in model.graph.output},
    )


def _tensor(value: onnx.ValueInfoProto, what: str) -> Tensor:
    kind = value.type.WhichOneof("value")
    if kind not in ("tensor_type", None):
        raise Problem(
            f'model: {what} "{value.name}" is a {str(kind).removesuffix("_type")}, and only tensors can be compared',
            'Export it as a tensor. With skl2onnx that is options={"zipmap": False}.',
        )
    declared = value.type.tensor_type
    if declared.elem_type not in (0, *onnx.helper.get_all_tensor_dtypes()):
        raise Problem(f'model: {what} "{value.name}" has a type that this ONNX does not know', "Upgrade onnx.")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type or onnx.TensorProto.FLOAT)
    sizes = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim)
    return Tensor(dtype, sizes if declared.HasField("shape") else None)


def _external(model: onnx.ModelProto, name: str) -> Iterator[tuple[onnx.TensorProto, str, int, int]]:
    for tensor in tensors(model):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        entry = {pair.key: pair.value for pair in tensor.external_data}
        location = entry.get("location", "")
        if not files.stays_inside(location):
            raise Problem(
                f"model: {name} keeps weights at {location!r}, which is outside its folder",
                "Save the model with its external data beside it.",
            )
        if not all(entry.get(key, "0").isdecimal() for key in ("offset", "length")):
            raise Problem(
                f'model: {name} is corrupt: the place of the weight "{tensor.name}" is no number', _EXPORT_AGAIN
            )
        yield tensor, location, int(entry.get("offset", 0)), int(entry.get("length", -1))
