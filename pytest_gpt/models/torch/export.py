"""Exporting a `torch.nn.Module` to ONNX, with node names that groups can match, or to PyTorch's own `.pt2`."""

from __future__ import annotations

import ast
import importlib.util
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import torch

from pytest_gpt.core.arrays import Span
from pytest_gpt.core.problem import Problem
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.source import ONNX, PT2, Graph
from pytest_gpt.models.torch.failures import export_failure

_Call = Callable[[Any, Mapping[str, Any]], Mapping[str, Any]]
"""Runs a module on named tensors."""


@dataclass(frozen=True)
class Export:
    graph: Graph
    program: Any
    """The `ExportedProgram` that the file was written from."""


def _to_onnx(
    module: Any,
    call: _Call,
    example: Mapping[str, Any],
    spans: Mapping[str, Span],
    outputs: list[str],
    folder: Path,
) -> Export:
    if importlib.util.find_spec("onnxscript") is None:
        raise Problem("model: exporting a torch.nn.Module needs onnxscript", "Install it with: pip install onnxscript")

    class Positional(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.inner = module
            self.training = False

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            return tuple(call(self.inner, dict(zip(example, tensors, strict=True))).values())

    arguments, dynamic = _traced_with(example, spans)
    # One warns of every optional package that is not installed. The other would fill a failure with empty lines.
    levels = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "torch.__trace"))}
    for log in levels:
        log.setLevel(logging.ERROR)
    try:
        with _no_choice_of_kernels():
            program = torch.onnx.export(
                Positional(),
                tuple(arguments.values()),
                dynamo=True,
                verbose=False,
                input_names=list(example),
                output_names=outputs,
                dynamic_shapes=(tuple(dynamic.values()),) if any(dynamic.values()) else None,
            )
        _reserve_names(program.model.graph, {*example, *outputs})
        model = program.model_proto
    except Exception as error:
        advice = "Make torch.onnx.export(..., dynamo=True) work on it, or export it yourself and give the ONNX file."
        raise export_failure(module, list(example), error, " to ONNX", advice) from None
    finally:
        for log, level in levels.items():
            log.setLevel(level)
    _name_nodes(model.graph)
    aliases = _own_names_of_convolutions(model.graph)
    onnx_files.save(model, folder / "model.onnx")
    graph = replace(onnx_files.describe(folder / "model.onnx", model), aliases=aliases)
    return Export(graph, program.exported_program)


def _to_program(
    module: Any, call: _Call, example: Mapping[str, Any], spans: Mapping[str, Span], outputs: list[str], folder: Path
) -> Export:
    """The program takes one dict of tensors, and returns one."""

    class ByName(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.inner = module

        def forward(self, tensors: dict[str, Any]) -> dict[str, Any]:
            return dict(zip(outputs, call(self.inner, tensors).values(), strict=True))

    arguments, dynamic = _traced_with(example, spans)
    try:
        program = torch.export.export(ByName(), (arguments,), dynamic_shapes=(dynamic,))
        torch.export.save(program, folder / "model.pt2")
    except Exception as error:
        raise export_failure(module, list(example), error, "", "Make torch.export.export work on it.") from None
    graph = Graph(folder / "model.pt2", [name for name, _ in module.named_modules() if name], of_modules=True)
    return Export(graph, program)


EXPORTERS = {ONNX: _to_onnx, PT2: _to_program}


def run_program(format: str, program: Any, tensors: Mapping[str, Any]) -> list[Any]:
    """The outputs of an `Export`'s program, whatever it assumed of the shapes."""
    module = program.module(check_guards=False)
    module.validate_inputs = False
    for node in list(module.graph.nodes):
        if node.target is torch.ops.aten._assert_scalar.default:
            module.graph.erase_node(node)
    module.recompile()
    if format == ONNX:
        return list(module(*tensors.values()))
    return list(module(dict(tensors)).values())


@contextmanager
def _no_choice_of_kernels() -> Iterator[None]:
    """PyTorch picks a convolution's library by size, and the tracer would note that as `batch < 16`."""
    with ExitStack() as stack:
        for library in (torch.backends.nnpack, torch.backends.mkldnn, torch.backends.cudnn):
            before = library.set_flags(False)
            stack.callback(library.set_flags, *before)
        yield


def _traced_with(example: Mapping[str, Any], spans: Mapping[str, Span]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each input's tensor and dynamic axes. An axis is dynamic where its span is wider than one size."""
    arguments, dynamic = {}, {}
    for name, tensor in example.items():
        free = [axis for axis in range(tensor.ndim) if spans[name].min[axis] != spans[name].max[axis]]
        for axis in free:
            if tensor.shape[axis] == 1:  # The exporter takes a size of 1 for a constant.
                tensor = torch.cat([tensor, tensor], axis)
        arguments[name] = tensor
        dynamic[name] = dict.fromkeys(free, torch.export.Dim.DYNAMIC) or None
    return arguments, dynamic


def _reserve_names(graph: Any, names: set[str]) -> None:
    """The exporter names inner values after their operators, even if an input or output is called `mean` too."""
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.name in names and value not in graph.outputs:
                value.name += "/inner"


def _name_nodes(graph: onnx.GraphProto) -> None:
    """Name each node after its module, as in `/encoder/layers.0/linear1/MatMul`."""
    used: Counter[str] = Counter()
    for node in graph.node:
        scopes = next((entry.value for entry in node.metadata_props if entry.key == "pkg.torch.onnx.name_scopes"), "[]")
        node.name = _node_name((ast.literal_eval(scopes)[-2:-1] or [""])[0], node.op_type, used)


def _own_names_of_convolutions(graph: onnx.GraphProto) -> dict[str, str]:
    """One that a batch norm was folded into has the norm's name. Its weight still has its own module's."""
    used = Counter(node.name for node in graph.node)
    aliases: dict[str, str] = {}
    for node in graph.node:
        if node.op_type.startswith("Conv") and (own := re.match(r"(inner\..+)\.weight", node.input[1])):
            stem = _node_name(own[1], node.op_type, Counter())
            aliases |= {} if node.name.startswith(stem) else {node.name: _node_name(own[1], node.op_type, used)}
    return aliases


def _node_name(module: str, operator: str, used: Counter[str]) -> str:
    path = ""
    for part in module.split(".")[1:]:
        path += f".{part}" if part.isdigit() and path else f"/{part}"
    name = f"{path}/{operator}"
    used[name] += 1
    return f"{name}_{used[name] - 1}" if used[name] > 1 else name
