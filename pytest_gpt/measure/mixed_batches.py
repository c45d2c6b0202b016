"""The batches on which `determinism="batch"` is checked: a fair draw from all rows, with the outliers first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.data.batches import Batch
from pytest_gpt.data.samples import Sample
from pytest_gpt.workloads.workload import Workload

_DRAWN = 1024
_MOST_OUTLIERS = 12
_MOST_ALONE = 16
"""Of one batch."""
_JOINED = 4
"""Samples of one row make batches of this many, where nothing says how many an engine takes."""


@dataclass(frozen=True)
class Row:
    sample: Sample
    index: int


@dataclass(frozen=True)
class MixedBatch:
    rows: list[Row]
    """Those that also run alone. Others of the first one's sample fill the batch."""
    batch: Batch
    has_outlier: bool

    @property
    def label(self) -> str:
        return f"a batch led by row {self.rows[0].index} of {self.rows[0].sample.label}"

    def inputs(self, workload: Workload) -> Arrays:
        taken = [self.batch.take(workload.inputs(row.sample), [row.index]) for row in self.rows]
        if self.batch.rows > len(self.rows):
            rest = range(len(self.rows), self.batch.rows)
            taken.append(self.batch.take(workload.inputs(self.rows[0].sample), rest))
        return self.batch.join(taken)


def mixed_batches(workload: Workload) -> list[MixedBatch]:
    """The same in every run, whatever the order of the samples. Rows of one shape mix across samples."""
    samples = [sample for _, sample in workload.each_sample() if workload.batch(sample).rows]
    samples.sort(key=lambda sample: sample.key)
    if not samples:
        return []
    outliers, drawn = _outliers_and_drawn(workload, samples)
    # Outliers take turns with ordinary rows, since it is those that an outlier disturbs.
    paired = itertools.chain.from_iterable(itertools.zip_longest(outliers, drawn))
    order = {(row.sample.key, row.index): row for row in paired if row}
    waiting: dict[str, list[Row]] = {}
    for row in order.values():
        waiting.setdefault(_row_shapes(workload, row.sample), []).append(row)
    spare: dict[str, list[Row]] = {}
    for sample in samples:
        alike = spare.setdefault(_row_shapes(workload, sample), [])
        alike += [Row(sample, index) for index in range(workload.batch(sample).rows)[: 2 - len(alike)]]

    batches = []
    for first in order.values():
        shapes = _row_shapes(workload, first.sample)
        if waiting[shapes][:1] != [first] or len(spare[shapes]) < 2:
            continue
        batch = workload.batch(first.sample)
        size = batch.rows
        if size <= 1:
            size = _joined_size(workload, batch)
        rows = waiting[shapes][: min(size, _MOST_ALONE)]
        del waiting[shapes][: len(rows)]
        if batch.rows == 1:
            if len(rows) == 1:
                rows.append(next(row for row in spare[shapes] if row != first))
            batch = replace(batch, rows=len(rows))
        batches.append(MixedBatch(rows, batch, any(row in outliers for row in rows)))
    return batches


def _outliers_and_drawn(workload: Workload, samples: list[Sample]) -> tuple[list[Row], list[Row]]:
    """An outlier is the row with the most, or the least, of one of the `_measures`."""
    starts = np.cumsum([0, *(workload.batch(sample).rows for sample in samples)])

    def row_at(place: int) -> Row:
        number = int(np.searchsorted(starts, place, side="right")) - 1
        return Row(samples[number], int(place - starts[number]))

    columns: dict[str, Array] = {}
    for sample, start in zip(samples, starts, strict=False):
        for name, values in _measures(workload.inputs(sample), workload.batch(sample)):
            if name not in columns:
                columns[name] = np.full(starts[-1], np.nan, np.float32)
            columns[name][start : start + len(values)] = values
    ends = []
    for column in columns.values():
        usual = np.nanmedian(column)
        spread = np.nanstd(column, dtype=np.float64)
        if spread > 0:
            ends += [
                (abs(float(column[at]) - usual) / spread, at) for at in (np.nanargmax(column), np.nanargmin(column))
            ]
    farthest = list(dict.fromkeys(int(place) for _, place in sorted(ends, reverse=True)))
    drawn = np.random.default_rng(0).choice(starts[-1], min(starts[-1], _DRAWN), replace=False)
    return list(map(row_at, farthest[:_MOST_OUTLIERS])), list(map(row_at, drawn))


def _measures(inputs: Arrays, batch: Batch) -> Iterator[tuple[str, Array]]:
    """For each input, one figure of each row: its size, its greatest and least value, and its mean magnitude."""
    for name, axis in batch.axes.items():
        array = np.moveaxis(inputs[name], axis, 0)
        size = math.prod(array.shape[1:])
        yield f"size of {name}", np.full(batch.rows, size)
        if size and array.dtype.kind not in "Oc":
            with np.errstate(over="ignore"):
                values = np.nan_to_num(array.astype(np.float32).reshape(batch.rows, size))
            yield f"greatest of {name}", values.max(1)
            yield f"least of {name}", values.min(1)
            yield f"magnitude of {name}", np.abs(values).mean(1, dtype=np.float64)


def _row_shapes(workload: Workload, sample: Sample) -> str:
    """Equal for samples whose rows can share a batch."""
    axes = workload.batch(sample).axes
    shapes = {name: list(shape) for name, shape in sample.shapes.items()}
    for name, axis in axes.items():
        shapes[name][axis] = -1
    return repr(sorted(shapes.items()))


def _joined_size(workload: Workload, batch: Batch) -> int:
    spans = workload.usage("").spans
    most = min(spans[name].max[axis] for name, axis in batch.axes.items())
    return most if most > 1 else _JOINED
