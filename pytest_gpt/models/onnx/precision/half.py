"""Running chosen nodes in fp16 or bf16.

ONNX Runtime's converter has no bf16, and narrows the tensors between the nodes that it is told to leave in fp32,
so a group that overflows in fp16 would still overflow. Here an original name always keeps its original type: a
converted node writes to a new name, and a Cast is added only where two precisions meet.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import graph as edit

TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}

_LEFT_ALONE = {"Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
_SHAPE_ONLY = {"Shape", "Size"}


def narrow(model: onnx.ModelProto, wanted: Mapping[str, str]) -> set[str]:
    """Convert the nodes in `wanted`, a precision by node name, in place. Returns the names of those that changed."""
    graph = model.graph
    types = edit.element_types(model)
    values = _Values(graph)
    # Arithmetic on shapes and constants stays in fp32: it is folded away, and fp16 cannot count past 2048.
    from_data = {value.name for value in graph.input}
    changed = set()
    for original in graph.node:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        captured = sorted({name for inner in onnx_files.subgraphs(node) for name in edit.names_read(inner)})
        if node.op_type in _SHAPE_ONLY:
            node.input[0] = values.as_made(node.input[0])
            values.nodes.append(node)
            continue
        inputs: list[int] = []
        outputs: list[int] = []
        precision = wanted.get(node.name, "")
        if from_data.intersection([*node.input, *captured]):
            from_data.update(filter(None, node.output))
            if precision and not captured:
                inputs, outputs = _slots(node, types, edit.opset(model, node.domain))
        for name in captured:
            values.get(name, "fp32")
        for slot, name in enumerate(node.input):
            node.input[slot] = values.get(name, precision if slot in inputs else "fp32")
        for slot in outputs:
            node.output[slot] = values.make(node.output[slot], precision)
        if inputs:
            changed.add(node.name)
        values.nodes.append(node)
    for value in graph.output:
        values.get(value.name, "fp32")
    if changed:
        del graph.node[:]
        graph.node.extend(values.nodes)
        edit.drop_unused(graph)
    return changed


def _slots(node: onnx.NodeProto, types: Mapping[str, int], opset: int) -> tuple[list[int], list[int]]:
    """The fp32 inputs and outputs that the operator lets be narrow. Both are empty if the node must stay."""
    if node.op_type in _LEFT_ALONE or not all(name in types for name in (*node.input, *node.output) if name):
        return [], []
    try:
        schema = onnx.defs.get_schema(node.op_type, opset, "" if node.domain == "ai.onnx" else node.domain)
    except onnx.defs.SchemaError:
        return [], []
    free = {c.type_param_str for c in schema.type_constraints if "tensor(float16)" in c.allowed_type_strs}

    def floats(names: list[str], formals: Sequence[onnx.defs.OpSchema.FormalParameter]) -> dict[int, str]:
        return {
            slot: formals[min(slot, len(formals) - 1)].type_str
            for slot, name in enumerate(names)
            if name and types[name] == TensorProto.FLOAT
        }

    inputs = {slot: kind for slot, kind in floats(list(node.input), schema.inputs).items() if kind in free}
    if node.op_type == "Resize":
        inputs.pop(1, None)  # The region of interest is a coordinate, not data.
    made = floats(list(node.output), schema.outputs)
    outputs = [slot for slot, kind in made.items() if kind in inputs.values()]
    # Where an attribute sets the output's type, narrow inputs would gain nothing.
    return ([], []) if made and not outputs else (list(inputs), outputs)


class _Values:
    """The new node list, and the name under which each value exists in each precision."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._graph = graph
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._taken = edit.names_read(graph) | {name for node in graph.node for name in node.output}
        self._made_in: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def make(self, name: str, precision: str) -> str:
        """Note that a node writes this value in a narrow precision."""
        self._made_in[name] = precision
        return self._new(name, precision)

    def as_made(self, name: str) -> str:
        return self._names[name, self._made_in[name]] if name in self._made_in else name

    def get(self, name: str, precision: str) -> str:
        if (name, precision) in self._names:
            return self._names[name, precision]
        if precision == "fp32" and name not in self._made_in:
            return name
        new = self._new(name, precision)
        if name in self._weights:
            self._graph.initializer.append(_narrowed(self._weights[name], TYPES[precision], new))
        else:
            kind = TYPES.get(precision, TensorProto.FLOAT)
            self.nodes.append(helper.make_node("Cast", [self.as_made(name)], [new], f"{name}/to_{precision}", to=kind))
        return new

    def _new(self, name: str, precision: str) -> str:
        new = name if precision == "fp32" else f"{name}.{precision}"
        while precision != "fp32" and new in self._taken:
            new += "_"
        self._taken.add(new)
        self._names[name, precision] = new
        return new


def _narrowed(weight: TensorProto, kind: int, name: str) -> TensorProto:
    """A finite value stays finite, as in an attention mask, and a lone tiny one stays above 0, as in an epsilon."""
    dtype = helper.tensor_dtype_to_np_dtype(kind)
    limits = ml_dtypes.finfo(dtype)
    array = numpy_helper.to_array(weight)
    least = float(limits.smallest_subnormal) if array.size == 1 else 0.0
    bounded = np.where(np.isfinite(array), np.sign(array) * np.clip(np.abs(array), least, float(limits.max)), array)
    return numpy_helper.from_array(bounded.astype(dtype), name)
