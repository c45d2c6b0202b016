"""The loss that each layer causes by itself."""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.explain.subject import Subject
from pytest_gpt.explain.versions import Running
from pytest_gpt.limits.accuracy import judging
from pytest_gpt.limits.accuracy.findings import share_of
from pytest_gpt.limits.accuracy.limit import SAFE_SHARE
from pytest_gpt.limits.accuracy.tolerance import POOLED_METRICS

RELATIVE_ERROR = "relative error"

_MOST_CALLS = 3
_MOST_SINGLES = 200
"""With more layers than this, blocks of neighbours are measured first."""
_BLOCKS_OPENED = 3


@dataclass(frozen=True, order=True)
class Loss:
    """How far some layers move the outputs. Losses are ordered by `share`, then by `error`."""

    share: float
    """Of the tolerance; 0 where that cannot judge a single call."""
    error: float
    """The relative error of the worst output."""
    loss: float
    metric: str
    limit: float | None


class Meter:
    """Measures the loss of chosen layers on a few calls.

    It uses the guard's tolerance, or the relative error if that can judge only a whole set or a whole loop.
    """

    def __init__(self, subject: Subject, part: str, running: Running) -> None:
        workload = subject.bench.workload
        self._running = running
        self.label, self._calls = telling_calls(subject, part)
        self._expected = [running.call(inputs, ()) for inputs in self._calls]
        by_sample = not workload.has_stepwise_loss and self._expected[0].keys() >= set(workload.outputs)
        pooled = any(rule.tolerance.metric in POOLED_METRICS for rule in workload.rules)
        self._rules = workload.rules if by_sample and not pooled else []

    def __call__(self, on: Collection[str]) -> Loss:
        """The worst call's loss, with these layers as in the suspect version."""
        losses = []
        for inputs, expected in zip(self._calls, self._expected, strict=True):
            outputs = self._running.call(inputs, set(on))
            losses.append(self._loss(outputs, expected, inputs))
        return max(losses)

    def each(self, layers: Sequence[str]) -> Iterator[tuple[str, Loss]]:
        """Each layer with the loss that it causes alone. Of very many layers, only those in the worst blocks."""
        if len(layers) > _MOST_SINGLES:
            size = math.isqrt(len(layers))
            blocks = [layers[start : start + size] for start in range(0, len(layers), size)]
            worst = sorted(blocks, key=self, reverse=True)[:_BLOCKS_OPENED]
            layers = [layer for block in worst for layer in block]
        for layer in layers:
            yield layer, self([layer])

    def fewest_to_restore(self, worst_first: Sequence[str], every: Collection[str]) -> int:
        """Estimate how many of the worst layers must go back to fp32 for the rest to fit the tolerance."""
        if not self._rules:
            return 1

        def fits(count: int) -> bool:
            return self(set(every) - set(worst_first[:count])).share <= SAFE_SHARE

        return bisect.bisect_left(range(len(worst_first)), True, lo=1, key=fits)

    def _loss(self, outputs: Arrays, expected: Arrays, inputs: Arrays) -> Loss:
        error = max(_relative_error(outputs[name], array) for name, array in expected.items())
        if not self._rules:
            return Loss(0, error, error, RELATIVE_ERROR, None)
        worst = max(judging.judge(self._rules, outputs, expected, inputs), key=lambda one: (one.share, one.loss))
        return Loss(share_of(worst.loss, worst.limit), error, worst.loss, worst.metric, worst.limit)


def telling_calls(subject: Subject, part: str) -> tuple[str, list[Arrays]]:
    """The worst samples; or some of a loop's recorded calls. With what to call them."""
    worst_samples = [one.sample for one in subject.figures.worst_samples]
    return subject.bench.workload.telling_calls(part, worst_samples, _MOST_CALLS)


def _relative_error(output: Array, expected: Array) -> float:
    """The mean squared error over the expected values' variance. Their mean square would let an offset hide it."""
    if output.shape != expected.shape:
        return math.inf
    finite = np.isfinite(expected)
    ours = output[finite].astype(np.float64)
    theirs = expected[finite].astype(np.float64)
    if not np.isfinite(ours).all():
        return math.inf
    if not theirs.size:
        return 0.0
    scale = theirs.var() or np.square(theirs).mean() or 1.0  # A constant has no variance, and zeros have no size.
    return float(np.square(ours - theirs).sum() / theirs.size / scale)
