"""TensorRT's profiler, with what its inspector knows of each layer."""

from __future__ import annotations

import json
import re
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
"""By what a format's name holds, narrowest first."""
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

        self._trt, self._times, self._recorder = library.trt, times, Recorder()
        self._runner = TrtRunner(library, [plan])
        self._runner.context.profiler = self._recorder

    def run(self, inputs: Arrays) -> None:
        """Of two launches the second counts. In the first, the early kernels wait for a host that has just woken."""
        start = len(self._times)
        self._runner.time_once(inputs)
        self._times[start:] = dict(self._times[start:]).items()

    def finish(self) -> list[OperatorTime]:
        inspector = self._runner.engine.create_engine_inspector()
        described = inspector.get_engine_information(self._trt.LayerInformationFormat.JSON)
        del inspector
        self._runner.close()
        return operators(self._times, described)


def operators(times: list[tuple[str, float]], described: str) -> list[OperatorTime]:
    """Unless a plan was built with detailed profiling verbosity, the inspector has only the layers' names."""
    listed = json.loads(described or "{}", strict=False).get("Layers", [])
    layers = {layer["Name"]: layer for layer in listed if isinstance(layer, dict)}
    facts = {name: _facts(layers[name]) if name in layers else _from_name(name) for name in dict(times)}
    return [OperatorTime(name, ms, *facts[name]) for name, ms in times]


def _facts(layer: dict[str, Any]) -> tuple[str, tuple[str, ...], str, str]:
    formats = " ".join(
        str(tensor.get("Format/Datatype") or tensor.get("Datatype")) for tensor in layer.get("Inputs", [])
    ).lower()
    precision = next((name for words, name in _PRECISIONS.items() if re.search(words, formats)), "")
    shape = "x".join(map(str, (layer.get("Outputs") or [{}])[0].get("Dimensions", [])))
    kind, nodes, _, _ = _from_name(layer["Name"])
    nodes = tuple(_NODE.findall(layer.get("Metadata", ""))) or nodes
    return kind or layer.get("LayerType", ""), nodes, precision, shape


def _from_name(name: str) -> tuple[str, tuple[str, ...], str, str]:
    """A generated kernel is named after its operations, and any other after its nodes. The numbers are its place."""
    name = re.sub(r"_myl\d+_\d+$", "", name)
    if generated := re.fullmatch(r"__myl_(\w+?)(?:_0x\w+)?|(_gemm_mha\w*)", name):
        return _kind(generated[1]) if generated[1] else "attention", (), "", ""
    if re.fullmatch(r"__mye\d+", name):  # As between two streams. Its number differs from build to build.
        return "helper", (), "", ""
    nodes, reformats = re.subn(r"^Reformatting CopyNode for \w+ Tensor \d+ to ", "", name)
    return "Reformat" if reformats else "", tuple(filter(None, re.split(r" ?\+ ?| \|\| |PWN\(|, |\)", nodes))), "", ""


def _kind(operations: str) -> str:
    """Each operation once. A kernel that computes stays the same one if it also casts or reshapes."""
    steps = list(dict.fromkeys(re.findall("[A-Z][^A-Z]*", operations))) or [operations]
    computing = [step for step in steps if step not in _MOVES]
    return "".join(_PRODUCTS.get(step, step) for step in computing or steps)
