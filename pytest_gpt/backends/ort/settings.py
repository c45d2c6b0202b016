"""The `-ort:*` knobs, and how an engine file carries them."""

from __future__ import annotations

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnxruntime as ort

from pytest_gpt.core.routes import Knob, KnobValues
from pytest_gpt.models.onnx.precision.knobs import STATIC

FORMAT = 2
"""Format 1 has no optimisers. An engine that turns none off is written in it, and so keeps its bytes."""
METADATA_KEY = "pytest_gpt.session"
FATAL_ONLY = 4
"""A level of the log."""
EXACT_INT8 = "session.x64quantprecision"

_STORED = re.compile(re.escape(METADATA_KEY.encode()) + rb'.{2,4}?(\{"format".*?\}\})', re.DOTALL)
_ENUMS = {
    "graph_optimization_level": ort.GraphOptimizationLevel,
    "execution_mode": ort.ExecutionMode,
    "execution_order": ort.ExecutionOrder,
}
_GELU = ("Gelu", "BiasGelu", "Erf")
_ATTRIBUTES = {
    "intra_op_num_threads": Knob.count(0, "Threads within one operator; 0 is one for each core.", promising=("1",)),
    "inter_op_num_threads": Knob.count(0, "Threads across operators under ORT_PARALLEL; 0 is one for each core."),
    "graph_optimization_level": Knob(
        "ORT_ENABLE_ALL",
        tuple(ort.GraphOptimizationLevel.__members__),
        "The rewrites made when the engine loads.",
        promising=("ORT_ENABLE_EXTENDED",),
        operators=("Conv", "ConvTranspose", "FusedConv", "QLinearConv"),  # The two levels differ in their layouts.
    ),
    "execution_mode": Knob("ORT_SEQUENTIAL", ("ORT_SEQUENTIAL", "ORT_PARALLEL"), "Whether branches run at once."),
    "execution_order": Knob("DEFAULT", ("DEFAULT", "PRIORITY_BASED"), "The order of the operators."),
    "enable_cpu_mem_arena": Knob.switch(True, "Allocate from an arena."),
    "enable_mem_pattern": Knob.switch(True, "Plan allocations from the first call.", promising=True),
    "enable_mem_reuse": Knob.switch(True, "Reuse buffers between operators."),
    "use_deterministic_compute": Knob.switch(False, "Prefer deterministic kernels."),
}
_CONFIG_ENTRIES = {
    "session.disable_prepacking": Knob.switch(False, "Leave weights in their stored layout."),
    "session.disable_quant_qdq": Knob.switch(False, "Do not fuse Q/DQ pairs into integer operators."),
    "session.disable_double_qdq_remover": Knob.switch(False, "Keep back-to-back Q/DQ pairs."),
    "session.enable_quant_qdq_cleanup": replace(
        Knob.switch(False, "Remove Q/DQ pairs that are left after fusion.", promising=True), only_with=(STATIC,)
    ),
    EXACT_INT8: Knob.switch(False, "Use the slower int8 kernels that a CPU without VNNI gets on every x86-64 CPU."),
    "optimization.enable_gelu_approximation": replace(
        Knob.switch(False, "Approximate GELU.", promising=True), operators=_GELU
    ),
}
_OPTIMISERS = {
    "SkipLayerNormFusion": replace(
        Knob.switch(True, "Fuse a residual Add into its layer normalisation.", promising=True),
        operators=("LayerNormalization", "ReduceMean"),
    ),
    "BiasGeluFusion": replace(Knob.switch(True, "Fuse a bias into its GELU.", promising=True), operators=_GELU),
    "AttentionFusion": Knob.switch(True, "Fuse BERT's self-attention."),
    "EmbedLayerNormFusion": Knob.switch(True, "Fuse BERT's embeddings."),
    "MatMulAddFusion": Knob.switch(True, "Turn a MatMul and its bias into a Gemm."),
    "MatMulScaleFusion": Knob.switch(True, "Fold a scalar factor into its MatMul."),
    "GemmActivationFusion": Knob.switch(True, "Fuse an activation into its Gemm."),
    "DynamicQuantizeMatMulFusion": Knob.switch(True, "Fuse dynamic quantising into its product."),
    "NchwcTransformer": Knob.switch(True, "Run fp32 convolutions in a blocked layout."),
    "NhwcTransformer": Knob.switch(True, "Run int8 convolutions with the channels last."),
}
"""ONNX Runtime ignores a name that it does not know."""

KNOBS = {f"-ort:{name}": knob for name, knob in {**_ATTRIBUTES, **_CONFIG_ENTRIES, **_OPTIMISERS}.items()}


def write(engine: Path, route: KnobValues) -> None:
    """Add the settings that differ from the defaults to the model's metadata.

    Protobuf merges what is appended, so the file stays plain ONNX and `read` need not parse it.
    """
    import onnx

    meant = {name: KNOBS[name].meaning(value) for name, value in route.items() if name in KNOBS}
    settings = {name.removeprefix("-ort:"): value for name, value in meant.items() if value != KNOBS[name].default}
    tail = onnx.ModelProto()
    turns_optimisers_off = any(name in _OPTIMISERS for name in settings)
    stored = {"format": FORMAT if turns_optimisers_off else 1, "settings": settings}
    tail.metadata_props.add(key=METADATA_KEY, value=json.dumps(stored, sort_keys=True))
    with engine.open("ab") as file:
        file.write(tail.SerializeToString())


def read(engine: Path) -> dict[str, str]:
    """The settings that `write` added to an engine. One that the user built has none."""
    with engine.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 4096))
        found = _STORED.findall(file.read())
    if not found:
        return {}
    stored = json.loads(found[-1])
    if stored["format"] > FORMAT:
        raise ValueError("the engine is from a newer pytest-gpt")
    return dict(stored["settings"])


def session_options(settings: dict[str, str]) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    # An idle session's spinning threads would slow the engine that it is raced against.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    # Every optimiser is on by default, so one that is among the settings is off.
    disabled = sorted(settings.keys() & _OPTIMISERS)
    if disabled:
        options.add_session_config_entry("optimization.disable_specified_optimizers", ";".join(disabled))
    for name, value in settings.items():
        if name in _CONFIG_ENTRIES:
            options.add_session_config_entry(name, "1" if value == "on" else "0")
        elif name in _ENUMS:
            setattr(options, name, getattr(_ENUMS[name], value))
        elif name in _OPTIMISERS:
            continue
        elif _ATTRIBUTES[name].is_switch:
            setattr(options, name, value == "on")
        else:
            setattr(options, name, int(value))
    return options
