"""A route's precisions, as OpenVINO takes them: Q/DQ in the graph, and one hint for all that is in floating point."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_gpt.core.job import Job
from pytest_gpt.core.routes import Knob, precisions
from pytest_gpt.models.onnx.precision import knobs as shared

KNOBS = {
    **shared.PRECISION,
    **shared.INT8,
    **shared.BLOCKS,
    shared.FUSED: shared.GRAPH[shared.FUSED],
    "-int8:mode": Knob(
        "static",
        ("static", "dynamic"),
        "Scale activations as calibrated on data, or store only the weights in int8 and leave the rest to OpenVINO.",
    ),
}
_RECIPES: list[dict[str, str]] = [
    {"-precision": "bf16"},
    {"-precision": "int8"},
    {"-precision": "int8", "-int8:mode": "dynamic"},
    {"-precision": "int4"},
]

_HINTS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
_AS_WRITTEN = "dynamic"


def recipes(core: Any) -> list[dict[str, str]]:
    if _has("fp16", core):  # As most Arm CPUs do.
        return [{"-precision": "fp16"}, *_RECIPES]
    return _RECIPES


def _has(precision: str, core: Any) -> bool:
    return precision.upper() in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def apply(job: Job, core: Any) -> tuple[Path, str]:
    """The ONNX file to read, and its INFERENCE_PRECISION_HINT."""
    asked = _supported_precisions(job, core)
    hint = _hint(asked, job)
    if hint != _AS_WRITTEN:
        # The hint sets the type of all floats, so the graph need only hold what is quantised.
        for knob, value in asked.items():
            if value not in shared.QUANTISED:
                asked[knob] = "fp32"
    if set(asked.values()) == {"fp32"} and job.route[shared.FUSED] == "on" and not _overrides_a_default(job):
        return job.model, hint
    return _converted(replace(job, route={**job.route, **asked}), core), hint


def _supported_precisions(job: Job, core: Any) -> dict[str, str]:
    """The route's `-precision` knobs, with fp32 and a note in place of a 16-bit type that this CPU lacks."""
    asked = {knob: value for knob, value in job.route.items() if knob.partition(":")[0] == "-precision"}
    for knob, value in asked.items():
        if value in ("fp16", "bf16") and not _has(value, core):
            job.notes.append(f"{knob}={value} has no effect: this CPU has no {value}, so OpenVINO runs fp32")
            asked[knob] = "fp32"
    return asked


def _hint(asked: Mapping[str, str], job: Job) -> str:
    """The one type of all that stays in floating point, or `_AS_WRITTEN` if the route mixes two."""
    by_knob, rest = precisions(asked, job.groups)
    quantises = any(value in shared.QUANTISED for value in by_knob.values())
    if quantises and by_knob["-precision"] == "fp32":
        by_knob["-precision"] = rest
    floats = {rest if value in shared.QUANTISED else value for value in by_knob.values()}
    if len(floats) == 1:
        return _HINTS[floats.pop()]
    return _AS_WRITTEN


def _overrides_a_default(job: Job) -> bool:
    """Whether the samples give an input that has a default. OpenVINO would take that for a constant."""
    from pytest_gpt.models.onnx import onnx_files

    weights = onnx_files.read_graph(job.model, job.model.name).graph.initializer
    return any(tensor.name in job.spans for tensor in weights)


def _converted(job: Job, core: Any) -> Path:
    """Write the model with the route's precisions in its graph."""
    from pytest_gpt.models.onnx import onnx_files
    from pytest_gpt.models.onnx.precision.convert import convert
    from pytest_gpt.models.onnx.precision.dialect import Dialect

    @functools.cache
    def reads(model: bytes) -> bool:
        try:
            core.read_model(model)
        except RuntimeError:
            return False
        return True

    dialect = Dialect(quantised_outputs=True, runs=lambda node: reads(node.SerializeToString()))
    path = job.folder / "converted.onnx"
    onnx_files.save(convert(job, dialect), path)
    return path
