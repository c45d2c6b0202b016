"""A loss that grows evenly with an engine's error, for a search to steer by where the real one moves in jumps."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.engine import Engine
from pytest_gpt.limits.accuracy.metrics import is_float
from pytest_gpt.measure.bench import Bench
from pytest_gpt.worker.loads import LoopCall
from pytest_gpt.worker.locks import untimed_use
from pytest_gpt.worker.server import Server

_MOST_ELEMENTS = 1 << 16
"""Of one output."""


class SmoothLoss:
    """On single calls, so no error builds up: the squared error of the worst output, over that output's variance."""

    def __init__(self, bench: Bench, baseline: Engine) -> None:
        self._bench = bench
        self._expected = list(self._outputs(baseline))

    def __call__(self, engine: Engine) -> float:
        losses = [
            max((_relative_error(outputs.get(name), array) for name, array in expected.items()), default=0.0)
            for outputs, expected in zip(self._outputs(engine), self._expected, strict=True)
        ]
        return sum(losses) / len(losses)

    def _outputs(self, engine: Engine) -> Iterator[Arrays]:
        workload = self._bench.workload
        worker = self._bench.worker
        with untimed_use(worker), worker.load(engine, workload.plugins, fresh=False) as loaded:
            for step in workload.calls_to_price:
                outputs, _ = worker.ask(Server.serve, loaded.handle, LoopCall(step.part, step.inputs()))
                arrays = cast(Arrays, outputs)  # It asked for no state.
                names = [name for name, array in arrays.items() if is_float(array)]
                if workload.next_token_logits in names:  # What a cache loses in these calls shows there.
                    names = [workload.next_token_logits]
                yield {name: _thinned(arrays[name]) for name in names}


def _thinned(array: Array) -> Array:
    """Less the mean of each long row, which neither a softmax nor a norm would see."""
    wide = np.nan_to_num(array.astype(np.float32), nan=1e18, posinf=0, neginf=0)
    if wide.ndim and wide.shape[-1] > 16:
        wide -= wide.mean(axis=-1, keepdims=True)
    return wide.reshape(-1)[:: wide.size // _MOST_ELEMENTS | 1].astype(np.float64)


def _relative_error(output: Array | None, expected: Array) -> float:
    if output is None or output.shape != expected.shape:
        return 1.0
    error = float(np.square(output - expected).sum()) / max(float(np.square(expected).sum()), 1e-30)
    if not math.isfinite(error):
        return 1e6
    return min(error, 1e6)
