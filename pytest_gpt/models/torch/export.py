"""Exporting a `torch.nn.Module` to ONNX, with node names that groups can match, or to PyTorch's own `.pt2`."""

from __future__ import annotations

import ast
import importlib.util
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import torch

from pytest_gpt.core.problem import Problem
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.source import ONNX, PT2, Graph
from pytest_gpt.models.torch.failures import export_failure

_Call = Callable[[Any, Mapping[str, Any]], Mapping[str, Any]]
"""Runs a module on named tensors."""


@dataclass(frozen=True)
class Tracing:
    """What an exporter is to follow."""

    module: Any
    call: _Call
    example: Mapping[str, Any]
    free_axes: Mapping[str, Sequence[int]]
    """By input. Every other axis keeps the example's size."""
    outputs: list[str]
    opset: int | None = None
    """Of an ONNX file. None leaves it to PyTorch."""


@dataclass(frozen=True)
class Export:
    graph: Graph
    program: Any
    """The `ExportedProgram` that the file was written from."""


def _to_onnx(tracing: Tracing, folder: Path) -> Export:
    module, call, example, outputs = tracing.module, tracing.call, tracing.example, tracing.outputs
    if importlib.util.find_spec("onnxscript") is None:
        raise Problem("model: exporting a torch.nn.Module needs onnxscript", "Install it with: pip install onnxscript")

    class Positional(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.inner = module
            self.training = False

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            return tuple(call(self.inner, dict(zip(example, tensors, strict=True))).values())

    arguments, dynamic = _traced_with(tracing)
    dynamic_shapes = None
    if any(dynamic.values()):
        dynamic_shapes = (tuple(dynamic.values()),)
    try:
        with _quiet_logs(), _no_choice_of_kernels():
            program = torch.onnx.export(
                Positional(),
                tuple(arguments.values()),
                dynamo=True,
                verbose=False,
                input_names=list(example),
                output_names=outputs,
                dynamic_shapes=dynamic_shapes,
                opset_version=tracing.opset,
            )
        _reserve_names(program.model.graph, {*example, *outputs})
        model = program.model_proto
    except Exception as error:
        advice = "Make torch.onnx.export(..., dynamo=True) work on it, or export it yourself and give the ONNX file."
        raise export_failure(module, list(example), error, " to ONNX", advice) from None
    _name_nodes(model.graph)
    aliases = _own_names_of_convolutions(model.graph)
    onnx_files.save(model, folder / "model.onnx")
    graph = replace(onnx_files.describe(folder / "model.onnx", model), aliases=aliases)
    return Export(graph, program.exported_program)


def _to_program(tracing: Tracing, folder: Path) -> Export:
    """Export to a .pt2 file, whose program takes one dict of tensors and returns one."""
    module, call, example, outputs = tracing.module, tracing.call, tracing.example, tracing.outputs

    class ByName(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.inner = module

        def forward(self, tensors: dict[str, Any]) -> dict[str, Any]:
            return dict(zip(outputs, call(self.inner, tensors).values(), strict=True))

    arguments, dynamic = _traced_with(tracing)
    try:
        program = torch.export.export(ByName(), (arguments,), dynamic_shapes=(dynamic,))
        torch.export.save(program, folder / "model.pt2")
    except Exception as error:
        raise export_failure(module, list(example), error, "", "Make torch.export.export work on it.") from None
    graph = Graph(folder / "model.pt2", [name for name, _ in module.named_modules() if name], of_modules=True)
    return Export(graph, program)


EXPORTERS = {ONNX: _to_onnx, PT2: _to_program}


def run_program(format: str, program: Any, tensors: Mapping[str, Any]) -> list[Any]:
    """Run an `Export`'s program, without its checks of what it assumed of the shapes, and return the outputs."""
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
def _quiet_logs() -> Iterator[None]:
    # One warns of every optional package that is not installed. The other would fill a failure with empty lines.
    with ExitStack() as stack:
        for name in ("torch.onnx", "torch.__trace"):
            log = logging.getLogger(name)
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        yield


@contextmanager
def _no_choice_of_kernels() -> Iterator[None]:
    """Turn off the libraries for convolutions. PyTorch picks one by size, which a tracer would note as `batch < 16`."""
    with ExitStack() as stack:
        for library in (torch.backends.nnpack, torch.backends.mkldnn, torch.backends.cudnn):
            before = library.set_flags(False)
            stack.callback(library.set_flags, *before)
        yield


def _traced_with(tracing: Tracing) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each input's tensor and dynamic axes."""
    arguments = {}
    dynamic = {}
    for name, tensor in tracing.example.items():
        free = tracing.free_axes.get(name, ())
        for axis in free:
            if tensor.shape[axis] == 1:  # The exporter takes a size of 1 for a constant.
                tensor = torch.cat([tensor, tensor], axis)
        arguments[name] = tensor
        dynamic[name] = dict.fromkeys(free, torch.export.Dim.DYNAMIC) or None
    return arguments, dynamic


def _reserve_names(graph: Any, names: set[str]) -> None:
    """Rename the inner values that have one of these names.

    The exporter names inner values after their operators, even if an input or output is called `mean` too.
    """
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.name in names and value not in graph.outputs:
                value.name += "/inner"


def _name_nodes(graph: onnx.GraphProto) -> None:
    """Name each node after its module, as in `/encoder/layers.0/linear1/MatMul`."""
    used: Counter[str] = Counter()
    for node in graph.node:
        node.name = _numbered(_node_name(_module_of(node), node.op_type), used)


def _module_of(node: onnx.NodeProto) -> str:
    """The path of the innermost module that the node was traced in. It is empty if the exporter does not say."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            scopes: list[str] = ast.literal_eval(entry.value)
            if len(scopes) >= 2:  # The modules from the outermost on, and last the operation itself.
                return scopes[-2]
    return ""


def _own_names_of_convolutions(graph: onnx.GraphProto) -> dict[str, str]:
    """Find `Graph.aliases`. A convolution that is named after a batch norm still has its own module's weight."""
    used = Counter(node.name for node in graph.node)
    aliases = {}
    for node in graph.node:
        if not node.op_type.startswith("Conv"):
            continue
        weight = re.match(r"(?P<module>inner\..+)\.weight", node.input[1])
        if not weight:
            continue
        own_name = _node_name(weight["module"], node.op_type)
        if not node.name.startswith(own_name):
            aliases[node.name] = _numbered(own_name, used)
    return aliases


def _node_name(module: str, operator: str) -> str:
    """`/layers.0/linear/MatMul`, for a MatMul in `inner.layers.0.linear`. Our wrapper calls the model `inner`."""
    path = ""
    for component in module.split(".")[1:]:
        if component.isdigit() and path:
            path += f".{component}"
        else:
            path += f"/{component}"
    return f"{path}/{operator}"


def _numbered(name: str, used: Counter[str]) -> str:
    """The name itself at its first use, and then with _1, _2 and so on."""
    earlier_uses = used[name]
    used[name] += 1
    if earlier_uses:
        return f"{name}_{earlier_uses}"
    return name
