"""Tiny seeded models with their samples, on which `doctor` and `selftest` try a backend."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser

from pytest_gpt.core.arrays import Array, Arrays, Span


@dataclass(frozen=True)
class TinyModel:
    graph: str
    """In ONNX's text syntax."""
    samples: list[Arrays]
    weights: Arrays = field(default_factory=dict)
    shapes: dict[str, Span] = field(default_factory=dict)
    """As `shapes=` declares them."""

    def proto(self) -> onnx.ModelProto:
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {self.graph}')
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name) for name, array in self.weights.items()
        )
        return model

    def spans(self) -> dict[str, Span]:
        spans = {}
        for name, first in self.samples[0].items():
            sizes_by_axis = list(zip(*(sample[name].shape for sample in self.samples), strict=True))
            spans[name] = Span(list(map(min, sizes_by_axis)), list(first.shape), list(map(max, sizes_by_axis)))
        return spans | self.shapes


def _normal(*shape: int, scale: float = 1) -> Array:
    return np.random.default_rng(shape).normal(0, scale, shape).astype(np.float32)


NETWORK = TinyModel(
    """g (float[n, 16, 4, 4] x) => (float[n, 64] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, first)  b = Relu (a)
        c = Conv <pads = [1, 1, 1, 1]> (b, second)  d = Relu (c)
        e = Flatten (d)  y = MatMul (e, dense) }""",
    [{"x": _normal(rows, 16, 4, 4)} for rows in (4, 1, 8)],
    {
        "first": _normal(32, 16, 3, 3, scale=0.1),
        "second": _normal(16, 32, 3, 3, scale=0.1),
        "dense": _normal(256, 64, scale=0.1),
    },
)

AWKWARD = {
    "int64 and bool": TinyModel(
        "g (int64[n] a, bool[n] b) => (int64[n] u, bool[n] v) { u = Add (a, a)  v = Not (b) }",
        [{"a": np.full(rows, 2**40 + 1), "b": np.zeros(rows, bool)} for rows in (1, 3)],
    ),
    "scalars": TinyModel(
        "g (float x, float[2] v) => (float y) { s = ReduceSum <keepdims = 0> (v)  y = Mul (s, x) }",
        [{"x": np.array(3, np.float32), "v": _normal(2)}],
    ),
    "an input that is a shape": TinyModel(
        "g (float[1, 1] x, int64[2] size) => (float[a, b] y) { y = Expand (x, size) }",
        [{"x": _normal(1, 1), "size": np.array(size, np.int64)} for size in ([2, 3], [5, 1])],
    ),
    "shapes= for one of two inputs": TinyModel(
        "g (float[n, 8] x, float[n, 8] mask) => (float[n, 8] y) { y = Mul (x, mask) }",
        [{"x": _normal(rows, 8), "mask": _normal(rows, 8)} for rows in (2, 3)],
        shapes={"x": Span([1, 8], [4, 8], [8, 8])},
    ),
}

DATA_DEPENDENT = TinyModel(
    "g (float[4] x) => (int64[1, k] y) { y = NonZero (x) }",
    [{"x": np.array(values, np.float32)} for values in ([0, 1, 0, 1], [1, 1, 1, 1])],
)
