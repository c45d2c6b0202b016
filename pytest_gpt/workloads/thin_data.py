"""Warnings for samples that say too little about the engine's accuracy."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from pytest_gpt.core.arrays import Array
from pytest_gpt.core.problem import counted
from pytest_gpt.data import shapes
from pytest_gpt.data.samples import Sample, Samples
from pytest_gpt.limits.accuracy import metrics
from pytest_gpt.workloads.one_call import OneCall
from pytest_gpt.workloads.workload import Workload

_FEW_ROWS, _FEW_RUNS = 16, 4
_MOST_ROWS = 1024
"""A larger batch is known only as a whole."""
_SKETCH, _MOST_SKETCHES, _MOST_HELD_OUT = 32, 20_000, 64
_NEARLY = 0.1
_ALIKE = 0.01
"""Samples are alike if they differ by less than this share of their size."""


def warnings(workload: Workload) -> Iterator[str]:
    return _of_calls(workload) if isinstance(workload, OneCall) else _of_runs(workload)


def _of_runs(workload: Workload) -> Iterator[str]:
    known = {sample.identity for sample in workload.data.items}
    if len(known) < _FEW_RUNS:
        yield f"thin data: {counted(len(known), 'distinct sample')}; add samples"
    if workload.holdout and (repeats := sum(sample.identity in known for sample in workload.holdout.items)):
        total = counted(len(workload.holdout.items), "holdout sample")
        yield f"thin data: {repeats} of {total} also in the tuning data"


def _of_calls(workload: OneCall) -> Iterator[str]:
    items = workload.data.items
    distinct = {sample.identity: sample for sample in items}
    seen: set[int] = set()
    for sample in distinct.values():
        seen |= _rows(workload, sample)
        if len(seen) >= _FEW_ROWS and not workload.holdout:  # Only a holdout is compared with all of them.
            break
    if len(items) > 1 and _all_alike(workload):
        yield f"thin data: all {len(items)} samples are alike, so they count as one; use varied, real inputs"
    elif len(seen) < _FEW_ROWS:
        rows = counted(len(seen), "distinct row")
        yield f"thin data: {counted(len(distinct), 'distinct sample')} with {rows} in all; add samples"
    if workload.holdout and (repeats := sum(seen.issuperset(_rows(workload, one)) for one in workload.holdout.items)):
        total = counted(len(workload.holdout.items), "holdout sample")
        yield f"thin data: {repeats} of {total} also in the tuning data"
    elif workload.holdout and _nearly_repeats(workload, workload.holdout):
        yield "thin data: most of the holdout nearly equals rows of the tuning data; hold out other inputs"
    for name, covered in shapes.spans_for([sample for _, sample in workload.each_sample()], {}, {}).items():
        declared = workload.spans[name]
        if not covered.covers(declared.min, declared.max):
            yield (
                f'thin data: shapes= lets "{name}" range from {tuple(declared.min)} to {tuple(declared.max)}, and '
                f"the samples only from {tuple(covered.min)} to {tuple(covered.max)}; the rest is not checked"
            )


def _rows(workload: Workload, sample: Sample) -> set[int]:
    """A hash for each entry of the batch. A lone vector is not known to be a batch, so its entries all differ."""
    batch = workload.batch(sample)
    count = batch.rows
    if count < 1 or count > _MOST_ROWS or all(len(shape) < 2 for shape in sample.shapes.values()):
        return {hash((sample.identity, index)) for index in range(max(1, min(count, _FEW_ROWS)))}
    inputs = workload.inputs(sample)
    batched = {name: inputs[name] for name in batch.axes}
    common = tuple(_hash(array) for name, array in inputs.items() if name not in batched)
    return {hash((common, *map(_hash, batch.take(batched, [row]).values()))) for row in range(count)}


def _hash(array: Array) -> int:
    return hash((array.shape, tuple(array.flat) if array.dtype == object else array.tobytes()))


def _nearly_repeats(workload: Workload, holdout: Samples) -> bool:
    """Whether most rows of the holdout are far nearer to one of the data's than those are to each other."""
    known = np.array(list(itertools.islice(_sketches(workload, workload.data), _MOST_SKETCHES)))
    held = np.array(list(itertools.islice(_sketches(workload, holdout), _MOST_HELD_OUT)))
    if len(known) < 2 or not len(held):
        return False
    probed = range(0, len(known), max(1, len(known) // _MOST_HELD_OUT))
    gaps = [np.linalg.norm(known - known[index], axis=1) for index in probed]
    apart = [gap[gap > 0].min() for gap in gaps if gap.any()]
    nearest = [np.linalg.norm(known - row, axis=1).min() for row in held]
    return bool(apart) and bool(np.median(nearest) < _NEARLY * np.median(apart))


def _sketches(workload: Workload, part: Samples) -> Iterator[Array]:
    """Each row's floats, folded with fixed signs into a few numbers. That roughly keeps the distances between rows."""
    for sample in part.items:
        arrays = {name: a for name, a in sorted(part.inputs(sample).items()) if "float" in a.dtype.name and a.size}
        if not arrays:
            return
        batch = workload.batch(sample)
        by_row = [
            np.moveaxis(a, batch.axes[name], 0) for name, a in arrays.items() if name in batch.axes and a.ndim > 1
        ]
        batched = [a.reshape(batch.rows, -1) for a in by_row] or [a.reshape(1, -1) for a in arrays.values()]
        rows = np.nan_to_num(np.concatenate(batched, axis=1)[:_MOST_ROWS].astype(np.float32), posinf=0, neginf=0)
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % _SKETCH)))
        rows *= np.random.RandomState(0).choice(np.array([-1, 1], np.float32), rows.shape[1])
        yield from rows.reshape(len(rows), -1, _SKETCH).sum(axis=1, dtype=np.float64)


def _all_alike(workload: Workload) -> bool:
    first, *others = workload.data.items
    inputs = workload.data.inputs(first)
    return all(_alike(inputs[name], array) for sample in others for name, array in workload.data.inputs(sample).items())


def _alike(one: Array, other: Array) -> bool:
    if one.shape != other.shape or "float" not in one.dtype.name:
        return np.array_equal(one, other)
    one, other = (array.reshape(-1)[:: max(1, array.size // 100_000)] for array in (one, other))
    return bool(metrics.distance(one, other).sum() <= _ALIKE * np.abs(metrics.widen(one)).sum())
