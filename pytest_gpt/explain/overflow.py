"""The first tensor that overflows or turns NaN."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.explanation import Overflow
from pytest_gpt.core.routes import of_part
from pytest_gpt.explain.versions import Versions

_FP16_LIMIT, _FP32_LIMIT = (float(np.finfo(kind).max) for kind in (np.float16, np.float32))


def first_overflow(versions: Versions, suspects: Collection[str], inputs: Arrays) -> Overflow | None:
    """Among the tensors of these layers. Showing them changes what is fused, so this takes a build of its own."""
    nodes = [node for node in versions.layout.nodes if node.layer in suspects]
    with versions.running(dict.fromkeys(name for node in nodes for name in (*node.inputs, *node.outputs))) as running:
        source, engine = running.call(inputs, ()), running.call(inputs, running.layers)
    expected = {name: source[good] for name, (good, _) in running.watched.items()}
    found = {name: engine[suspect] for name, (_, suspect) in running.watched.items()}
    for node in nodes:
        for name in (name for name in node.outputs if name in found and found[name].shape == expected[name].shape):
            broken = found[name][~np.isfinite(found[name]) & np.isfinite(expected[name])]
            if not broken.size:
                continue
            # An input that is too large overflows in its conversion, which has no name in the model.
            large = [one for one in (*node.inputs, name) if one in expected and _extent(expected[one]) > _FP16_LIMIT]
            precision = versions.precisions.get(node.name, "")
            if large and precision not in ("bf16", "fp32"):
                name, precision = large[0], "fp16"
            fault = "overflows" if large or not np.isnan(broken).any() else "turns NaN"
            finite = expected[name][np.isfinite(expected[name])]
            limit = _FP16_LIMIT if precision == "fp16" else _FP32_LIMIT
            layer, low, high = of_part(versions.part, node.layer), float(finite.min()), float(finite.max())
            return Overflow(
                name, layer, fault, low, high, precision if precision in ("fp16", "bf16") else "fp32", limit
            )
    return None


def _extent(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
