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
INT8 = {
    **precision.INT8,
    "-int8:mode": Knob("static", ("static",), "TensorRT takes static Q/DQ only, calibrated on data."),
    "-int8:weights": Knob("int8", ("int8",), "TensorRT takes signed, symmetric weights only."),
    "-int8:activations": Knob("int8", ("int8",), "TensorRT takes signed, symmetric activations only."),
    "-int8:reduce_range": replace(precision.INT8["-int8:reduce_range"], remedies=()),
}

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
        **INT8,
        **{f"-builder:{name}": knob for name, knob in builder.items()},
        CUDA_GRAPH: Knob.switch(False, "Run the engine as a captured CUDA graph.", promising=True),
    }


def parse_database(text: str) -> dict[str, Knob]:
    """The knobs in `all_build_routes`. One without a closed list of values takes any."""
    knobs = {}
    for entry in json.loads(text).get("tuner_options", []) if text.strip() else []:
        if entry.get("option"):
            listed, bracket, _ = entry.get("allowed_values", "").partition("[")[2].partition("]")
            values = [value.strip() for value in listed.split("|")] if bracket and "..." not in listed else []
            allowed = tuple(filter(None, values))
            default = entry.get("default_value", "")
            others = tuple(value for value in allowed if value != default)
            knobs[entry["option"]] = Knob(default, allowed, entry.get("help", ""), native=True, promising=others)
    return knobs


def apply(library: Library, config: Any, route: KnobValues, knobs: Mapping[str, Knob]) -> None:
    """Set the route on a builder config. TensorRT's setters fail in silence, so every value is read back."""
    trt = library.trt
    for knob, spelled in route.items():
        name = knob.removeprefix("-builder:")
        if name == knob or (value := knobs[knob].meaning(spelled)) == knobs[knob].default:
            continue
        if name in _FLAGS:
            flag = getattr(trt.BuilderFlag, name)
            (config.set_flag if value == "on" else config.clear_flag)(flag)
            taken = config.get_flag(flag) == (value == "on")
        elif name == "WORKSPACE":
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(value) << 20)
            taken = config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == int(value) << 20
        else:
            setting = int(value) if name in _NUMBERS else getattr(type(getattr(config, name)), value)
            setattr(config, name, setting)
            taken = getattr(config, name) == setting
        if not taken:
            raise library.failure(f"TensorRT did not take {knob}={spelled}")
    if native := str(Route({knob: value for knob, value in route.items() if knob in knobs and knobs[knob].native})):
        config.build_route = native
        if not set(native.split()) <= set(config.build_route.split()):
            raise library.failure(f"TensorRT did not take the build route {native}")


def of_builder(route: KnobValues, knobs: Mapping[str, Knob]) -> KnobValues:
    """The route's settings that can change how a tactic is compiled or timed. Defaults go without saying."""
    own = {name: value for name, value in route.items() if name in knobs}
    return {
        name: value
        for name, value in own.items()
        if (name.startswith("-builder:") or knobs[name].native) and value != knobs[name].default
    }


def wants_graph(route: KnobValues) -> bool:
    return Knob.switch(False, "").meaning(route.get(CUDA_GRAPH, "off")) == "on"
