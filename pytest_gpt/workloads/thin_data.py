"""Warnings for samples that say too little about the engine's accuracy."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from pytest_gpt.core.arrays import Array, Span
from pytest_gpt.core.problem import counted
from pytest_gpt.data import shapes
from pytest_gpt.data.samples import Sample, Samples
from pytest_gpt.limits.accuracy import metrics
from pytest_gpt.workloads.workload import Workload

_FEW_ROWS = 16
_FEW_RUNS = 4
_MOST_ROWS = 1024
"""A larger batch is known only as a whole."""
_SKETCH_WIDTH = 32
_MOST_SKETCHES = 20_000
_MOST_COMPARED = 64
"""How many rows look for their nearest neighbour."""
_NEARLY = 0.1
_ALIKE = 0.01
"""Samples are alike if they differ by less than this share of their size."""


def of_runs(workload: Workload) -> Iterator[str]:
    """The warnings where each sample is a run of the user's loop."""
    known = {sample.identity for sample in workload.data.items}
    if len(known) < _FEW_RUNS:
        yield f"thin data: {counted(len(known), 'distinct sample')}; add samples"
    if workload.holdout:
        repeats = sum(sample.identity in known for sample in workload.holdout.items)
        if repeats:
            yield _repeats_warning(repeats, workload.holdout)


def of_calls(workload: Workload, spans: Mapping[str, Span]) -> Iterator[str]:
    """The warnings where each sample is one call. `spans` are the shapes that the engine is built for."""
    items = workload.data.items
    distinct = {sample.identity: sample for sample in items}
    rows: set[int] = set()
    for sample in distinct.values():
        rows |= _row_hashes(workload, sample)
        if len(rows) >= _FEW_ROWS and not workload.holdout:  # Only a holdout is compared with all of them.
            break
    if len(items) > 1 and _all_alike(workload.data):
        yield f"thin data: all {len(items)} samples are alike, so they count as one; use varied, real inputs"
    elif len(rows) < _FEW_ROWS:
        samples = counted(len(distinct), "distinct sample")
        yield f"thin data: {samples} with {counted(len(rows), 'distinct row')} in all; add samples"
    if workload.holdout:
        repeats = sum(rows.issuperset(_row_hashes(workload, sample)) for sample in workload.holdout.items)
        if repeats:
            yield _repeats_warning(repeats, workload.holdout)
        elif _nearly_repeats(workload, workload.holdout):
            yield "thin data: most of the holdout nearly equals rows of the tuning data; hold out other inputs"
    for name, covered in shapes.spans_for([sample for _, sample in workload.each_sample()], {}, {}).items():
        declared = spans[name]
        if not covered.covers(declared.min, declared.max):
            yield (
                f'thin data: shapes= lets "{name}" range from {tuple(declared.min)} to {tuple(declared.max)}, and '
                f"the samples only from {tuple(covered.min)} to {tuple(covered.max)}; the rest is not checked"
            )


def _repeats_warning(repeats: int, holdout: Samples) -> str:
    return f"thin data: {repeats} of {counted(len(holdout.items), 'holdout sample')} also in the tuning data"


def _row_hashes(workload: Workload, sample: Sample) -> set[int]:
    """A hash for each row of the batch. A lone vector is not known to be a batch, so its entries all differ."""
    batch = workload.batch(sample)
    only_vectors = all(len(shape) < 2 for shape in sample.shapes.values())
    if only_vectors or not 1 <= batch.rows <= _MOST_ROWS:
        count = max(1, min(batch.rows, _FEW_ROWS))
        return {hash((sample.identity, index)) for index in range(count)}
    inputs = workload.inputs(sample)
    batched = {name: inputs[name] for name in batch.axes}
    common = tuple(_hash(array) for name, array in inputs.items() if name not in batched)
    hashes = set()
    for row in range(batch.rows):
        own = batch.take(batched, [row]).values()
        hashes.add(hash((common, *map(_hash, own))))
    return hashes


def _hash(array: Array) -> int:
    if array.dtype == object:
        return hash((array.shape, tuple(array.flat)))
    return hash((array.shape, array.tobytes()))


def _nearly_repeats(workload: Workload, holdout: Samples) -> bool:
    """Whether most rows of the holdout are far nearer to one of the data's than those are to each other."""
    known = np.array(list(itertools.islice(_sketches(workload, workload.data), _MOST_SKETCHES)))
    held_out = np.array(list(itertools.islice(_sketches(workload, holdout), _MOST_COMPARED)))
    if len(known) < 2 or not len(held_out):
        return False
    within_data = []
    for row in known[:: max(1, len(known) // _MOST_COMPARED)]:
        distances = np.linalg.norm(known - row, axis=1)
        if distances.any():
            within_data.append(distances[distances > 0].min())
    if not within_data:
        return False
    to_data = [np.linalg.norm(known - row, axis=1).min() for row in held_out]
    return bool(np.median(to_data) < _NEARLY * np.median(within_data))


def _sketches(workload: Workload, samples: Samples) -> Iterator[Array]:
    """For each row of these samples, a few numbers that stand for its float inputs."""
    for sample in samples.items:
        inputs = sorted(samples.inputs(sample).items())
        floats = {name: array for name, array in inputs if metrics.is_float(array) and array.size}
        if not floats:
            return
        batch = workload.batch(sample)
        matrices = []
        for name, array in floats.items():
            if name in batch.axes and array.ndim > 1:
                matrices.append(np.moveaxis(array, batch.axes[name], 0).reshape(batch.rows, -1))
        if not matrices:  # The whole sample is one row.
            matrices = [array.reshape(1, -1) for array in floats.values()]
        rows = np.concatenate(matrices, axis=1)[:_MOST_ROWS].astype(np.float32)
        yield from _folded(np.nan_to_num(rows, posinf=0, neginf=0))


def _folded(rows: Array) -> Array:
    """Rows of any length as `_SKETCH_WIDTH` sums each, which roughly keeps the distances between them.

    Whole rows would not fit in memory, and a few of their columns would make sparse rows look equal. The sums take
    fixed random signs, or a small offset in every element would add up and look large.
    """
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % _SKETCH_WIDTH)))
    rows *= np.random.RandomState(0).choice(np.array([-1, 1], np.float32), rows.shape[1])
    return np.asarray(rows.reshape(len(rows), -1, _SKETCH_WIDTH).sum(axis=1, dtype=np.float64))


def _all_alike(samples: Samples) -> bool:
    """Whether every sample's inputs are much like the first's."""
    first, *others = samples.items
    first_inputs = samples.inputs(first)
    for sample in others:
        for name, array in samples.inputs(sample).items():
            if not _alike(first_inputs[name], array):
                return False
    return True


def _alike(one: Array, other: Array) -> bool:
    if one.shape != other.shape or not metrics.is_float(one):
        return np.array_equal(one, other)
    stride = max(1, one.size // 100_000)
    one = one.reshape(-1)[::stride]
    other = other.reshape(-1)[::stride]
    return bool(metrics.distance(one, other).sum() <= _ALIKE * np.abs(metrics.widen(one)).sum())
