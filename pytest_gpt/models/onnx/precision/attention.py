"""The forms of attention: as one operator or as basic ones, and with a cache that is copied or grows in place."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper

from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import graph as edit
from pytest_gpt.models.onnx.precision import prepare
from pytest_gpt.models.onnx.precision.knobs import FUSED_OPERATORS, IN_PLACE_KEY
from pytest_gpt.models.onnx.precision.outcome import Stays
from pytest_gpt.models.onnx.precision.writer import Writer

_SCATTER_OPSET = 24
_TIME = 2
"""The axis of a cache that grows: it is (batch, heads, time, width)."""


def unfuse(model: onnx.ModelProto) -> None:
    """Replace each fused operator by the basic ones that ONNX defines it by."""
    fused = {("", name) for name in FUSED_OPERATORS}
    if any((node.domain, node.op_type) in fused for node in edit.nodes(model.graph)):
        typed = onnx.shape_inference.infer_shapes(edit.without_weights(model))  # A definition depends on the types.
        prepare.adopt(model, inliner.inline_selected_functions(typed, sorted(fused), inline_schema_functions=True))


def share_heads(graph: onnx.GraphProto) -> None:
    """Have Attention read each key and value head once. An exporter repeats it for each query head."""
    makers = _makers(graph)
    stored = edit.weights(graph)

    def unrepeated(name: str) -> str | None:
        for operator in ("Reshape", "Expand", "Unsqueeze"):
            node = makers.get(name)
            if node is None or node.op_type != operator:
                return None
            name, second = node.input
        is_beside_the_heads = second in stored and numpy_helper.to_array(stored[second]).tolist() == [2]
        return name if is_beside_the_heads else None

    changed = False
    for node in _attentions(graph):
        keys, values = map(unrepeated, node.input[1:3])
        if keys and values and not edit.attribute(node, "kv_num_heads", 0):
            node.input[1:3] = keys, values
            changed = True
    if changed:
        edit.drop_unused(graph)


@dataclass(frozen=True)
class _Cache:
    """An input that becomes an output by getting new entries at its end."""

    concat: onnx.NodeProto

    @property
    def past(self) -> str:
        return str(self.concat.input[0])

    @property
    def grown(self) -> str:
        return str(self.concat.output[0])


def grow_in_place(model: onnx.ModelProto, runs: Callable[[onnx.ModelProto], bool]) -> None:
    """Write new keys and values into caches that have room to spare, where the graph copies the whole for each token.

    The caller then gives each cache's buffer as both input and output, and says in one more input how much of it is
    filled. The model's metadata tells it how. Raises `Stays`, with the model unchanged, if that cannot be done.
    """
    graph = model.graph
    caches = _caches(graph)
    if not caches:
        return
    new_length = _input_axis_like(graph, caches[0].concat.input[1])
    if not (runs(_scatter_alone()) and prepare.raise_opset(model, _SCATTER_OPSET)):
        raise Stays("this runtime has no TensorScatter")
    caches = _caches(graph)  # Raising the opset has replaced the nodes.
    names = edit.Names(graph)
    filled = names.new("filled")
    graph.input.append(helper.make_tensor_value_info(filled, TensorProto.INT64, [None]))
    writer = _InPlaceWriter(Writer(names, None), caches, filled, new_length, edit.element_types(model))
    edit.replace_nodes(graph, writer.rewritten(graph))
    edit.drop_unused(graph)

    buffers = {name for cache in caches for name in (cache.past, cache.grown)}
    edit.remove_where(graph.value_info, lambda value: value.name in buffers)
    for value in (*graph.input, *graph.output):
        if value.name in buffers:
            value.type.tensor_type.shape.dim[_TIME].dim_param = "capacity"
    how = {"caches": {cache.past: cache.grown for cache in caches}, "filled": filled, "new": new_length}
    model.metadata_props.add(key=IN_PLACE_KEY, value=json.dumps(how))


class _InPlaceWriter:
    def __init__(
        self, write: Writer, caches: list[_Cache], filled: str, new_length: tuple[str, int], types: dict[str, int]
    ) -> None:
        self._write = write
        self._pasts = {cache.past for cache in caches}
        self._grown = {cache.grown for cache in caches}
        self._filled = filled
        self._new_length = new_length
        self._types = types

    def rewritten(self, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        write = self._write
        for node in graph.node:
            write.replaced = node
            if node.output[0] in self._grown:
                write.add_main("TensorScatter", *node.input, self._filled)
                write.nodes[-1].output[0] = node.output[0]
            elif node.op_type == "Shape" and node.input[0] in self._pasts | self._grown:
                self._true_shape(node)
            else:
                if node.op_type == "Attention" and node.input[1] in self._grown:
                    node.input[3] = self._padded(node.input[3], node.input[1])
                write.nodes.append(node)
        return write.nodes

    def _true_shape(self, node: onnx.NodeProto) -> None:
        """The shape that the cache would have without its spare room."""
        write, cache = self._write, node.input[0]
        length = write.once("past", lambda: write.add("ReduceMax", self._filled))
        if cache in self._grown:
            source, axis = self._new_length
            length = write.add("Add", length, write.add("Shape", source, start=axis, end=axis + 1))
        before, after = write.add("Shape", cache, end=_TIME), write.add("Shape", cache, start=_TIME + 1)
        whole = write.add("Concat", before, length, after, axis=0)
        ends = (self._numbers(edit.attribute(node, name, default)) for name, default in (("start", 0), ("end", 4)))
        write.add("Slice", whole, *ends)
        write.nodes[-1].output[0] = node.output[0]

    def _padded(self, mask: str, cache: str) -> str:
        """The mask, lengthened so that it hides the spare room. All caches have the same."""
        write = self._write

        def pad() -> str:
            capacity = write.add("Shape", cache, start=_TIME, end=_TIME + 1)
            spare = write.add("Sub", capacity, write.add("Shape", mask, start=-1))
            dtype = helper.tensor_dtype_to_np_dtype(self._types[mask])
            hidden = write.weight("hidden", np.array(False if dtype.kind == "b" else -np.inf, dtype))
            pads = write.add("Concat", self._numbers(0), spare, axis=0)
            return write.add("Pad", mask, pads, hidden, self._numbers(-1))

        return write.once(("mask", mask), pad)

    def _numbers(self, number: int) -> str:
        return self._write.once(number, lambda: self._write.weight("number", np.array([number], np.int64)))


def _caches(graph: onnx.GraphProto) -> list[_Cache]:
    """All of the graph's. They will have spare room, so only a masked, fused attention may read their values."""
    inputs, outputs = ({value.name for value in values} for values in (graph.input, graph.output))
    caches = [
        _Cache(node)
        for node in graph.node
        if node.op_type == "Concat"
        and len(node.input) == 2
        and (node.input[0] in inputs and node.output[0] in outputs)
        and edit.attribute(node, "axis", 0) in (_TIME, _TIME - 4)
    ]
    readers: Counter[str] = Counter()
    for node in graph.node:
        if node.op_type != "Shape":
            readers.update(onnx_files.names_read(node))
    for node in _attentions(graph):
        if len(node.input) == 4 and node.input[3] and not edit.attribute(node, "is_causal", 0):
            readers.subtract(node.input[1:3])
    for cache in caches:
        if readers[cache.past] > 1 or readers[cache.grown]:
            raise Stays(f'more than a fused, masked attention reads "{cache.past}"')
    return caches


def _input_axis_like(graph: onnx.GraphProto, new_entries: str) -> tuple[str, int]:
    """An axis of an input that is as long as the new entries are many, by the names that the graph gives its sizes."""
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*graph.value_info, *graph.input)}
    sizes = shapes.get(new_entries, ())
    if len(sizes) == 4 and sizes[_TIME].dim_param:
        for value in graph.input:
            for axis, size in enumerate(shapes[value.name]):
                if size.dim_param == sizes[_TIME].dim_param:
                    return value.name, axis
    raise Stays("the graph's shapes do not say which input has the new tokens")


def _scatter_alone() -> onnx.ModelProto:
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1, 1, 1]) for name in ("past", "new", "grown")]
    graph = helper.make_graph(
        [helper.make_node("TensorScatter", ["past", "new"], ["grown"])], "node", values[:2], values[2:]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _SCATTER_OPSET)], ir_version=10)


def _attentions(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for node in graph.node if node.op_type == "Attention" and node.domain in edit.STANDARD_DOMAINS)


def _makers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output}
