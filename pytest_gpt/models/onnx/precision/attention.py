"""The forms of attention: as one operator or as basic ones, and with a cache that is copied or grows in place."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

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
_SWAP = [0, 2, 1, 3]
"""Between (batch, heads, time, width), which is how a graph has its caches, and (batch, time, heads, width)."""

_Shapes = Mapping[str, list[Any]]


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


def grow_in_place(model: onnx.ModelProto, runs: Callable[[onnx.ModelProto], bool]) -> None:
    """Write new keys and values into caches that have room to spare, where the graph copies the whole for each token.

    Each cache becomes a buffer of (batch, capacity, heads * width). In that order its attention needs no transposes.
    The caller gives the buffer as both input and output, and says in one more input how much of it is filled. The
    model's metadata tells it how. Raises `Stays`, with the model unchanged, if that cannot be done.
    """
    graph = model.graph
    shapes = {value.name: _sizes(value) for value in (*graph.value_info, *graph.input)}
    appends = _appends(graph, shapes)
    if not appends:
        return
    new_length = _input_axis_like(graph, shapes, appends[0].input[1])
    caches = {node.input[0]: node.output[0] for node in appends}
    if not (runs(_scatter_alone()) and prepare.raise_opset(model, _SCATTER_OPSET)):
        raise Stays("this runtime has no TensorScatter")
    names = edit.Names(graph)
    filled = names.new("filled")
    graph.input.append(helper.make_tensor_value_info(filled, TensorProto.INT64, [None]))
    writer = _InPlaceWriter(model, Writer(names, None), shapes, caches, filled, new_length)
    edit.replace_nodes(graph, writer.rewritten())
    edit.drop_unused(graph)

    ends = {value.name: value for value in (*graph.input, *graph.output)}
    described = {}
    for past, grown in caches.items():
        rows, heads, _, width = shapes[past]
        described[past] = {"output": grown, "heads": heads}
        for name in (past, grown):
            kind = ends[name].type.tensor_type.elem_type
            ends[name].CopyFrom(helper.make_tensor_value_info(name, kind, [rows, "capacity", heads * width]))
    edit.remove_where(graph.value_info, lambda value: value.name in ends)
    how = {"caches": described, "filled": filled, "new": new_length}
    model.metadata_props.add(key=IN_PLACE_KEY, value=json.dumps(how))


class _InPlaceWriter:
    def __init__(
        self,
        model: onnx.ModelProto,
        write: Writer,
        shapes: _Shapes,
        caches: Mapping[str, str],
        filled: str,
        new_length: tuple[str, int],
    ) -> None:
        """`caches` has each one's output by its input."""
        self._graph = model.graph
        self._types = edit.element_types(model)
        self._makers = _makers(model.graph)
        self._write = write
        self._shapes = shapes
        self._past_of = {name: past for past, grown in caches.items() for name in (past, grown)}
        self._filled = filled
        self._new_length = new_length
        self._merged_as: dict[str, str] = {}
        """For a value with an axis of heads, the same with those merged into the last axis."""

    def rewritten(self) -> list[onnx.NodeProto]:
        write = self._write
        for node in self._graph.node:
            write.replaced = node
            if node.output[0] in self._past_of:
                write.add_main("TensorScatter", node.input[0], self._merged(node.input[1]), self._filled, axis=1)
            elif node.op_type == "Shape" and node.input[0] in self._past_of:
                self._true_shape(node)
            elif node.op_type == "Attention" and node.input[1] in self._past_of:
                self._attend(node)
            elif self._merges_heads(node):
                write.add_main("Identity", self._merged_as[self._makers[node.input[0]].input[0]])
            else:
                write.nodes.append(node)
                continue
            write.nodes[-1].output[0] = node.output[0]
        return write.nodes

    def _attend(self, node: onnx.NodeProto) -> None:
        write = self._write
        query, keys, values, mask = node.input
        heads = self._shapes[query][1]
        inputs = self._merged(query), keys, values, self._padded(mask, keys)
        counts = {"q_num_heads": heads, "kv_num_heads": self._shapes[self._past_of[keys]][1]}
        result = self._merged_as[node.output[0]] = write.add_main("Attention", *inputs, keeps_attributes=True, **counts)
        # Most graphs merge the heads at once, and then nothing reads these two.
        write.add("Transpose", write.add("Reshape", result, self._numbers(0, 0, heads, -1)), perm=_SWAP)

    def _merges_heads(self, node: onnx.NodeProto) -> bool:
        swap = self._makers.get(node.input[0]) if node.op_type == "Reshape" else None
        if not (swap and _swaps_heads(swap) and swap.input[0] in self._merged_as):
            return False
        return self._is_merged_form(node.output[0], node.input[0])

    def _is_merged_form(self, merged: str, split: str) -> bool:
        """Whether a Reshape between the two leaves their batch and time as they are."""
        one, other = self._shapes.get(merged, ()), self._shapes.get(split, ())
        if len(one) != 3 or len(other) != 4 or not all(isinstance(size, int) for size in other[2:]):
            return False
        return bool(one[2] == other[2] * other[3])

    def _merged(self, name: str) -> str:
        """From (batch, heads, time, width) to (batch, time, heads * width), by going back to where they were split."""
        write, maker = self._write, self._makers.get(name)
        if maker and maker.op_type == "RotaryEmbedding" and edit.attribute(maker, "num_heads", 0):
            rotated = write.add(maker.op_type, self._merged(maker.input[0]), *maker.input[1:])
            write.nodes[-1].attribute.extend(maker.attribute)
            return rotated
        if not (maker and _swaps_heads(maker)):
            return write.add("Reshape", write.add("Transpose", name, perm=_SWAP), self._numbers(0, 0, -1))
        split = self._makers.get(maker.input[0])
        if split and split.op_type == "Reshape" and self._is_merged_form(split.input[0], split.output[0]):
            return str(split.input[0])
        return write.add("Reshape", maker.input[0], self._numbers(0, 0, -1))

    def _true_shape(self, node: onnx.NodeProto) -> None:
        """The shape that the cache had before it became a buffer."""
        write, cache = self._write, node.input[0]
        _, heads, _, width = self._shapes[self._past_of[cache]]
        length = write.once("past", lambda: write.add("ReduceMax", self._filled))
        if cache != self._past_of[cache]:
            source, axis = self._new_length
            length = write.add("Add", length, write.add("Shape", source, start=axis, end=axis + 1))
        rows = write.add("Shape", self._filled)
        whole = write.add("Concat", rows, self._numbers(heads), length, self._numbers(width), axis=0)
        start, end = edit.attribute(node, "start", 0), edit.attribute(node, "end", 4)
        write.add("Slice", whole, self._numbers(start), self._numbers(end))

    def _padded(self, mask: str, cache: str) -> str:
        """The mask, lengthened so that it hides the spare room. All caches have the same."""
        write = self._write

        def pad() -> str:
            spare = write.add("Sub", write.add("Shape", cache, start=1, end=2), write.add("Shape", mask, start=-1))
            dtype = helper.tensor_dtype_to_np_dtype(self._types[mask])
            hidden = write.weight("hidden", np.array(False if dtype.kind == "b" else -np.inf, dtype))
            pads = write.add("Concat", self._numbers(0), spare, axis=0)
            return write.add("Pad", mask, pads, hidden, self._numbers(-1))

        return write.once(("mask", mask), pad)

    def _numbers(self, *numbers: int) -> str:
        return self._write.once(numbers, lambda: self._write.weight("numbers", np.array(numbers, np.int64)))


def _appends(graph: onnx.GraphProto, shapes: _Shapes) -> list[onnx.NodeProto]:
    """The nodes that make an output of an input by adding to its end.

    Such a cache will have spare room, so only a masked, fused attention may read its values.
    """
    inputs, outputs = ({value.name for value in values} for values in (graph.input, graph.output))
    appends = []
    readers: Counter[str] = Counter()
    for node in graph.node:
        if node.op_type != "Shape":
            readers.update(onnx_files.names_read(node))
        joins_two = node.op_type == "Concat" and len(node.input) == 2 and edit.attribute(node, "axis", 0) in (2, -2)
        if joins_two and node.input[0] in inputs and node.output[0] in outputs:
            appends.append(node)
    grown = {node.output[0] for node in appends}
    for node in _attentions(graph):
        is_masked = len(node.input) == 4 and node.input[3] and not edit.attribute(node, "is_causal", 0)
        if is_masked and grown.issuperset(node.input[1:3]) and _has_heads(shapes.get(node.input[0], ())):
            readers.subtract(node.input[1:3])
    for node in appends:
        past = node.input[0]
        if readers[past] > 1 or readers[node.output[0]] or not _has_heads(shapes[past]):
            raise Stays(f'more than a fused, masked attention reads "{past}"')
    return appends


def _input_axis_like(graph: onnx.GraphProto, shapes: _Shapes, new_entries: str) -> tuple[str, int]:
    """An axis of an input that is as long as the new entries are many, by the names that the graph gives its sizes."""
    for count in shapes.get(new_entries, [])[2:3]:
        for value in graph.input:
            if count and isinstance(count, str) and count in shapes[value.name]:
                return value.name, shapes[value.name].index(count)
    raise Stays("the graph's shapes do not say which input has the new tokens")


def _sizes(value: onnx.ValueInfoProto) -> list[Any]:
    """Each a number, or the name of a free size."""
    return [size.dim_value or size.dim_param for size in value.type.tensor_type.shape.dim]


def _has_heads(shape: Sequence[Any]) -> bool:
    return len(shape) == 4 and isinstance(shape[1], int) and isinstance(shape[3], int)


def _swaps_heads(node: onnx.NodeProto) -> bool:
    return node.op_type == "Transpose" and edit.attribute(node, "perm", None) == _SWAP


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
