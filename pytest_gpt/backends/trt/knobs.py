"""TensorRT's knobs: its public builder settings, and the build routes of its own database."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pytest_gpt.backends.trt.library import Library
from pytest_gpt.core.routes import Knob, KnobValues, Route
from pytest_gpt.models.onnx.precision import knobs as precision

CUDA_GRAPH = "-cuda:graph"
BUSY_SHAPES = "-shapes:busy"
INT8 = {
    **precision.INT8,
    "-int8:mode": Knob("static", ("static",), "TensorRT takes static Q/DQ only, calibrated on data."),
    "-int8:weights": Knob("int8", ("int8",), "TensorRT takes signed, symmetric weights only."),
    "-int8:activations": Knob("int8", ("int8",), "TensorRT takes signed, symmetric activations only."),
    "-int8:reduce_range": replace(precision.INT8["-int8:reduce_range"], remedies=()),
}
BLOCKS = {**precision.BLOCKS, "-blocks:size": Knob("64", ("64", "128"), "TensorRT takes these sizes of blocks only.")}

_NUMBERS = {
    "builder_optimization_level": ("[0-5]", "How long the builder searches, from 0 to 5."),
    "avg_timing_iterations": ("[1-9][0-9]{0,3}", "How often the builder times each tactic."),
    "max_aux_streams": ("-1|0|[1-9][0-9]?", "Streams beside the main one; -1 lets TensorRT choose."),
    "max_num_tactics": ("-1|[1-9][0-9]{0,8}", "The most tactics timed for a layer; -1 lets TensorRT choose."),
    "l2_limit_for_tiling": ("-1|0|[1-9][0-9]{0,11}", "The bytes of L2 cache that tiling aims at."),
}
_PROMISING = {"builder_optimization_level": ("5",), "max_aux_streams": ("0",)}
_FLAGS = {
    "TF32": "Let fp32 products round their inputs to TF32.",
    "SPARSE_WEIGHTS": "Use sparse kernels where the weights allow it.",
    "STRICT_NANS": "Forbid rewrites that would lose a NaN.",
}


def offered(library: Library, config: Any) -> dict[str, Knob]:
    """The knobs that this TensorRT has, with the defaults of a fresh builder config."""
    trt = library.trt
    builder = {
        name: Knob(str(getattr(config, name)), (), text, pattern, promising=_PROMISING.get(name, ()))
        for name, (pattern, text) in _NUMBERS.items()
        if hasattr(config, name)
    }
    if hasattr(config, "tiling_optimization_level"):
        levels = tuple(trt.TilingOptimizationLevel.__members__)
        builder["tiling_optimization_level"] = Knob(
            config.tiling_optimization_level.name, levels, "How hard to tile.", promising=("MODERATE",)
        )
    builder["profiling_verbosity"] = Knob(
        config.profiling_verbosity.name,
        tuple(trt.ProfilingVerbosity.__members__),
        "What the plan keeps for a profiler. With DETAILED, an explanation knows each kernel's nodes and precision.",
    )
    for name, text in _FLAGS.items():
        if hasattr(trt.BuilderFlag, name):
            builder[name] = Knob.switch(config.get_flag(getattr(trt.BuilderFlag, name)), text)
    builder["WORKSPACE"] = Knob.count(0, "The limit on the workspace in MiB; 0 is the whole device.", digits=7)
    return {
        **parse_database(library.knob_database(config)),
        **precision.PRECISION,
        "-precision": replace(
            precision.PRECISION["-precision"], allowed=("fp32", "fp16", "bf16", "int8", "fp8", "int4")
        ),
        **INT8,
        **BLOCKS,
        precision.FUSED: precision.GRAPH[precision.FUSED],
        **{f"-builder:{name}": knob for name, knob in builder.items()},
        BUSY_SHAPES: Knob.count(
            0, "How many of the samples' shapes get an optimisation profile of their own.", digits=2, promising=("3",)
        ),
        CUDA_GRAPH: Knob.switch(False, "Run the engine as a captured CUDA graph.", promising=True),
    }


def parse_database(text: str) -> dict[str, Knob]:
    """The knobs in `all_build_routes`. One without a closed list of values takes any."""
    if not text.strip():
        return {}
    knobs = {}
    for entry in json.loads(text).get("tuner_options", []):
        if entry.get("option"):
            allowed = _closed_list(entry.get("allowed_values", ""))
            default = entry.get("default_value", "")
            others = tuple(value for value in allowed if value != default)
            knobs[entry["option"]] = Knob(default, allowed, entry.get("help", ""), native=True, promising=others)
    return knobs


def _closed_list(allowed_values: str) -> tuple[str, ...]:
    """The values in a text such as `-knob=[on|off]`. Empty if it has no such list, or one that goes on with `...`."""
    after_opening = allowed_values.partition("[")[2]
    listed, closing, _ = after_opening.partition("]")
    if not closing or "..." in listed:
        return ()
    return tuple(value.strip() for value in listed.split("|") if value.strip())


def apply(library: Library, config: Any, route: KnobValues, knobs: Mapping[str, Knob]) -> None:
    """Set the route on a builder config. TensorRT's setters fail in silence, so every value is read back."""
    for knob, spelled in route.items():
        if not knob.startswith("-builder:"):
            continue
        value = knobs[knob].meaning(spelled)
        if value == knobs[knob].default:
            continue
        taken = _set(library.trt, config, knob.removeprefix("-builder:"), value)
        if not taken:
            raise library.failure(f"TensorRT did not take {knob}={spelled}")
    native = str(Route({knob: value for knob, value in route.items() if knob in knobs and knobs[knob].native}))
    if native:
        config.build_route = native
        if not set(native.split()) <= set(config.build_route.split()):
            raise library.failure(f"TensorRT did not take the build route {native}")


def _set(trt: Any, config: Any, name: str, value: str) -> bool:
    """Change one builder setting, and return whether it reads back as it was set."""
    if name in _FLAGS:
        flag = getattr(trt.BuilderFlag, name)
        if value == "on":
            config.set_flag(flag)
        else:
            config.clear_flag(flag)
        return bool(config.get_flag(flag) == (value == "on"))
    if name == "WORKSPACE":
        limit = int(value) << 20
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, limit)
        return bool(config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == limit)
    if name in _NUMBERS:
        setting = int(value)
    else:
        enum = type(getattr(config, name))
        setting = getattr(enum, value)
    setattr(config, name, setting)
    return bool(getattr(config, name) == setting)


def of_builder(route: KnobValues, knobs: Mapping[str, Knob]) -> KnobValues:
    """The route's settings that can change how a tactic is compiled or timed, without those at their defaults."""
    settings = {}
    for name, value in route.items():
        if name not in knobs or value == knobs[name].default:
            continue
        if name.startswith("-builder:") or knobs[name].native:
            settings[name] = value
    return settings


def wants_graph(route: KnobValues) -> bool:
    return Knob.switch(False, "").meaning(route.get(CUDA_GRAPH, "off")) == "on"
