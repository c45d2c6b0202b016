"""OpenVINO's performance counters."""

from __future__ import annotations

from typing import Any

from pytest_gpt import Backend

_PRECISIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "i8": "int8", "u8": "int8"}


class Counters:
    def __init__(self, compiled: Any, call: Any) -> None:
        """`call` runs a request of the `compiled` model, which has PERF_COUNT."""
        self._compiled = compiled
        self._call = call
        self._calls = 0
        self._totals: dict[str, float] = {}
        self._times: list[tuple[str, str, float]] = []

    def run(self, inputs: dict[str, Any]) -> None:
        """A counter holds the mean of all calls so far, so one call's time is the growth of their sum."""
        self._call(inputs)
        self._calls += 1
        for counter in self._call.request.profiling_info:
            if counter.status.name == "EXECUTED":
                name = counter.node_name
                total = counter.real_time.total_seconds() * 1e3 * self._calls
                growth = total - self._totals.get(name, 0.0)
                self._times.append((name, counter.node_type, max(growth, 0.0)))
                self._totals[name] = total

    def finish(self) -> list[Any]:
        facts = {}
        for node in self._compiled.get_runtime_model().get_ordered_ops():
            known = {key: value.astype(str) for key, value in node.get_rt_info().items()}
            fused = tuple(known.get("originalLayersNames", "").split(","))
            precision = _PRECISIONS.get(known.get("runtimePrecision", ""), "")
            shape = ""
            if node.outputs():
                shape = str(node.get_output_partial_shape(0)).strip("[]").replace(",", "x")
            facts[node.get_friendly_name()] = fused, precision, shape
        return [Backend.Operator(name, ms, kind, *facts.get(name, ())) for name, kind, ms in self._times]
