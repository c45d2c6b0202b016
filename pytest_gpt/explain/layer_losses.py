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
from pytest_gpt.gates.accuracy import SAFE_SHARE
from pytest_gpt.limits.accuracy import judging
from pytest_gpt.limits.accuracy.findings import share_of
from pytest_gpt.limits.accuracy.tolerance import POOLED_METRICS
from pytest_gpt.workloads.one_call import OneCall

RELATIVE_ERROR = "relative error"

_MOST_CALLS = 3
_MOST_SINGLES = 200
_BLOCKS_OPENED = 3


@dataclass(frozen=True, order=True)
class Loss:
    share: float
    """Of the tolerance; 0 where that cannot judge a single call."""
    error: float
    loss: float
    metric: str
    limit: float | None


class Meter:
    """By the guard's tolerance. Where that needs a whole set or a whole loop, by the error of single calls."""

    def __init__(self, subject: Subject, part: str, running: Running) -> None:
        workload, self._running = subject.bench.workload, running
        self.label, self._calls = telling_calls(subject, part)
        self._expected = [running.call(inputs, ()) for inputs in self._calls]
        by_sample = not workload.moves_in_jumps and self._expected[0].keys() >= set(workload.outputs)
        pooled = any(rule.tolerance.metric in POOLED_METRICS for rule in workload.rules)
        self._rules = workload.rules if by_sample and not pooled else []

    def __call__(self, on: Collection[str]) -> Loss:
        """With these layers as in the suspect version."""
        return max(map(self._loss, (self._running.call(x, set(on)) for x in self._calls), self._expected, self._calls))

    def each(self, layers: Sequence[str]) -> Iterator[tuple[str, Loss]]:
        """Of very many layers, only those in the worst stretches."""
        if len(layers) > _MOST_SINGLES:
            size = math.isqrt(len(layers))
            blocks = [layers[start : start + size] for start in range(0, len(layers), size)]
            layers = [layer for block in sorted(blocks, key=self, reverse=True)[:_BLOCKS_OPENED] for layer in block]
        return ((layer, self([layer])) for layer in layers)

    def fewest_to_restore(self, worst_first: Sequence[str], every: Collection[str]) -> int:
        """An estimate, from these few calls."""

        def fits(count: int) -> bool:
            return self(set(every) - set(worst_first[:count])).share <= SAFE_SHARE

        return bisect.bisect_left(range(len(worst_first)), True, 1, key=fits) if self._rules else 1

    def _loss(self, outputs: Arrays, expected: Arrays, inputs: Arrays) -> Loss:
        error = max(_relative_error(outputs[name], array) for name, array in expected.items())
        if not self._rules:
            return Loss(0, error, error, RELATIVE_ERROR, None)
        worst = max(judging.judge(self._rules, outputs, expected, inputs), key=lambda one: (one.share, one.loss))
        return Loss(share_of(worst.loss, worst.limit), error, worst.loss, worst.metric, worst.limit)


def telling_calls(subject: Subject, part: str) -> tuple[str, list[Arrays]]:
    """The worst samples; or some of a loop's recorded calls. With what to call them."""
    workload = subject.bench.workload
    if isinstance(workload, OneCall):
        by_label = {sample.label: sample for _, sample in workload.each_sample()}
        worst = [by_label[one.sample] for one in subject.figures.worst_samples if one.sample in by_label]
        samples = (worst or workload.data.items)[:_MOST_CALLS]
        more = f" and {len(samples) - 1} more" if len(samples) > 1 else ""
        return samples[0].label + more, [workload.inputs(sample) for sample in samples]
    steps = [step for replay in workload.traffic().by_shape.values() for step in replay if step.part == part]
    return "recorded calls", [step.inputs() for step in sorted(steps, key=lambda step: -step.weight)[:_MOST_CALLS]]


def _relative_error(output: Array, expected: Array) -> float:
    """Squared, over the expected values' own spread, which a large common offset would hide."""
    if output.shape != expected.shape:
        return math.inf
    counts = np.isfinite(expected)
    ours, theirs = output[counts].astype(np.float64), expected[counts].astype(np.float64)
    if not np.isfinite(ours).all():
        return math.inf
    scale = (theirs.var() or np.square(theirs).mean() or 1.0) if theirs.size else 1.0
    return float(np.square(ours - theirs).sum() / max(theirs.size, 1) / scale)
