"""Running chosen nodes in fp16 or bf16.

ONNX Runtime's converter has no bf16, and narrows the tensors between the nodes that it is told to leave in fp32,
so a group that overflows in fp16 would still overflow. Here an original name always keeps its original type: a
converted node writes to a new name, and a Cast is added only where two precisions meet.
"""

from __future__ import annotations

from collections import ChainMap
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
    """Rewrite the model in place. `wanted` has fp16 or bf16 for each knob whose nodes are to be converted."""
    for graph in onnx_files.graphs(model.graph):
        _lift_constants(graph)
    _Narrower(model, wanted, dialect, outcome).convert(model.graph)
    edit.drop_unused(model.graph)


def widen_bf16(model: onnx.ModelProto, dialect: Dialect) -> None:
    """Compute a graph that came in bf16 in fp32, if the runtime lacks bf16 for one of its nodes."""
    graph, bf16 = model.graph, TensorProto.BFLOAT16
    tensors = [tensor for tensor in onnx_files.tensors(model) if tensor.data_type == bf16]
    if not tensors:
        return
    types = edit.element_types(model)
    in_bf16 = [node for node in edit.nodes(graph) if bf16 in map(types.get, node.input)]
    known = [node for node in in_bf16 if all(name in types for name in node.input if name)]
    if all(dialect.runs(_alone(model, node, types)) for node in known if not any(onnx_files.subgraphs(node))):
        return
    for tensor in tensors:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node in edit.nodes(graph):
        for entry in node.attribute:
            if entry.name in ("to", "dtype") and entry.i == bf16:
                entry.i = TensorProto.FLOAT
    for inner in onnx_files.graphs(graph):
        ends = () if inner is graph else (*inner.input, *inner.output)
        for value in (*inner.value_info, *ends):
            if value.type.tensor_type.elem_type == bf16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    _keep_bf16_at_the_ends(graph)


def _keep_bf16_at_the_ends(graph: onnx.GraphProto) -> None:
    """Cast the inputs and outputs that the graph declares in bf16, and whose nodes are now in fp32."""
    names = edit.Names(graph)
    inputs, outputs = (
        {value.name: names.new(f"{value.name}.fp32") for value in values if _is_bf16(value)}
        for values in (graph.input, graph.output)
    )
    wide = inputs | outputs
    for node in edit.nodes(graph):
        node.input[:] = [wide.get(name, name) for name in node.input]
        node.output[:] = [wide.get(name, name) for name in node.output]
    edit.remove_where(graph.value_info, lambda value: value.name in wide)
    before = [helper.make_node("Cast", [name], [wide[name]], to=TensorProto.FLOAT) for name in inputs]
    after = [
        helper.make_node("Cast", [wide[name]], [name], to=TensorProto.BFLOAT16) for name in outputs.keys() - inputs
    ]
    edit.replace_nodes(graph, [*before, *graph.node, *sorted(after, key=lambda node: node.output[0])])


def _is_bf16(value: onnx.ValueInfoProto) -> bool:
    return bool(value.type.tensor_type.elem_type == TensorProto.BFLOAT16)


class _Narrower:
    def __init__(self, model: onnx.ModelProto, wanted: Mapping[str, str], dialect: Dialect, outcome: Outcome) -> None:
        self._model = model
        self._wanted = wanted
        self._dialect = dialect
        self._outcome = outcome
        self._types = edit.element_types(model)
        self._names = edit.Names(model.graph)
        self._weights = edit.weights(model.graph)
        # Arithmetic on shapes and constants stays in fp32: it is folded away, and fp16 cannot count past 2048.
        self._from_data = {value.name for graph in onnx_files.graphs(model.graph) for value in graph.input}
        self._fused: set[str] = set()
        """What comes out of a Q/DQ pair that is in fp32. A Cast after it would part the pair from its node."""

    def convert(self, graph: onnx.GraphProto) -> None:
        values = _Values(graph, self._weights, self._names)
        for original in graph.node:
            node = onnx.NodeProto()
            node.CopyFrom(original)
            if node.op_type in _SHAPE_ONLY:  # It takes any type, so it needs no Cast.
                node.input[0] = values.as_made(node.input[0])
                values.nodes.append(node)
                continue
            read = onnx_files.names_read(node)
            for inner in onnx_files.subgraphs(node):
                if node.op_type not in self._dialect.fp32_bodies:
                    self.convert(inner)
                for name in sorted(read):  # A subgraph reads outer values by their original names.
                    values.get(name, "fp32")
            if self._from_data & read or node.op_type in _PAIRS:
                self._from_data.update(node.output)
            precision = self._wanted.get(node.doc_string, "")
            inputs, outputs = self._narrow_slots(node, precision)
            for slot, name in enumerate(node.input):
                if slot in inputs:
                    node.input[slot] = values.get(name, precision)
                else:
                    node.input[slot] = values.get(name, "fp32")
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
        """The places of the node's inputs, and of its outputs, that become narrow. Both are empty if the node stays."""
        if not precision or self._is_left_alone(node):
            return [], []
        try:
            inputs, outputs = _slots(node, self._types, edit.opset(self._model, node.domain))
        except onnx.defs.SchemaError:
            self._outcome.stays(node, precision, "ONNX does not define its operator")
            return [], []
        narrow = ChainMap[str, int]({node.input[slot]: TYPES[precision] for slot in inputs}, self._types)
        if inputs and not self._dialect.runs(_alone(self._model, node, narrow)):
            if node.op_type not in _PAIRS:  # A pair is ours, and no layer of the user's.
                self._outcome.stays(node, precision, f"the runtime has no {precision} for its operator")
            return [], []
        return inputs, outputs

    def _is_left_alone(self, node: onnx.NodeProto) -> bool:
        """Whether the node stays in fp32 by design, so that the user needs no note about it."""
        if node.op_type in _LEFT_ALONE or any(onnx_files.subgraphs(node)):
            return True
        if self._fused.intersection(node.input) or self._from_data.isdisjoint(edit.outputs_of(node)):
            return True
        return node.op_type in _PAIRS and not self._dialect.compiles


def _alone(model: onnx.ModelProto, node: onnx.NodeProto, types: Mapping[str, int]) -> onnx.ModelProto:
    """A model of this one node, with inputs of these types, to ask the runtime about."""
    # The names are left out, so that a runtime can remember its answer for all nodes of one kind.
    inputs = _numbered("in", node.input)
    outputs = _numbered("out", node.output)
    pairs = zip(inputs, node.input, strict=True)
    typed = [helper.make_tensor_value_info(place, types[name], None) for place, name in pairs if name]
    alone = onnx.NodeProto(
        op_type=node.op_type, domain=node.domain, input=inputs, output=outputs, attribute=node.attribute
    )
    graph = helper.make_graph([alone], "node", typed, [onnx.ValueInfoProto(name=name) for name in outputs if name])
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _numbered(stem: str, names: Sequence[str]) -> list[str]:
    """Replace each name by its place. An empty one, for an optional value that is left out, stays empty."""
    return [f"{stem}{slot}" if name else "" for slot, name in enumerate(names)]


def _slots(node: onnx.NodeProto, types: Mapping[str, int], opset: int) -> tuple[list[int], list[int]]:
    """The places of the fp32 inputs, and of the fp32 outputs, that the operator's schema lets be narrow."""
    domain = node.domain
    if domain in edit.STANDARD_DOMAINS:
        domain = ""
    schema = onnx.defs.get_schema(node.op_type, opset, domain)
    if not all(name in types for name in (*node.input, *node.output) if name):
        return [], []
    may_be_narrow = {
        constraint.type_param_str
        for constraint in schema.type_constraints
        if "tensor(float16)" in constraint.allowed_type_strs
    }

    def floats(names: Sequence[str], formals: Sequence[onnx.defs.OpSchema.FormalParameter]) -> dict[int, str]:
        """The schema's type variable, such as "T", for the place of each fp32 value."""
        found = {}
        for slot, name in enumerate(names):
            if name and types[name] == TensorProto.FLOAT:
                formal = formals[min(slot, len(formals) - 1)]  # The last one may stand for any number of values.
                found[slot] = formal.type_str
        return found

    inputs = {slot: kind for slot, kind in floats(node.input, schema.inputs).items() if kind in may_be_narrow}
    if node.op_type == "Resize":
        inputs.pop(1, None)  # The region of interest is a coordinate, not data.
    outputs = floats(node.output, schema.outputs)
    if node.op_type == "DequantizeLinear" and inputs and not edit.attribute(node, "output_dtype", 0):
        return list(inputs), list(outputs)  # Its result has the type of its scale.
    # An output whose type no input decides is set by an attribute, or by a rule that the schema does not state.
    if any(kind not in inputs.values() for kind in outputs.values()):
        return [], []
    return list(inputs), list(outputs)


def _lift_constants(graph: onnx.GraphProto) -> None:
    """Turn float Constant nodes into weights, since only weights get converted."""
    outputs = {value.name for value in graph.output}

    def lifted(node: onnx.NodeProto) -> bool:
        if node.op_type != "Constant" or node.output[0] in outputs:
            return False
        tensor = node.attribute[0].t
        if tensor.data_type != TensorProto.FLOAT:
            return False
        graph.initializer.append(tensor)
        graph.initializer[-1].name = node.output[0]
        return True

    edit.remove_where(graph.node, lifted)


class _Values:
    """The new node list of one graph, and the name under which each value exists in each precision."""

    def __init__(self, graph: onnx.GraphProto, weights: Mapping[str, TensorProto], names: edit.Names) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._graph = graph
        self._weights = weights
        self._unused = names
        self._made_in: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def make(self, name: str, precision: str) -> str:
        """Note that a node writes this value in a narrow precision, and return the name that it must write to."""
        self._made_in[name] = precision
        return self._new(name, precision)

    def as_made(self, name: str) -> str:
        """The value's name in the precision that its node writes it in."""
        if name not in self._made_in:
            return name
        return self._names[name, self._made_in[name]]

    def get(self, name: str, precision: str) -> str:
        """The value's name in this precision. A Cast or a narrow copy of a weight is added if it has none yet."""
        if (name, precision) in self._names:
            return self._names[name, precision]
        if precision == "fp32" and name not in self._made_in:
            return name
        new = self._new(name, precision)
        if name in self._weights:
            self._graph.initializer.append(_narrowed(self._weights[name], TYPES[precision], new))
        else:
            kind = TYPES.get(precision, TensorProto.FLOAT)
            node_name = self._unused.new(f"{name}/to_{precision}")
            self.nodes.append(helper.make_node("Cast", [self.as_made(name)], [new], node_name, to=kind))
        return new

    def _new(self, name: str, precision: str) -> str:
        new = name
        if precision != "fp32":
            new = self._unused.new(f"{name}.{precision}")
        self._names[name, precision] = new
        return new


def _narrowed(weight: TensorProto, kind: int, name: str) -> TensorProto:
    """Copy a weight to a narrow type.

    A finite value stays finite, as in an attention mask, and a tiny epsilon or scale stays above 0.
    """
    dtype = helper.tensor_dtype_to_np_dtype(kind)
    limits = ml_dtypes.finfo(dtype)
    array = numpy_helper.to_array(weight)
    least = 0.0
    if array.size == 1 or (array > 0).all():
        least = float(limits.smallest_subnormal)
    clipped = np.sign(array) * np.clip(np.abs(array), least, float(limits.max))
    bounded = np.where(np.isfinite(array), clipped, array)
    return numpy_helper.from_array(bounded.astype(dtype), name)
