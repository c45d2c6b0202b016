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
    """The names of the node's inputs, and of all the values that its subgraphs read."""
    read = set(node.input)
    for subgraph in subgraphs(node):
        read.update(value.name for value in subgraph.output)
        for inner in subgraph.node:
            read |= names_read(inner)
    read.discard("")  # An optional input that is left out.
    return read


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Put each node after those that it reads, as ONNX asks and not every writer does. A sorted graph is untouched."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needs = {}
    for index, node in enumerate(graph.node):
        needs[index] = sorted(makers[name] for name in names_read(node) if name in makers)
    if any(max(needed, default=0) > index for index, needed in needs.items()):
        with suppress(graphlib.CycleError):  # The runtime says what is wrong with such a graph.
            order = graphlib.TopologicalSorter(needs).static_order()
            ordered = onnx.GraphProto(node=[graph.node[index] for index in order])
            del graph.node[:]
            graph.node.extend(ordered.node)
    for node in graph.node:
        for inner in subgraphs(node):
            sort_nodes(inner)


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor that can hold weights."""
    function_nodes = _function_nodes(model)
    every = list(graphs(model.graph))
    for node in function_nodes:
        for inner in subgraphs(node):
            every += graphs(inner)
    for graph in every:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for node in itertools.chain(function_nodes, *(graph.node for graph in every)):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors


def _function_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for function in model.functions for node in function.node]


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
    """Write the model, and return the weight files that it needs. A large one loses its weights to such a file."""
    weights = []
    if is_large(model):
        weights.append(_move_weights_out(model, path.with_suffix(".data")))
    path.write_bytes(model.SerializeToString(deterministic=True))
    return weights


def _move_weights_out(model: onnx.ModelProto, draft: Path) -> Path:
    """Write all but the tiny weights to `draft`, rename that after its content, and point the model at it."""
    moved = []
    with draft.open("wb") as file:
        for tensor in tensors(model):
            data = tensor.raw_data
            if len(data) >= 1024:
                file.write(bytes(-file.tell() % 4096))  # Aligned, so that a runtime can map it.
                moved.append((tensor, file.tell(), len(data)))
                file.write(data)
                tensor.ClearField("raw_data")
    path = files.name_by_content(draft, draft.parent)
    for tensor, offset, length in moved:
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=path.name)
        tensor.external_data.add(key="offset", value=str(offset))
        tensor.external_data.add(key="length", value=str(length))
    return path


def describe(path: Path, model: onnx.ModelProto) -> Graph:
    """Collect what a guard needs to know of the model's nodes. This also sorts them."""
    nodes = [node for graph in graphs(model.graph) for node in graph.node]
    nodes += _function_nodes(model)
    quantised = any(_QUANTISED.search(node.op_type) for node in nodes)
    false_flags = {tensor.name for tensor in model.graph.initializer if _is_false(tensor)}
    random = [f"{node.name or node.output[0]} ({node.op_type})" for node in nodes if _is_random(node, false_flags)]
    sort_nodes(model.graph)
    operators = sorted({node.op_type for node in nodes})
    names = [node.name for node in layers.nodes_in_order(model.graph)]
    return Graph(path, names, layers.names(model.graph), quantised, random, operators=operators)


def _is_false(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type == onnx.TensorProto.BOOL and not any(tensor.raw_data or tensor.int32_data)


def _is_random(node: onnx.NodeProto, false_flags: set[str]) -> bool:
    if node.op_type == "Dropout":  # Its third input is the training mode, which is off if it is left out.
        return any(name and name not in false_flags for name in node.input[2:])
    return bool(node.op_type.startswith(_RANDOM))


def signature(model: onnx.ModelProto, name: str) -> Signature:
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {value.name: _tensor(value, f"{name}: input") for value in model.graph.input}
    return Signature(
        {own: tensor for own, tensor in inputs.items() if own not in weights},
        {value.name: _tensor(value, f"{name}: output") for value in model.graph.output},
        defaults={own: tensor for own, tensor in inputs.items() if own in weights},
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
    if not declared.HasField("shape"):
        return Tensor(dtype, None)
    sizes = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim)
    return Tensor(dtype, sizes)


def _external(model: onnx.ModelProto, name: str) -> Iterator[tuple[onnx.TensorProto, str, int, int]]:
    """Yield each tensor that lies in another file, with that file's name, the offset, and the length or -1."""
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
