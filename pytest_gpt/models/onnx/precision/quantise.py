"""Quantising the chosen nodes of a graph to int8, fp8 or int4. A node that cannot be converted stays as it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from pytest_gpt.core.arrays import Array
from pytest_gpt.core.job import Job
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import graph as edit
from pytest_gpt.models.onnx.precision import grids, integer, prepare, qdq
from pytest_gpt.models.onnx.precision.activations import Activations
from pytest_gpt.models.onnx.precision.dialect import Dialect
from pytest_gpt.models.onnx.precision.knobs import Recipe
from pytest_gpt.models.onnx.precision.outcome import Outcome
from pytest_gpt.models.onnx.precision.products import Constants, Product
from pytest_gpt.models.onnx.precision.writer import Stays, Writer

_RECTIFIERS = ("Relu", "Clip")
_REARRANGING = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Identity", "Dropout")
_GEMM_OF_ANY_RANK = 29
_FLOATS = ("float32", "float16", "bfloat16")


def quantise(
    model: onnx.ModelProto,
    wanted: Mapping[str, str],
    job: Job,
    source: Callable[[], onnx.ModelProto],
    dialect: Dialect,
    outcome: Outcome,
    beside_half: bool,
) -> None:
    """`wanted` is a precision by knob, and `source` gives the model anew, for calibration."""
    recipe = Recipe.of(job.route)
    if recipe.dynamic and recipe.activations != "uint8" and "int8" in wanted.values():
        raise ValueError("-int8:activations=int8 needs -int8:mode=static")
    constants = Constants(model)
    products = [product for node in edit.nodes(model.graph) if (product := Product.of(node, constants))]
    activations = Activations(job, source, recipe, products, _around_convolutions(model.graph, constants))
    opsets = {**qdq.OPSETS, **({"int8": integer.OPSET} if recipe.dynamic and dialect.integer_operators else {})}
    if dialect.compiles and beside_half:
        prepare.raise_opset(model, qdq.TYPED_SCALES_OPSET)
    possible = {p for p in sorted(set(wanted.values())) if prepare.raise_opset(model, opsets[p])}
    shared = _Shared(
        wanted,
        possible,
        recipe,
        dialect,
        Constants(model),
        activations,
        edit.Names(model.graph),
        outcome,
        dialect.compiles and not beside_half,
    )
    _GraphQuantiser(model.graph, shared).run()
    if any(node.domain == integer.DOMAIN for node in edit.nodes(model.graph)):
        edit.remove_where(model.opset_import, lambda entry: entry.domain == integer.DOMAIN)
        model.opset_import.append(helper.make_opsetid(integer.DOMAIN, 1))
    edit.drop_unused(model.graph)


def _around_convolutions(graph: onnx.GraphProto, constants: Constants) -> set[str]:
    """What a convolution gives, and what a residual Add or a rectifier makes of that."""
    found: set[str] = set()
    for node in edit.nodes(graph):
        if node.op_type == "Conv" or (node.op_type in _RECTIFIERS and node.input[0] in found):
            found.update(node.output)
        elif node.op_type == "Add" and found.intersection(node.input) and not any(n in constants for n in node.input):
            found.update([*node.input, *node.output])
    return found


@dataclass(frozen=True)
class _Shared:
    wanted: Mapping[str, str]
    possible: set[str]
    """The precisions whose opset the model has."""
    recipe: Recipe
    dialect: Dialect
    constants: Constants
    activations: Activations
    names: edit.Names
    outcome: Outcome
    int4_in_fp16: bool


class _GraphQuantiser:
    def __init__(self, graph: onnx.GraphProto, shared: _Shared) -> None:
        self._graph, self._shared = graph, shared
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
        self._readers: dict[str, list[onnx.NodeProto | None]] = {value.name: [None] for value in graph.output}
        for node in graph.node:
            for name in onnx_files.names_read(node):
                self._readers.setdefault(name, []).append(node)

    def run(self) -> None:
        write, shared = self._write, self._shared
        for node in self._graph.node:
            for inner in onnx_files.subgraphs(node):
                _GraphQuantiser(inner, shared).run()
            write.replaced, precision = node, shared.wanted.get(node.doc_string)
            try:
                if precision and self._convert(node, precision):
                    shared.outcome.changed(node)
                    continue
            except Stays as why:
                shared.outcome.stays(node, str(precision), str(why))
            self._keep(node)
        edit.replace_nodes(self._graph, write.nodes)

    def _keep(self, node: onnx.NodeProto) -> None:
        """A runtime may take a product between Q/DQ pairs for an int8 one, so a copy parts it from the first pair."""
        if node.input and (node.input[0] in self._pairs.grid_of or node.input[0] in self._rearranged):
            if node.op_type in _REARRANGING:
                self._rearranged.update(node.output)
            elif Product.of(node, self._shared.constants):
                node.input[0] = self._write.add("Sum", node.input[0])
        self._write.nodes.append(node)

    def _convert(self, node: onnx.NodeProto, precision: str) -> bool:
        shared = self._shared
        if product := Product.of(node, shared.constants):
            return self._product(product, precision)
        if precision != "int8" or precision not in shared.possible:
            return False
        if node.op_type == "Gather" and shared.recipe.embeddings:
            return self._embedding(node)
        fused = {("", "LSTM"): integer.lstm, (integer.DOMAIN, "Attention"): integer.attention}
        if write_fused := fused.get((node.domain, node.op_type)):
            if not (shared.recipe.dynamic and shared.dialect.integer_operators):
                raise Stays(f"{node.op_type} has int8 only as a dynamic integer operator")
            write_fused(self._write, shared.recipe, shared.constants)
            return True
        return self._after_convolution(node)

    def _product(self, product: Product, precision: str) -> bool:
        shared, write, recipe = self._shared, self._write, self._shared.recipe
        weight = product.weight()
        dtype = weight.dtype
        if dtype.name not in _FLOATS or not weight.size or not np.isfinite(grids.largest(weight, None)):
            raise Stays("its weights are not finite numbers in fp32, fp16 or bf16")
        if product.transposes(0) and shared.constants.opset >= _GEMM_OF_ANY_RANK:
            raise Stays("it transposes an input that may not be a matrix")
        if precision not in shared.possible:
            raise Stays(f"ONNX cannot convert the model to opset {qdq.OPSETS[precision]}")
        data, weight = write.in_fp32(product.data, dtype), weight.astype(np.float32, copy=False)
        smoothed = precision == "int8" and product.sums_last_axis
        if smoothed and (divisor := shared.activations.divisor(product.data)) is not None:
            weight = weight * grids.along(divisor, max(weight.ndim - 2, 0), weight.ndim)
            data = write.once(("smooth", data), lambda: write.add("Mul", data, write.weight("smoothing", 1 / divisor)))
        bias = product.bias and write.in_fp32(product.bias, dtype)
        static = not recipe.dynamic if precision == "int8" else precision == "fp8" and shared.dialect.compiles
        as_integers = precision == "int8" and shared.dialect.integer_operators and (product.is_matrix or not static)
        span = shared.activations.range(product.data, smoothed) if static else None
        grid = self._pairs.grid(span, "uint8" if as_integers else precision) if static else None
        if as_integers:
            result = self._biased(integer.product(write, recipe, product, data, grid, weight), product, bias, weight)
        elif precision == "int4":
            result = self._biased(
                self._pairs.int4_product(product, data, weight, shared.int4_in_fp16), product, bias, weight
            )
        else:
            result = self._pairs.product(product, precision, data, grid, weight, bias)
            result = self._biased(result, product, bias, weight) if product.is_matrix else result
        write.finish(result, dtype)
        if static and precision == "int8" and product.node.op_type == "Conv" and dtype == np.float32:
            self._convolved.add(product.node.output[0])
            self._quantise_result(product.node.output[0])
        return True

    def _biased(self, result: str, product: Product, bias: str, weight: Array) -> str:
        write, beta = self._write, edit.attribute(product.node, "beta", 1)
        if not bias or not beta:
            return result
        if not product.is_matrix:
            bias = write.add("Reshape", bias, write.weight("shape", np.array([-1, *[1] * (weight.ndim - 2)], np.int64)))
        if beta != 1:
            bias = write.add("Mul", bias, write.weight("beta", np.array(beta, np.float32)))
        return write.add("Add", result, bias)

    def _embedding(self, node: onnx.NodeProto) -> bool:
        """Each row has a scale of its own, and only the rows that a call reads are widened."""
        write, constants, (name, indices) = self._write, self._shared.constants, node.input
        if name not in constants or indices in constants or edit.attribute(node, "axis", 0):
            return False
        table = constants[name]
        if table.ndim != 2 or table.dtype.name not in _FLOATS or not np.isfinite(grids.largest(table, None)):
            return False
        if self._shared.dialect.compiles:
            result = write.add_main("Gather", self._pairs.int8_weight(table.astype(np.float32), 0), indices)
        else:
            values, grid = grids.to_int8(table, 0, "int8", 127)
            rows = write.add(
                "Cast", write.add_main("Gather", write.weight("table", values), indices), to=TensorProto.FLOAT
            )
            result = write.add("Mul", rows, write.add("Gather", write.weight("scale", grid.scale[:, None]), indices))
        write.finish(result, table.dtype)
        return True

    def _after_convolution(self, node: onnx.NodeProto) -> bool:
        """Between int8 convolutions these stay in int8, or each would cost a conversion in and out."""
        write, pairs, activations = self._write, self._pairs, self._shared.activations
        if node.op_type == "Add" and self._convolved.intersection(node.input):
            if any(name in self._shared.constants or not activations.range(name, False) for name in node.input):
                return False
            # The runtime adds the other input as it convolves.
            fused = next(name for name in reversed(node.input) if name in self._convolved)
            for slot, name in enumerate(list(node.input)):
                if name != fused:
                    node.input[slot] = pairs.activation(name, pairs.grid(activations.range(name, False)))
            write.nodes.append(node)
            self._quantise_result(node.output[0])
        elif node.op_type in _RECTIFIERS and node.input[0] in self._unrectified:
            write.nodes.append(node)
            self._quantise_result(node.output[0])
        elif node.op_type == "MaxPool" and node.input[0] in pairs.grid_of and len(node.output) == 1:
            write.nodes.append(node)
            pairs.result(pairs.grid_of[node.input[0]])
        else:
            return False
        return True

    def _quantise_result(self, name: str) -> None:
        shared = self._shared
        if not shared.dialect.quantised_outputs or not (span := shared.activations.range(name, False)):
            return
        reader, *others = self._readers.get(name, [None])
        if reader and not others and reader.op_type in _RECTIFIERS and shared.wanted.get(reader.doc_string) == "int8":
            self._unrectified.add(name)
        else:
            self._pairs.result(self._pairs.grid(span))
