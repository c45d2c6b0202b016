"""TensorRT's profiler, with what its inspector knows of each layer."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_gpt.backends.trt.library import Library
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.explanation import OperatorTime

_NODE = re.compile(r"\[ONNX Layer: ([^\x1e\x1f]*?)\](?=[\x1e\x1f]|\[ONNX|$)")
_PRECISIONS = {
    "int4": "int4",
    "int8": "int8",
    "fp8": "fp8",
    "bf16|bfloat": "bf16",
    "half|fp16": "fp16",
    "float|fp32": "fp32",
}
"""By a pattern for the names of tensor formats, narrowest first."""
_PRODUCTS = {"Fc": "MatMul", "Corr": "Conv"}
_MOVES = {"Cast", "Conc", "Move", "Repl", "Resh", "Slic", "Tran"}


class TrtProfiler:
    def __init__(self, library: Library, plan: Path) -> None:
        """The plan alone is loaded, without its settings: a CUDA graph reports no layers."""
        from pytest_gpt.backends.trt.runner import TrtRunner

        times: list[tuple[str, float]] = []

        class Recorder(library.trt.IProfiler):  # type: ignore[misc, name-defined]
            def report_layer_time(self, name: str, ms: float) -> None:
                times.append((name, ms))

        self._trt = library.trt
        self._times = times
        self._recorder = Recorder()
        self._runner = TrtRunner(library, [plan])
        self._runner.plan.profiler = self._recorder

    def run(self, inputs: Arrays) -> None:
        """Launch twice, and keep each layer's later time. At first the early kernels wait for a host that just woke."""
        start = len(self._times)
        self._runner.time_once(inputs)
        self._times[start:] = dict(self._times[start:]).items()

    def finish(self) -> list[OperatorTime]:
        inspector = self._runner.plan.engine.create_engine_inspector()
        described = inspector.get_engine_information(self._trt.LayerInformationFormat.JSON)
        del inspector
        self._runner.close()
        return operators(self._times, described)


def operators(times: list[tuple[str, float]], described: str) -> list[OperatorTime]:
    """Join the layers' times with what the inspector has `described`."""
    listed = json.loads(described or "{}", strict=False).get("Layers", [])
    # Unless a plan was built with detailed profiling verbosity, the inspector lists only the layers' names.
    layers = {layer["Name"]: layer for layer in listed if isinstance(layer, dict)}
    by_name = {}
    for name in dict(times):
        by_name[name] = _from_name(name)
        if name in layers:
            by_name[name] = _with_details(by_name[name], layers[name])
    return [replace(by_name[name], ms=ms) for name, ms in times]


def _with_details(operator: OperatorTime, layer: dict[str, Any]) -> OperatorTime:
    """Add what the inspector's entry says of a layer."""
    formats = [str(tensor.get("Format/Datatype") or tensor.get("Datatype")) for tensor in layer.get("Inputs", [])]
    all_formats = " ".join(formats).lower()
    outputs = layer.get("Outputs") or [{}]
    return replace(
        operator,
        kind=operator.kind or layer.get("LayerType", ""),
        nodes=tuple(_NODE.findall(layer.get("Metadata", ""))) or operator.nodes,
        precision=next((name for words, name in _PRECISIONS.items() if re.search(words, all_formats)), ""),
        shape="x".join(map(str, outputs[0].get("Dimensions", []))),
    )


def _from_name(name: str) -> OperatorTime:
    """What a layer's name says of its kind and nodes. TensorRT's profiler gives nothing but that name and a time."""
    untimed = OperatorTime(name, ms=0.0)
    name = re.sub(r"_myl\d+_\d+$", "", name)  # These numbers are its place in the engine.
    generated = re.fullmatch(r"__myl_(\w+?)(?:_0x\w+)?", name)
    if generated:  # Such a kernel is named after its operations.
        return replace(untimed, kind=_kind(generated[1]))
    if re.fullmatch(r"_gemm_mha\w*", name):
        return replace(untimed, kind="attention")
    if re.fullmatch(r"__mye\d+", name):  # As between two streams. Its number differs from build to build.
        return replace(untimed, kind="helper")
    # Any other layer is named after its nodes.
    joined, reformats = re.subn(r"^Reformatting CopyNode for \w+ Tensor \d+ to ", "", name)
    nodes = tuple(node for node in re.split(r" ?\+ ?| \|\| |PWN\(|, |\)", joined) if node)
    return replace(untimed, kind="Reformat" if reformats else "", nodes=nodes)


def _kind(operations: str) -> str:
    """Name a generated kernel by its operations, each once. Casts and reshapes count only if it computes nothing."""
    steps = list(dict.fromkeys(re.findall("[A-Z][^A-Z]*", operations))) or [operations]
    computing = [step for step in steps if step not in _MOVES]
    return "".join(_PRODUCTS.get(step, step) for step in computing or steps)
