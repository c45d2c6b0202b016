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
from pytest_gpt.models.onnx.precision.dialect import Dialect
from pytest_gpt.models.onnx.precision.outcome import Outcome

TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
BF16_OPSET = 13

_PAIRS = {"QuantizeLinear", "DequantizeLinear"}
_LEFT_ALONE = {"Cast", "CastLike", "BitCast", "DynamicQuantizeLinear"}
_SHAPE_ONLY = {"Shape", "Size"}


def narrow(model: onnx.ModelProto, wanted: Mapping[str, str], dialect: Dialect, outcome: Outcome) -> None:
    """`wanted` is a precision by knob."""
    for graph in onnx_files.graphs(model.graph):
        _lift_constants(graph)
    _Narrower(model, wanted, dialect, outcome).convert(model.graph)
    edit.drop_unused(model.graph)


class _Narrower:
    def __init__(self, model: onnx.ModelProto, wanted: Mapping[str, str], dialect: Dialect, outcome: Outcome) -> None:
        self._model, self._wanted, self._dialect, self._outcome = model, wanted, dialect, outcome
        self._types = edit.element_types(model)
        self._names = edit.Names(model.graph)
        self._weights = {t.name: t for graph in onnx_files.graphs(model.graph) for t in graph.initializer}
        # Arithmetic on shapes and constants stays in fp32: it is folded away, and fp16 cannot count past 2048.
        self._from_data = {value.name for graph in onnx_files.graphs(model.graph) for value in graph.input}
        self._fused: set[str] = set()
        """What comes out of a Q/DQ pair that is in fp32. A Cast after it would part the pair from its node."""

    def convert(self, graph: onnx.GraphProto) -> None:
        values = _Values(graph, self._weights, self._names)
        for original in graph.node:
            node = onnx.NodeProto()
            node.CopyFrom(original)
            if node.op_type in _SHAPE_ONLY:
                node.input[0] = values.as_made(node.input[0])
                values.nodes.append(node)
                continue
            read = onnx_files.names_read(node)
            for inner in onnx_files.subgraphs(node):
                if node.op_type not in self._dialect.fp32_bodies:
                    self.convert(inner)
                for name in sorted(read):
                    values.get(name, "fp32")
            if self._from_data & read or node.op_type in _PAIRS:
                self._from_data.update(node.output)
            precision = self._wanted.get(node.doc_string, "")
            inputs, outputs = self._narrow_slots(node, precision)
            for slot, name in enumerate(node.input):
                node.input[slot] = values.get(name, precision if slot in inputs else "fp32")
            for slot in outputs:
                node.output[slot] = values.make(node.output[slot], precision)
            if inputs:
                self._outcome.changed(node)
            elif node.op_type == "DequantizeLinear":
                self._fused.update(node.output)
            values.nodes.append(node)
        for value in graph.output:
            values.get(value.name, "fp32")
        edit.replace_nodes(graph, values.nodes)

    def _narrow_slots(self, node: onnx.NodeProto, precision: str) -> tuple[list[int], list[int]]:
        """Both are empty if the node stays."""
        # Before it is scaled, a sum of 8-bit products is beyond fp16's range.
        is_safe = precision == "bf16" or edit.attribute(node, "block_size", 0)
        left_alone = _LEFT_ALONE if self._dialect.compiles and is_safe else _LEFT_ALONE | _PAIRS
        apart = node.op_type in left_alone or self._fused.intersection(node.input) or any(onnx_files.subgraphs(node))
        if not precision or apart or self._from_data.isdisjoint(filter(None, node.output)):
            return [], []
        try:
            inputs, outputs = _slots(node, self._types, edit.opset(self._model, node.domain))
        except onnx.defs.SchemaError:
            self._outcome.stays(node, precision, "ONNX does not define its operator")
            return [], []
        if inputs and not self._dialect.runs(self._alone(node, inputs, TYPES[precision])):
            self._outcome.stays(node, precision, f"the runtime has no {precision} for its operator")
            return [], []
        return inputs, outputs

    def _alone(self, node: onnx.NodeProto, narrow: list[int], kind: int) -> onnx.ModelProto:
        """Without the names, so that a runtime can remember its answer for nodes of one kind."""
        inputs = [name and f"in{slot}" for slot, name in enumerate(node.input)]
        outputs = [name and f"out{slot}" for slot, name in enumerate(node.output)]
        typed = [
            helper.make_tensor_value_info(inputs[slot], kind if slot in narrow else self._types[name], None)
            for slot, name in enumerate(node.input)
            if name
        ]
        alone = onnx.NodeProto(
            op_type=node.op_type, domain=node.domain, input=inputs, output=outputs, attribute=node.attribute
        )
        graph = helper.make_graph([alone], "node", typed, [onnx.ValueInfoProto(name=name) for name in outputs if name])
        return helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)


def _slots(node: onnx.NodeProto, types: Mapping[str, int], opset: int) -> tuple[list[int], list[int]]:
    """The fp32 inputs and outputs that the operator lets be narrow."""
    schema = onnx.defs.get_schema(node.op_type, opset, "" if node.domain == "ai.onnx" else node.domain)
    if not all(name in types for name in (*node.input, *node.output) if name):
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
    follows_scale = node.op_type == "DequantizeLinear" and inputs and not edit.attribute(node, "output_dtype", 0)
    outputs = [slot for slot, kind in made.items() if kind in inputs.values() or follows_scale]
    # An output whose type no input decides is set by an attribute, or by a rule that the schema does not state.
    return ([], []) if len(outputs) < len(made) else (list(inputs), outputs)


def _lift_constants(graph: onnx.GraphProto) -> None:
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

    edit.remove_where(graph.node, lifted)


class _Values:
    """The new node list of one graph, and the name under which each value exists in each precision."""

    def __init__(self, graph: onnx.GraphProto, weights: Mapping[str, TensorProto], names: edit.Names) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._graph, self._weights, self._unused = graph, weights, names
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
            kind, own = TYPES.get(precision, TensorProto.FLOAT), self._unused.new(f"{name}/to_{precision}")
            self.nodes.append(helper.make_node("Cast", [self.as_made(name)], [new], own, to=kind))
        return new

    def _new(self, name: str, precision: str) -> str:
        self._names[name, precision] = name if precision == "fp32" else self._unused.new(f"{name}.{precision}")
        return self._names[name, precision]


def _narrowed(weight: TensorProto, kind: int, name: str) -> TensorProto:
    """A finite value stays finite, as in an attention mask, and a lone tiny one stays above 0, as in an epsilon."""
    dtype = helper.tensor_dtype_to_np_dtype(kind)
    limits = ml_dtypes.finfo(dtype)
    array = numpy_helper.to_array(weight)
    least = float(limits.smallest_subnormal) if array.size == 1 else 0.0
    bounded = np.where(np.isfinite(array), np.sign(array) * np.clip(np.abs(array), least, float(limits.max)), array)
    return numpy_helper.from_array(bounded.astype(dtype), name)
