"""Asking an engine for the same outputs again: on another call, on another load, and in another batch."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.identity import arrays_digest
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.samples import Sample
from pytest_gpt.data.shapes import by_shape, ends_and_middle
from pytest_gpt.limits.accuracy import judging, metrics
from pytest_gpt.limits.accuracy.summary import AccuracySummary
from pytest_gpt.measure.mixed_batches import MixedBatch
from pytest_gpt.worker.client import WorkerError
from pytest_gpt.workloads.workload import Workload

_CALLS = 100
"""An engine that is wrong on one call in twenty gets through these less than once in a hundred times."""
_SECONDS = 3
_KEPT_BYTES = 64 << 20
_FAR = 1e38
"""For a NaN or an infinity, which a pin cannot hold."""
_LEAST_ROWS = 64
"""However slow the engine, this many rows run alone, and every outlier."""

RunSample = Callable[[Arrays], Arrays]
Load = Callable[[bool], AbstractContextManager[RunSample]]
"""Loads the engine: afresh, if told so."""


@dataclass(frozen=True)
class Repeat:
    sample: Sample
    outputs: Arrays
    spread: float | None
    """How far it is from the sample's first outputs; None if these are the first."""


def repeats(workload: Workload, load: Load) -> Iterator[Repeat]:
    """Call each of some samples several times, on two loads. Yields the first outputs, and any that differ."""
    start = time.monotonic()
    first: dict[str, tuple[Sample, str, Arrays]] = {}

    def again(run: RunSample) -> Iterator[Repeat]:
        for sample, bits, before in first.values():
            now = run(workload.inputs(sample))
            if arrays_digest(now) != bits:
                yield Repeat(sample, now, max(_apart(now.get(name), array) for name, array in before.items()))

    # A third of the time goes to the first calls, a third to repeats, and the rest to the second load.
    with load(False) as run:
        size = 0
        for sample in itertools.islice(_shapes_first(workload), _CALLS // 3):
            outputs = run(workload.inputs(sample))
            first[sample.key] = sample, arrays_digest(outputs), outputs
            yield Repeat(sample, outputs, None)
            size += sum(array.nbytes for array in outputs.values())
            if size > _KEPT_BYTES or time.monotonic() > start + _SECONDS / 3:
                break
        for _ in range(max(1, _CALLS // len(first) - 1)):
            yield from again(run)
            if time.monotonic() > start + _SECONDS * 2 / 3:
                break
    with load(True) as run:
        yield from again(run)


def _shapes_first(workload: Workload) -> Iterator[Sample]:
    """A kernel is chosen by shape, so one sample of each comes before the second of any."""
    of_each_shape = by_shape(workload.data.items)
    extremes = [of_each_shape[shape] for shape in ends_and_middle(list(of_each_shape))]
    leading = {sample.key: sample for sample in (*extremes, *of_each_shape.values())}
    yield from leading.values()
    yield from (sample for _, sample in workload.each_sample() if sample.key not in leading)


def _apart(one: Array | None, other: Array) -> float:
    """Text, and arrays of two shapes, are 1 apart unless they are equal."""
    if one is None or one.shape != other.shape or metrics.is_exact(one) or metrics.is_exact(other):
        return float(one is None or not np.array_equal(one, other))
    return min(metrics.loss("lInf", one, other), _FAR)


def alone_against_batched(
    workload: Workload, batches: list[MixedBatch], run: RunSample
) -> tuple[AccuracySummary, list[str], int | None]:
    """Rows run alone, and beside other neighbours, judged against the batch.

    Also returns the outputs that have no rows, and the value of `Figures.joined_rows`.
    """
    summary, checked = AccuracySummary(), set[str]()
    rows, end = 0, time.monotonic() + _SECONDS
    largest, rows_are_first = 0, True
    try:
        for mixed in batches:
            if rows < _LEAST_ROWS or time.monotonic() <= end or mixed.has_outlier:
                with_rows, has_rows_first = _judge_batch(workload, mixed, run, summary)
                checked.update(with_rows)
                largest = max(largest, mixed.batch.rows)
                rows_are_first = rows_are_first and has_rows_first
                rows += len(mixed.rows)
    except (WorkerError, ValueError) as fault:
        raise Problem(
            'determinism: "batch" cannot be checked, since the engine does not run both one row and a batch',
            "Give the model a free first axis, and let shapes= range from one row to several.",
            details=[("reason", str(fault))],
        ) from None
    if not summary.seen:
        raise Problem(
            'determinism: "batch" cannot be checked, since no two rows make a batch with an output for each',
            "Add a sample of several rows, or two samples of one shape. The first axis must be the batch.",
        )
    rowless = [name for name in workload.outputs if name not in checked]
    return summary, rowless, largest if rows_are_first else None


def _judge_batch(
    workload: Workload, mixed: MixedBatch, run: RunSample, summary: AccuracySummary
) -> tuple[list[str], bool]:
    """Add one batch's findings to the summary.

    Returns the outputs that have an entry for each row, and whether all inputs and outputs have that on axis 0.
    """
    inputs, batch = mixed.inputs(workload), mixed.batch
    kept, flipped = range(len(mixed.rows)), range(batch.rows)[::-1]
    together = run(inputs)
    alone = [run(batch.take(inputs, [row])) for row in kept]
    by_row = batch.in_outputs(together, alone[0])
    backwards = by_row.take(run(batch.take(inputs, flipped)), flipped[: len(kept)])
    if by_row.axes:
        expected, their_inputs = by_row.take(together, kept), batch.take(inputs, kept)
        rules = [rule.on_every_sample() for rule in workload.rules]
        for other in (by_row.join(alone), backwards):
            outputs = {**expected, **{name: other[name] for name in by_row.axes}}
            summary.add(mixed.label, judging.judge(rules, outputs, expected, their_inputs))
    has_rows_first = batch.axes == dict.fromkeys(inputs, 0) and by_row.axes == dict.fromkeys(together, 0)
    return list(by_row.axes), has_rows_first
