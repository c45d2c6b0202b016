"""Quantising chosen nodes with ONNX Runtime's quantiser."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import Any

import onnx
from filelock import FileLock
from onnxruntime import quantization

from pytest_gpt.core.identity import digest
from pytest_gpt.core.job import Job
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import graph as edit
from pytest_gpt.models.onnx.precision import int8_dynamic
from pytest_gpt.models.onnx.precision.quiet import without_advice
from pytest_gpt.store.arrays import Archive

_HEAVY = {
    "dynamic": int8_dynamic.OPERATORS,
    "static": ("MatMul", "Gemm", "Conv", "ConvTranspose"),
}
# Between static int8 convolutions these stay in int8 too, or each would cost a conversion in and out.
_AFTER_CONV = ("Relu", "Clip", "MaxPool", "Add")
_INPUTS_ONLY = {
    "ActivationSymmetric": True,
    "WeightSymmetric": True,
    "QuantizeBias": False,
    "AddQDQPairToWeight": True,
    "OpTypesToExcludeOutputQuantization": list(_HEAVY["static"]),
}
_TYPES = {"int8": quantization.QuantType.QInt8, "uint8": quantization.QuantType.QUInt8}
_METHODS = {
    "minmax": quantization.CalibrationMethod.MinMax,
    "entropy": quantization.CalibrationMethod.Entropy,
    "percentile": quantization.CalibrationMethod.Percentile,
}


class QdqForm(Enum):
    FUSED = auto()
    """Q/DQ around each node, for a runtime that fuses such a group into an integer operator."""
    INPUTS_ONLY = auto()
    """Zero points of 0, float biases, and Q/DQ on a node's inputs only, for a compiler that places the rest itself."""


def quantise(
    model: onnx.ModelProto, names: Collection[str], recipe: Mapping[str, str], job: Job, form: QdqForm
) -> tuple[onnx.ModelProto, set[str]] | None:
    """The quantised model and the nodes that really changed, or None if none did. This may empty `model`."""
    mode = recipe["-int8:mode"]
    if mode == "dynamic" and recipe["-int8:activations"] != "uint8":
        raise ValueError("-int8:activations=int8 needs -int8:mode=static")
    heavy = [node.name for node in model.graph.node if node.name in names and node.op_type in _HEAVY[mode]]
    if not heavy:
        return None
    settings = {
        "per_channel": recipe["-int8:per_channel"] == "on",
        "reduce_range": recipe["-int8:reduce_range"] == "on",
        "weight_type": _TYPES[recipe["-int8:weights"]],
    }
    if mode == "dynamic":
        result, changed = int8_dynamic.quantise(model, set(heavy), settings, job)
    else:
        inputs_only = form is QdqForm.INPUTS_ONLY
        chosen = heavy if inputs_only else [*heavy, *_after_convolutions(model.graph, names)]
        result = _static(
            model, chosen, recipe, {**settings, "extra_options": _INPUTS_ONLY if inputs_only else None}, job
        )
        changed = set(heavy) - _still_float(result.graph)
    return (result, changed) if changed else None


def _static(
    model: onnx.ModelProto, names: list[str], recipe: Mapping[str, str], settings: dict[str, Any], job: Job
) -> onnx.ModelProto:
    source, target, ranges = (job.folder / name for name in ("float.onnx", "int8.onnx", "ranges.json"))
    inputs, large = [value.name for value in model.graph.input], onnx_files.is_large(model)
    old = settings["per_channel"] and edit.opset(model) < 13  # Where Q/DQ gained an axis.
    onnx_files.save(onnx.version_converter.convert_version(model, 13) if old else model, source)
    # The ranges are those of every tensor, so one calibration serves all the routes of a model.
    kept = job.shared / f"ranges-{digest([str(job.model), recipe['-int8:calibration'], old])[:16]}.json"
    # Calibrating can take far more memory than the model, so of parallel builds one does it and the others wait.
    with FileLock(kept.with_suffix(".lock")) as lock, Archive(job.samples[0]) as data, without_advice():
        if "calibration_cache_path" in inspect.signature(quantization.quantize_static).parameters:
            settings["calibration_cache_path"] = kept if kept.exists() else ranges
        if kept.exists():
            lock.release()
        quantization.quantize_static(
            source,
            target,
            _Calibration(data, inputs),
            op_types_to_quantize=[*_HEAVY["static"], *_AFTER_CONV],
            nodes_to_quantize=names,
            activation_type=_TYPES[recipe["-int8:activations"]],
            calibrate_method=_METHODS[recipe["-int8:calibration"]],
            use_external_data_format=large,
            **settings,
        )
        if ranges.exists():
            ranges.replace(kept)
    result = onnx_files.load(target)
    edit.drop_unused(result.graph)
    return result


def _after_convolutions(graph: onnx.GraphProto, names: Collection[str]) -> list[str]:
    chosen = []
    quantised: set[str] = set()
    for node in graph.node:
        follows = node.op_type in _AFTER_CONV and quantised.issuperset(node.input[: 2 if node.op_type == "Add" else 1])
        if node.name in names and (follows or node.op_type == "Conv"):
            quantised.update(node.output)
            chosen.append(node.name)
    return chosen


def _still_float(graph: onnx.GraphProto) -> set[str]:
    dequantised = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    return {n.name for n in graph.node if n.op_type in _HEAVY["static"] and not dequantised.issuperset(n.input[:2])}


class _Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, data: Archive, inputs: list[str]) -> None:
        self._samples = ({name: array for name, array in data[key].items() if name in inputs} for key in data.entries)

    def get_next(self) -> object:
        return next(self._samples, None)
