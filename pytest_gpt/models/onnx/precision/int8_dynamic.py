"""Dynamic int8, node by node. No node's result depends on another's, so a sweep quantises each once."""

from __future__ import annotations

import functools
import hashlib
import random
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper
from onnxruntime import quantization

from pytest_gpt.core.identity import digest
from pytest_gpt.core.job import Job
from pytest_gpt.models.onnx.precision import graph as edit
from pytest_gpt.models.onnx.precision.quiet import without_advice
from pytest_gpt.store import files

OPERATORS = ("MatMul", "Gemm", "Conv", "LSTM", "Attention")

_INTEGER = {"MatMulInteger", "ConvInteger", "DynamicQuantizeLSTM", "QAttention"}
_FIRST_OPSET = 11


def quantise(
    model: onnx.ModelProto, names: Collection[str], settings: Mapping[str, Any], job: Job
) -> tuple[onnx.ModelProto, set[str]]:
    """Replace these nodes in the model where that can be done. Returns it, and the nodes that were."""
    if edit.opset(model) < _FIRST_OPSET:
        model = onnx.version_converter.convert_version(model, _FIRST_OPSET)
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    types = functools.cache(lambda: edit.element_types(model))
    nodes: dict[tuple[str, ...], onnx.NodeProto] = {}
    added: dict[str, onnx.TensorProto] = {}
    domains = {entry.domain: entry.version for entry in model.opset_import}
    chosen = [node for node in graph.node if node.name in names and any(name in weights for name in node.input)]
    kept = {n.name: job.shared / f"int8-{digest([str(job.model), n.name, repr(settings)])[:32]}.onnx" for n in chosen}
    # In any order, so that parallel builds share the work and do not all repeat it.
    for node in random.Random().sample(chosen, len(chosen)):
        if not kept[node.name].exists():
            _quantise_alone(_alone(node, model, weights, types), settings, job.folder, kept[node.name])
    changed = set()
    for node in graph.node:
        replacement = [node]
        if node.name in kept:
            part = onnx.ModelProto.FromString(kept[node.name].read_bytes())
            if _INTEGER.intersection(inner.op_type for inner in part.graph.node):
                replacement = list(part.graph.node)
                added.update({tensor.name: tensor for tensor in part.graph.initializer})
                domains = {**{entry.domain: entry.version for entry in part.opset_import}, **domains}
                changed.add(node.name)
        for new in replacement:  # Nodes with one input share the node that quantises it.
            nodes.setdefault(tuple(new.output), onnx.NodeProto.FromString(new.SerializeToString()))
    del graph.node[:]
    graph.node.extend(nodes.values())
    graph.initializer.extend(added.values())
    used = {node.domain for node in graph.node} - {entry.domain for entry in model.opset_import}
    model.opset_import.extend(helper.make_opsetid(domain, domains.get(domain, 1)) for domain in sorted(used - {""}))
    edit.drop_unused(graph)
    return model, changed


def _alone(
    node: onnx.NodeProto,
    model: onnx.ModelProto,
    weights: Mapping[str, onnx.TensorProto],
    types: Callable[[], dict[str, int]],
) -> onnx.ModelProto:
    read = list(dict.fromkeys(filter(None, node.input)))
    own = [weights[name] for name in read if name in weights]
    usual = own[0].data_type or TensorProto.FLOAT
    inputs, outputs = (
        [helper.make_tensor_value_info(name, types().get(name, usual), None) for name in side if name not in weights]
        for side in (read, filter(None, node.output))
    )
    graph = helper.make_graph([node], "node", inputs, outputs, own)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _quantise_alone(part: onnx.ModelProto, settings: Mapping[str, Any], folder: Path, target: Path) -> None:
    (folder / "float.onnx").write_bytes(part.SerializeToString())
    with without_advice():
        quantization.quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", list(OPERATORS), **settings)
    result = onnx.ModelProto.FromString((folder / "int8.onnx").read_bytes())
    edit.drop_unused(result.graph)
    # Two nodes can read one weight in different layouts, so each result is named by its content.
    renamed = {}
    for tensor in result.graph.initializer:
        renamed[tensor.name] = f"{tensor.name}_{hashlib.sha256(tensor.SerializeToString()).hexdigest()[:8]}"
        tensor.name = renamed[tensor.name]
    for node in result.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    with files.atomic(target) as file:
        file.write(result.SerializeToString())
