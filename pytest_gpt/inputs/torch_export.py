"""Exporting a `torch.nn.Module` to ONNX, with node names that groups can match."""

from __future__ import annotations

import ast
import importlib.util
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx
import torch

from pytest_gpt.core.matched import Span
from pytest_gpt.core.problem import Problem, reason
from pytest_gpt.inputs import onnx_files
from pytest_gpt.inputs.model import Graph


def export(
    module: Any,
    call: Callable[[Any, Mapping[str, Any]], Mapping[str, Any]],
    example: Mapping[str, Any],
    spans: Mapping[str, Span],
    outputs: list[str],
    folder: Path,
) -> Graph:
    """`call` runs the module on named tensors. An axis is dynamic where its span is wider than one size."""
    if importlib.util.find_spec("onnxscript") is None:
        raise Problem("model: exporting a torch.nn.Module needs onnxscript", "Install it with: pip install onnxscript")

    class Positional(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.inner = module
            self.training = False

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            return tuple(call(self.inner, dict(zip(example, tensors, strict=True))).values())

    arguments, dynamic = [], []
    for name, tensor in example.items():
        free = [axis for axis in range(tensor.ndim) if spans[name].min[axis] != spans[name].max[axis]]
        for axis in free:
            if tensor.shape[axis] == 1:  # The exporter takes a size of 1 for a constant.
                tensor = torch.cat([tensor, tensor], axis)
        arguments.append(tensor)
        dynamic.append(dict.fromkeys(free, torch.export.Dim.DYNAMIC) or None)
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)  # It warns of every optional package that is not installed.
    try:
        model = torch.onnx.export(
            Positional(),
            tuple(arguments),
            dynamo=True,
            verbose=False,
            input_names=list(example),
            output_names=outputs,
            dynamic_shapes=(tuple(dynamic),) if any(dynamic) else None,
        ).model_proto
    except Exception as error:
        raise Problem(
            f"model: {type(module).__name__} cannot be exported to ONNX: {reason(error.__cause__ or error, 600)}",
            "Make torch.onnx.export(..., dynamo=True) work on it, or export it yourself and give the ONNX file.",
        ) from None
    finally:
        log.setLevel(level)
    _name_nodes(model.graph)
    onnx_files.save(model, folder / "model.onnx")
    return Graph.of(folder / "model.onnx", model.graph)


def _name_nodes(graph: onnx.GraphProto) -> None:
    """Name each node after its module, as in `/encoder/layers.0/linear1/MatMul`."""
    used: Counter[str] = Counter()
    for node in graph.node:
        scopes = next((entry.value for entry in node.metadata_props if entry.key == "pkg.torch.onnx.name_scopes"), "[]")
        path = ""
        for part in (ast.literal_eval(scopes)[-2:-1] or [""])[0].split(".")[1:]:
            path += f".{part}" if part.isdigit() and path else f"/{part}"
        name = f"{path}/{node.op_type}"
        node.name = f"{name}_{used[name]}" if used[name] else name
        used[name] += 1
