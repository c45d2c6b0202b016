"""A module can change through code that no digest covers, so it is also known by its outputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from pytest_gpt.core import accuracy
from pytest_gpt.core.findings import AccuracySummary
from pytest_gpt.core.identity import digest
from pytest_gpt.core.metrics import Array, Arrays
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.samples import Sample
from pytest_gpt.measure.workload import Workload
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.pin import Pin

_ROUNDING = {2: 0.1}
"""How far another machine may move a float, by its bytes. Wider ones get 1%, for TF32."""


def own_outputs(workload: Workload) -> Iterator[tuple[str, Arrays]]:
    """For the archive of references: each module's outputs, wherever they are not the references themselves."""
    for name, model in workload.variants.items():
        eager = model.eager
        samples = [s for part, s in workload.each_sample() if model is not workload.reference or part.supplied(s)]
        if eager and samples:
            with suppress(Problem):  # A variant that fails costs only its routes.
                inputs = workload.inputs(samples[0])
                if _agree(eager(inputs), eager(inputs)):
                    yield from ((_key(name, sample), eager(workload.inputs(sample))) for sample in samples)


def moved(workload: Workload, pin: Pin, pinned: Archive, rules_changed: bool) -> str | None:
    """The name of a module that gives other outputs than it did: beyond the tolerance, or beyond rounding."""
    for name, model in workload.variants.items():
        if model.eager is None:
            continue
        summary = AccuracySummary()
        for part, sample in workload.each_sample():
            supplied = part.supplied(sample)
            key = _key(name, sample)
            if key not in pinned.entries and model is workload.reference:
                key = sample.key
            if key not in pinned.entries:
                continue
            inputs, before = part.inputs(sample), pinned[key]
            today = model.eager(inputs)
            if key == sample.key:
                today = {**today, **{output: before[output] for output in supplied}}
            if pin.format > 1 and not _agree(today, before):
                return model.fingerprint.name
            if not rules_changed and before.keys() == workload.signature.outputs.keys():
                summary.add(sample.label, accuracy.judge(workload.rules, today, before, inputs), sample.part)
        if summary.seen and not summary.passed:
            return model.fingerprint.name
    return None


def _key(variant: str, sample: Sample) -> str:
    return f"module/{digest(variant)[:8]}/{sample.key}"


def _agree(today: Arrays, before: Arrays) -> bool:
    return today.keys() >= before.keys() and all(_is_close(today[name], array) for name, array in before.items())


def _is_close(today: Array, before: Array) -> bool:
    """Rounding can flip a label or move a value at a step, so a few elements may differ."""
    if today.shape != before.shape or not before.size:
        return today.shape == before.shape
    if "float" not in before.dtype.name:
        return bool((today != before).sum() <= max(1, before.size // 100))
    share, wide = _ROUNDING.get(before.itemsize, 0.01), before.astype(np.float64)
    sizes = np.abs(wide[np.isfinite(wide) & (wide != 0)])
    usual = float(np.median(sizes)) if sizes.size else 1.0
    far = ~np.isclose(today.astype(np.float64), wide, rtol=share, atol=share * usual, equal_nan=True)
    return bool(far.sum() <= before.size // 100)
