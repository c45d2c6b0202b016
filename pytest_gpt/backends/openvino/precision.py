"""A route's precisions, as OpenVINO takes them: Q/DQ in the graph, and one hint for all that is in floating point."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_gpt.core.job import Job
from pytest_gpt.core.routes import REST, Knob, precisions
from pytest_gpt.models.onnx.precision import knobs as shared

KNOBS = {
    "-precision": replace(shared.PRECISION["-precision"], allowed=("fp32", "bf16", *shared.QUANTISED)),
    REST: replace(shared.PRECISION[REST], allowed=("fp32", "bf16")),
    **shared.INT8,
    "-int8:mode": Knob(
        "static",
        ("static", "dynamic"),
        "Scale activations as calibrated on data, or store only the weights in int8 and leave the rest to OpenVINO.",
    ),
}
RECIPES: list[dict[str, str]] = [
    {"-precision": "bf16"},
    {"-precision": "int8"},
    {"-precision": "int8", "-int8:mode": "dynamic"},
    {"-precision": "int4"},
]

_HINTS = {"fp32": "f32", "bf16": "bf16"}
_AS_WRITTEN = "dynamic"


def apply(job: Job, core: Any) -> tuple[Path, str]:
    """The ONNX file to read, and its INFERENCE_PRECISION_HINT."""
    asked = {knob: value for knob, value in job.route.items() if knob.partition(":")[0] == "-precision"}
    if "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        lacking = [knob for knob, value in asked.items() if value == "bf16"]
        job.notes.extend(f"{knob}=bf16 has no effect: this CPU has no bf16, so OpenVINO runs fp32" for knob in lacking)
        asked.update(dict.fromkeys(lacking, "fp32"))
    own, rest = precisions(asked, job.groups)
    if own["-precision"] == "fp32" and not set(own.values()).isdisjoint(shared.QUANTISED):
        own["-precision"] = rest
    floats = {rest if value in shared.QUANTISED else value for value in own.values()}
    hint = _HINTS[floats.pop()] if len(floats) == 1 else _AS_WRITTEN
    if hint != _AS_WRITTEN:
        asked = {knob: value if value in shared.QUANTISED else "fp32" for knob, value in asked.items()}
    if set(asked.values()) == {"fp32"}:
        return job.model, hint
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

    path, dialect = (
        job.folder / "converted.onnx",
        Dialect(quantised_outputs=True, runs=lambda node: reads(node.SerializeToString())),
    )
    onnx_files.save(convert(replace(job, route={**job.route, **asked}), dialect), path)
    return path, hint
