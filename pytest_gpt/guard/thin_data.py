"""Warnings for samples that say too little about the engine's accuracy."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pytest_gpt.core import metrics
from pytest_gpt.core.metrics import Array
from pytest_gpt.core.problem import counted
from pytest_gpt.guard.case import Case
from pytest_gpt.inputs import shapes

_FEW_ROWS = 16
_ALIKE = 0.01
"""Samples are alike if they differ by less than this share of their size."""


def warnings(case: Case) -> Iterator[str]:
    items = case.data.items
    distinct = {sample.identity: sample for sample in items}
    rows = sum(min((shape[0] for shape in sample.shapes.values() if shape), default=1) for sample in distinct.values())
    if len(items) > 1 and _all_alike(case):
        yield f"thin data: all {len(items)} samples are alike, so they count as one; use varied, real inputs"
    elif rows < _FEW_ROWS:
        yield f"thin data: {counted(len(distinct), 'distinct sample')} with {counted(rows, 'row')} in all; add samples"
    if case.holdout and (repeats := sum(sample.identity in distinct for sample in case.holdout.items)):
        yield f"thin data: {repeats} of {counted(len(case.holdout.items), 'holdout sample')} also in the tuning data"
    for name, covered in shapes.spans_for([sample for _, sample in case.each_sample()], {}).items():
        declared = case.matched.shapes[name]
        if not covered.covers(declared.min, declared.max):
            yield (
                f'thin data: shapes= lets "{name}" range from {tuple(declared.min)} to {tuple(declared.max)}, and '
                f"the samples only from {tuple(covered.min)} to {tuple(covered.max)}; the rest is not checked"
            )


def _all_alike(case: Case) -> bool:
    first, *others = case.data.items
    inputs = case.data.inputs(first)
    return all(_alike(inputs[name], array) for sample in others for name, array in case.data.inputs(sample).items())


def _alike(one: Array, other: Array) -> bool:
    if one.shape != other.shape or "float" not in one.dtype.name:
        return np.array_equal(one, other)
    return bool(metrics.distance(one, other).sum() <= _ALIKE * np.abs(metrics.widen(one)).sum())
