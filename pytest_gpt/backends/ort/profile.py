"""ONNX Runtime's profiler, whose trace is read beside the graph that the runtime optimised."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx

from pytest_gpt.backends.ort.runner import OrtRunner
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.explanation import OperatorTime
from pytest_gpt.models.onnx import custom_operators

_SUFFIX = "_kernel_time"
_WIDENED = "InsertedPrecisionFreeCast_"
"""What the runtime puts before the name of an fp16 node's output, where it runs that node in fp32."""
_WITH_BODIES = ("Loop", "If", "Scan")
_FLOATS = {"float": "fp32", "float16": "fp16", "bfloat16": "bf16", "double": "fp64"}
_INTEGER = re.compile("Integer|^QLinear|^QGemm|^QAttention|^DynamicQuantize(?!Linear)")


class OrtProfiler(OrtRunner):
    def __init__(self, engine: Path, folder: Path, plugins: Sequence[Path]) -> None:
        self._optimised = folder / "optimised.onnx"

        def with_profiling(options: Any) -> None:
            custom_operators.register(options, plugins)
            options.enable_profiling = True
            options.profile_file_prefix = str(folder / "trace")
            if engine.suffix.lower() == ".onnx":
                options.optimized_model_filepath = str(self._optimised)
                options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")

        super().__init__(engine, with_profiling)

    def run(self, inputs: Arrays) -> None:
        self.bare_call(inputs)()

    def finish(self) -> Iterator[OperatorTime]:
        events = json.loads(Path(self._session.end_profiling()).read_text(encoding="utf-8", errors="replace"))
        self.close()
        tensors, unnamed = self._tensors()
        ordinals: Counter[str] = Counter()
        for event in _outermost([event for event in events if event["name"].endswith(_SUFFIX)]):
            name = event["name"].removesuffix(_SUFFIX)
            facts = event["args"]
            kind = facts["op_name"]
            if name not in tensors and ordinals[kind] < len(unnamed[kind]):
                # The trace calls a node without a name by its index, which the saved graph lacks. Their order agrees.
                tensors[name] = unnamed[kind][ordinals[kind]]
                ordinals[kind] += 1
            _, shape = _first_tensor(facts.get("output_type_shape"))
            nodes = tensors.get(name, (name.removeprefix("fused "),))
            yield OperatorTime(name, event["dur"] / 1e3, kind, nodes, _precision(facts), "x".join(map(str, shape)))

    def _tensors(self) -> tuple[dict[str, tuple[str, ...]], dict[str, list[tuple[str, ...]]]]:
        """Each node's name, weights and outputs: by its name, or else in a list for its type."""
        named: dict[str, tuple[str, ...]] = {}
        unnamed: dict[str, list[tuple[str, ...]]] = defaultdict(list)
        if not self._optimised.exists():
            return named, unnamed
        graph = onnx.load(self._optimised, load_external_data=False).graph
        weights = {tensor.name for tensor in graph.initializer if tensor.dims}  # Neighbours share scalars.
        for node in graph.node:
            known = (
                node.name.removeprefix("fused "),
                *(name for name in node.input if name in weights),
                *(name.removeprefix(_WIDENED) for name in node.output),
            )
            if node.name:
                named[node.name] = known
            else:
                unnamed[node.op_type].append(known)
        return named, unnamed


def _outermost(events: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The events in order, without those inside a Loop, If or Scan, whose time already includes theirs."""

    def has_body(event: dict[str, Any]) -> bool:
        return event["args"]["op_name"] in _WITH_BODIES

    body_ends: dict[int, int] = {}  # By thread.
    for event in sorted(events, key=lambda event: (event["ts"], not has_body(event))):
        if event["ts"] < body_ends.get(event["tid"], 0):
            continue
        if has_body(event):
            body_ends[event["tid"]] = event["ts"] + event["dur"]
        yield event


def _precision(facts: dict[str, Any]) -> str:
    if facts["op_name"] == "MatMulNBits":
        return "int4"
    if _INTEGER.search(facts["op_name"]):
        return "int8"
    dtype, _ = _first_tensor(facts.get("input_type_shape"))
    return _FLOATS.get(dtype, "")


def _first_tensor(listed: list[dict[str, list[int]]] | None) -> tuple[str, list[int]]:
    """The type and shape of the first of a node's inputs or outputs, which the trace lists as `[{"float": [2, 3]}]`."""
    if not listed or not listed[0]:
        return "", []
    return next(iter(listed[0].items()))
