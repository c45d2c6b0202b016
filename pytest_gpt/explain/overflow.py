"""The first tensor that overflows or turns NaN."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.explanation import Overflow
from pytest_gpt.core.routes import of_part
from pytest_gpt.explain.ablation_graph import LayerNode
from pytest_gpt.explain.versions import Versions

_FP16_LIMIT = float(np.finfo(np.float16).max)
_FP32_LIMIT = float(np.finfo(np.float32).max)


def first_overflow(versions: Versions, suspects: Collection[str], inputs: Arrays) -> Overflow | None:
    """The first tensor of these layers that is finite in the good version and not in the suspect one."""
    nodes = [node for node in versions.layer_map.nodes if node.layer in suspects]
    tensors = dict.fromkeys(name for node in nodes for name in (*node.inputs, *node.outputs))
    # Showing tensors changes what is fused, so this takes a build of its own.
    with versions.running(tensors) as running:
        source = running.call(inputs, ())
        engine = running.call(inputs, running.layers)
    expected = {name: source[good] for name, (good, _) in running.watched.items()}
    found = {name: engine[suspect] for name, (_, suspect) in running.watched.items()}
    for node in nodes:
        for name in node.outputs:
            if name not in found or found[name].shape != expected[name].shape:
                continue
            broken = found[name][~np.isfinite(found[name]) & np.isfinite(expected[name])]
            if broken.size:
                return _overflow(versions, node, name, broken, expected)
    return None


def _overflow(versions: Versions, node: LayerNode, output: str, broken: Array, expected: Arrays) -> Overflow:
    """Describe the fault of a node whose output has these `broken` values."""
    name = output
    precision = versions.precisions.get(node.name, "")
    # An input that is too large overflows in its conversion, which has no name in the model.
    large = [one for one in (*node.inputs, output) if one in expected and _extent(expected[one]) > _FP16_LIMIT]
    if large and precision not in ("bf16", "fp32"):
        name = large[0]
        precision = "fp16"
    if precision not in ("fp16", "bf16"):
        precision = "fp32"
    fault = "overflows"
    if not large and np.isnan(broken).any():
        fault = "turns NaN"
    finite = expected[name][np.isfinite(expected[name])]
    limit = _FP16_LIMIT if precision == "fp16" else _FP32_LIMIT
    layer = of_part(versions.part, node.layer)
    return Overflow(name, layer, fault, float(finite.min()), float(finite.max()), precision, limit)


def _extent(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
