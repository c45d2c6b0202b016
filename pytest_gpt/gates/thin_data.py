"""Warnings for samples that say too little about the engine's accuracy."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pytest_gpt.core import metrics
from pytest_gpt.core.metrics import Array
from pytest_gpt.core.problem import counted
from pytest_gpt.data import shapes
from pytest_gpt.data.samples import Sample, Samples
from pytest_gpt.measure.workload import Workload

_FEW_ROWS = 16
_MOST_ROWS = 1024
"""A larger batch is known only as a whole."""
_ALIKE = 0.01
"""Samples are alike if they differ by less than this share of their size."""


def warnings(workload: Workload) -> Iterator[str]:
    items = workload.data.items
    distinct = {sample.identity: sample for sample in items}
    seen: set[int] = set()
    for sample in distinct.values():
        seen |= _rows(workload.data, sample)
        if len(seen) >= _FEW_ROWS and not workload.holdout:  # Only a holdout is compared with all of them.
            break
    if len(items) > 1 and _all_alike(workload):
        yield f"thin data: all {len(items)} samples are alike, so they count as one; use varied, real inputs"
    elif len(seen) < _FEW_ROWS:
        rows = counted(len(seen), "distinct row")
        yield f"thin data: {counted(len(distinct), 'distinct sample')} with {rows} in all; add samples"
    if workload.holdout and (
        repeats := sum(seen.issuperset(_rows(workload.holdout, one)) for one in workload.holdout.items)
    ):
        total = counted(len(workload.holdout.items), "holdout sample")
        yield f"thin data: {repeats} of {total} also in the tuning data"
    for name, covered in shapes.spans_for([sample for _, sample in workload.each_sample()], {}).items():
        declared = workload.spans[name]
        if not covered.covers(declared.min, declared.max):
            yield (
                f'thin data: shapes= lets "{name}" range from {tuple(declared.min)} to {tuple(declared.max)}, and '
                f"the samples only from {tuple(covered.min)} to {tuple(covered.max)}; the rest is not checked"
            )


def _rows(part: Samples, sample: Sample) -> set[int]:
    """A hash for each entry of the batch. A lone vector is not known to be a batch, so its entries all differ."""
    count = min((shape[0] for shape in sample.shapes.values() if shape), default=1)
    if count < 1 or count > _MOST_ROWS or all(len(shape) < 2 for shape in sample.shapes.values()):
        return {hash((sample.identity, index)) for index in range(max(1, min(count, _FEW_ROWS)))}
    arrays = [array for _, array in sorted(part.inputs(sample).items())]
    batched = [array for array in arrays if array.shape[:1] == (count,)]
    common = tuple(_hash(array) for array in arrays if array.shape[:1] != (count,))
    return {hash((common, *(_hash(array[index : index + 1]) for array in batched))) for index in range(count)}


def _hash(array: Array) -> int:
    return hash((array.shape, tuple(array.flat) if array.dtype == object else array.tobytes()))


def _all_alike(workload: Workload) -> bool:
    first, *others = workload.data.items
    inputs = workload.data.inputs(first)
    return all(_alike(inputs[name], array) for sample in others for name, array in workload.data.inputs(sample).items())


def _alike(one: Array, other: Array) -> bool:
    if one.shape != other.shape or "float" not in one.dtype.name:
        return np.array_equal(one, other)
    return bool(metrics.distance(one, other).sum() <= _ALIKE * np.abs(metrics.widen(one)).sum())
