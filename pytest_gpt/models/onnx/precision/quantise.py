"""Quantising the chosen nodes of a graph to 8 or 4 bits. A node that cannot be converted stays as it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pytest_gpt.core.arrays import Array
from pytest_gpt.core.job import Job
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import graph as edit
from pytest_gpt.models.onnx.precision import grids, integer, prepare, qdq
from pytest_gpt.models.onnx.precision.activations import Activations
from pytest_gpt.models.onnx.precision.block_products import BlockProducts
from pytest_gpt.models.onnx.precision.dialect import Dialect
from pytest_gpt.models.onnx.precision.grids import Grid
from pytest_gpt.models.onnx.precision.knobs import BLOCK_BITS, Recipe
from pytest_gpt.models.onnx.precision.outcome import Outcome, Stays
from pytest_gpt.models.onnx.precision.products import Constants, Product, multiplies_by_weights
from pytest_gpt.models.onnx.precision.writer import LookUp, Writer

_RECTIFIERS = ("Relu", "Clip")
_REARRANGING = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Identity", "Dropout")
_NORMS = ("RMSNormalization", "LayerNormalization")
_GEMM_OF_ANY_RANK = 29
_FLOATS = ("float32", "float16", "bfloat16")
_FUSED = {("", "LSTM"): integer.lstm, (integer.DOMAIN, "Attention"): integer.attention}
"""By domain and name, the operators that have an int8 twin, and the function that writes it."""


def quantise(
    model: onnx.ModelProto,
    wanted: Mapping[str, str],
    job: Job,
    source: Callable[[], onnx.ModelProto],
    dialect: Dialect,
    outcome: Outcome,
    beside_half: bool,
) -> None:
    """Rewrite the model in place. `wanted` has a quantised precision for each knob whose nodes are to be converted.

    `source` gives the model anew, for calibration. `beside_half` says that a rewrite to fp16 or bf16 will follow.
    """
    recipe = Recipe.of(job.route)
    if recipe.dynamic and recipe.activations != "uint8" and "int8" in wanted.values():
        raise ValueError("-int8:activations=int8 needs -int8:mode=static")
    constants = Constants(model)
    products = []
    for node in edit.nodes(model.graph):
        product = Product.of(node, constants)
        if product:
            products.append(product)
    activations = Activations(job, source, recipe, products, _around_convolutions(model.graph, constants))
    opsets = dict(qdq.OPSETS)
    if recipe.dynamic and dialect.integer_operators:
        opsets["int8"] = integer.OPSET
    if dialect.block_operators:
        opsets |= dict.fromkeys(BLOCK_BITS, integer.OPSET)
    if dialect.compiles and beside_half:
        prepare.raise_opset(model, qdq.TYPED_SCALES_OPSET)
    possible = set()
    for precision in sorted(set(wanted.values())):
        if prepare.raise_opset(model, opsets[precision]):
            possible.add(precision)
    shared = _Shared(
        wanted=wanted,
        possible=possible,
        recipe=recipe,
        dialect=dialect,
        constants=Constants(model),  # Anew, since raising the opset replaces the nodes.
        activations=activations,
        names=edit.Names(model.graph),
        outcome=outcome,
        blocks=BlockProducts(job, recipe, dialect, activations, in_fp16=dialect.compiles and not beside_half),
    )
    _GraphQuantiser(model.graph, shared).run()
    if recipe.alpha is not None:
        _fold_factors_into_norms(model.graph, shared.names)
    if any(node.domain == integer.DOMAIN for node in edit.nodes(model.graph)):
        edit.remove_where(model.opset_import, lambda entry: entry.domain == integer.DOMAIN)
        model.opset_import.append(helper.make_opsetid(integer.DOMAIN, 1))
    edit.drop_unused(model.graph)


def _fold_factors_into_norms(graph: onnx.GraphProto, names: edit.Names) -> None:
    """Where smoothing alone reads a norm, put its factors into the norm's own, which costs a call nothing."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    readers = Counter(name for node in graph.node for name in onnx_files.names_read(node))
    readers.update(value.name for value in graph.output)
    norms = {node.output[0]: node for node in graph.node if node.op_type in _NORMS and not node.domain}
    for node in graph.node:
        if node.op_type != "Mul" or node.input[0] not in norms or readers[node.input[0]] > 1:
            continue
        norm, factors = norms[node.input[0]], node.input[1]
        if all(name in stored and stored[name].dims == stored[factors].dims for name in (factors, *norm.input[1:])):
            for slot, name in enumerate(norm.input[1:], 1):
                product = numpy_helper.to_array(stored[name]) * numpy_helper.to_array(stored[factors])
                norm.input[slot] = names.weight(f"{norm.name}/smoothed", product)
            node.op_type = "Identity"
            del node.input[1]


def _around_convolutions(graph: onnx.GraphProto, constants: Constants) -> set[str]:
    """The names of the results of convolutions, and of the tensors at the residual Adds and rectifiers after them."""
    found: set[str] = set()
    for node in edit.nodes(graph):
        if node.op_type == "Conv" or (node.op_type in _RECTIFIERS and node.input[0] in found):
            found.update(node.output)
        elif node.op_type == "Add" and found.intersection(node.input) and not any(n in constants for n in node.input):
            found.update([*node.input, *node.output])
    return found


@dataclass(frozen=True)
class _Shared:
    """What the rewrites of a graph and of all its subgraphs have in common."""

    wanted: Mapping[str, str]
    possible: set[str]
    """The precisions whose opset the model has."""
    recipe: Recipe
    dialect: Dialect
    constants: Constants
    activations: Activations
    names: edit.Names
    outcome: Outcome
    blocks: BlockProducts


class _GraphQuantiser:
    def __init__(self, graph: onnx.GraphProto, shared: _Shared) -> None:
        self._graph = graph
        self._shared = shared
        weights_in = None
        if shared.dialect.integer_operators:
            # ONNX Runtime keeps a product from saturating only if its weight is in the product's own graph.
            weights_in = graph
        self._write = Writer(shared.names, weights_in)
        self._pairs = qdq.Pairs(self._write, shared.recipe, shared.dialect)
        self._convolved: set[str] = set()
        """What static int8 convolutions give."""
        self._unrectified: set[str] = set()
        """Results that are quantised only after the rectifier that reads them."""
        self._rearranged: set[str] = set()
        """The values of quantised results, in another shape."""
        self._head: tuple[Product, LookUp] | None = None
        """The last quantised product that an embedding could be read from. An output head comes last."""
        self._readers: dict[str, list[onnx.NodeProto | None]] = {value.name: [None] for value in graph.output}
        """The nodes that read each value. None stands for whoever reads the graph's outputs."""
        for node in graph.node:
            for name in onnx_files.names_read(node):
                self._readers.setdefault(name, []).append(node)

    def run(self) -> None:
        for node in self._graph.node:
            for inner in onnx_files.subgraphs(node):
                _GraphQuantiser(inner, self._shared).run()
            self._write.replaced = node
            if self._try_to_convert(node):
                self._shared.outcome.changed(node)
            else:
                self._keep(node)
        if self._head:
            self._tie_embeddings(*self._head)
        edit.replace_nodes(self._graph, self._write.nodes)

    def _try_to_convert(self, node: onnx.NodeProto) -> bool:
        precision = self._shared.wanted.get(node.doc_string)
        if precision is None:
            return False
        try:
            return self._convert(node, precision)
        except Stays as why:
            self._shared.outcome.stays(node, precision, str(why))
            return False

    def _keep(self, node: onnx.NodeProto) -> None:
        """Write the node as it is, in floating point."""
        if node.input and (node.input[0] in self._pairs.grid_of or node.input[0] in self._rearranged):
            if node.op_type in _REARRANGING:
                self._rearranged.update(node.output)
            elif Product.of(node, self._shared.constants):
                # A runtime may take a product between Q/DQ pairs for an int8 one. A copy parts it from the first pair.
                node.input[0] = self._write.add("Sum", node.input[0])
        self._write.nodes.append(node)

    def _convert(self, node: onnx.NodeProto, precision: str) -> bool:
        """Write the node in this precision. Return False if it has no such form, and raise Stays if it should have."""
        shared = self._shared
        product = Product.of(node, shared.constants)
        if product and precision == "int8" and not (product.is_matrix or shared.recipe.convolutions):
            return False
        if product:
            self._product(product, precision)
            return True
        has_twin = precision == "int8" and (node.domain, node.op_type) in _FUSED
        if not has_twin and multiplies_by_weights(node, shared.constants):
            raise Stays(f"there is no {precision} for this form of {node.op_type}")
        if precision != "int8" or precision not in shared.possible:
            return False
        if node.op_type == "Gather" and shared.recipe.embeddings:
            return self._embedding(node)
        write_fused = _FUSED.get((node.domain, node.op_type))
        if write_fused:
            if not (shared.recipe.dynamic and shared.dialect.integer_operators):
                raise Stays(f"{node.op_type} has int8 only as a dynamic integer operator")
            write_fused(self._write, shared.recipe, shared.constants)
            return True
        return self._after_convolution(node)

    def _product(self, product: Product, precision: str) -> None:
        shared = self._shared
        write = self._write
        weight = product.weight()
        self._require_convertible(product, precision, weight)
        dtype = weight.dtype
        data = write.in_fp32(product.data, dtype)
        weight = weight.astype(np.float32, copy=False)
        write.columns = None
        smoothed = precision != "fp8" and product.sums_last_axis
        if smoothed:
            data, weight = self._smooth(product, data, weight)
        bias = ""
        if product.bias:
            bias = write.in_fp32(product.bias, dtype)

        static = self._is_static(precision)
        as_integers = precision == "int8" and shared.dialect.integer_operators and (product.is_matrix or not static)
        grid: Grid | None = None
        if static:
            span = shared.activations.range(product.data, smoothed)
            grid = self._pairs.grid(span, "uint8" if as_integers else precision)

        if as_integers:
            result = integer.multiply(write, shared.recipe, shared.dialect, product, data, grid, weight)
        elif precision in BLOCK_BITS:
            result = shared.blocks.multiply(write, self._pairs, product, precision, data, weight)
        else:
            result = self._pairs.multiply(product, precision, data, grid, weight, bias)
        if product.is_matrix or as_integers:  # A convolution under Q/DQ has added its bias itself.
            result = self._biased(result, product, bias, weight)
        write.finish(result, dtype)
        if write.columns and shared.recipe.ties_embedding:
            self._head = product, write.columns

        if static and precision == "int8" and product.node.op_type == "Conv" and dtype == np.float32:
            self._convolved.add(product.node.output[0])
            self._quantise_result(product.node.output[0])

    def _require_convertible(self, product: Product, precision: str, weight: Array) -> None:
        if weight.dtype.name not in _FLOATS or not weight.size or not np.isfinite(grids.largest(weight, None)):
            raise Stays("its weights are not finite numbers in fp32, fp16 or bf16")
        if product.transposes(0) and self._shared.constants.opset >= _GEMM_OF_ANY_RANK:
            raise Stays("it transposes an input that may not be a matrix")
        if precision in BLOCK_BITS:
            self._shared.blocks.require_convertible(product, precision, weight)
        if precision not in self._shared.possible:
            raise Stays(f"ONNX cannot convert the model to opset {qdq.OPSETS[precision]}")

    def _is_static(self, precision: str) -> bool:
        """Whether activations get a calibrated grid. Else they are scaled at each call, or stay in floating point."""
        if precision == "int8":
            return not self._shared.recipe.dynamic
        return precision == "fp8" and self._shared.dialect.compiles

    def _smooth(self, product: Product, data: str, weight: Array) -> tuple[str, Array]:
        """Move the data's outliers into the weight, if the recipe asks for that. The product stays the same."""
        divisor = self._shared.activations.divisor(product.data)
        if divisor is None:
            return data, weight
        write = self._write
        smoothed = write.once(("smooth", data), lambda: write.add("Mul", data, write.weight("smoothing", 1 / divisor)))
        summed_axis = max(weight.ndim - 2, 0)
        return smoothed, weight * grids.along(divisor, summed_axis, weight.ndim)

    def _biased(self, result: str, product: Product, bias: str, weight: Array) -> str:
        """Add the bias to a product's result, and return the name of the sum."""
        write = self._write
        beta = edit.attribute(product.node, "beta", 1)
        if not bias or not beta:
            return result
        if not product.is_matrix:
            along_channels = [-1] + [1] * (weight.ndim - 2)
            bias = write.add("Reshape", bias, write.weight("shape", np.array(along_channels, np.int64)))
        if beta != 1:
            bias = write.add("Mul", bias, write.weight("beta", np.array(beta, np.float32)))
        return write.add("Add", result, bias)

    def _embedding(self, node: onnx.NodeProto) -> bool:
        """Store the table of a Gather in int8, with a scale for each row. Return False if it is no embedding table."""
        write = self._write
        constants = self._shared.constants
        name, indices = node.input
        if name not in constants or indices in constants or edit.attribute(node, "axis", 0):
            return False
        table = constants[name]
        if table.ndim != 2 or table.dtype.name not in _FLOATS or not np.isfinite(grids.largest(table, None)):
            return False
        if self._shared.dialect.compiles:
            result = write.add_main("Gather", self._pairs.int8_weight(table.astype(np.float32), 0), indices)
        else:
            values, grid = grids.to_int8(table, 0, "int8", 127)
            # Only the rows that a call reads are widened.
            rows = write.add_main("Gather", write.weight("table", values), indices)
            widened = write.add("Cast", rows, to=TensorProto.FLOAT)
            scales = write.add("Gather", write.weight("scale", grid.scale[:, None]), indices)
            result = write.add("Mul", widened, scales)
        write.finish(result, table.dtype)
        return True

    def _tie_embeddings(self, head: Product, look_up: LookUp) -> None:
        """Read a table that is also the head's weight from that weight, so that it is stored once."""
        write, constants = self._write, self._shared.constants
        table = head.weight().T
        nodes, write.nodes = write.nodes, []
        for node in nodes:
            reads_rows = node.op_type == "Gather" and node.input[0] in constants and not edit.attribute(node, "axis", 0)
            if not (reads_rows and np.array_equal(constants[node.input[0]], table)):
                write.nodes.append(node)
                continue
            write.replaced = node
            rows = look_up(write, node.input[1])
            divisor = self._shared.activations.divisor(head.data)
            if divisor is not None:
                rows = write.add("Mul", rows, write.weight("smoothing", 1 / divisor))
            write.finish(rows, table.dtype)

    def _after_convolution(self, node: onnx.NodeProto) -> bool:
        """Keep an Add, a rectifier or a MaxPool in int8 after an int8 convolution. Return False for any other node.

        In floating point, each would cost a conversion in and out.
        """
        if node.op_type == "Add" and self._convolved.intersection(node.input):
            return self._residual_add(node)
        if node.op_type in _RECTIFIERS and node.input[0] in self._unrectified:
            self._write.nodes.append(node)
            self._quantise_result(node.output[0])
            return True
        if node.op_type == "MaxPool" and node.input[0] in self._pairs.grid_of and len(node.output) == 1:
            self._write.nodes.append(node)
            self._pairs.result(self._pairs.grid_of[node.input[0]])
            return True
        return False

    def _residual_add(self, node: onnx.NodeProto) -> bool:
        activations = self._shared.activations
        for name in node.input:
            if name in self._shared.constants or not activations.range(name, smoothed=False):
                return False
        # The runtime adds the other input as it convolves, so only that one needs a pair.
        fused = next(name for name in reversed(node.input) if name in self._convolved)
        for slot, name in enumerate(list(node.input)):
            if name != fused:
                grid = self._pairs.grid(activations.range(name, smoothed=False))
                node.input[slot] = self._pairs.activation(name, grid)
        self._write.nodes.append(node)
        self._quantise_result(node.output[0])
        return True

    def _quantise_result(self, name: str) -> None:
        """If the runtime needs it, put a pair after the last node, or after the rectifier that alone reads it."""
        shared = self._shared
        if not shared.dialect.quantised_outputs:
            return
        span = shared.activations.range(name, smoothed=False)
        if span is None:
            return
        reader, *others = self._readers.get(name, [None])
        if reader and not others and reader.op_type in _RECTIFIERS and shared.wanted.get(reader.doc_string) == "int8":
            self._unrectified.add(name)
        else:
            self._pairs.result(self._pairs.grid(span))
