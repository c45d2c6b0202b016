"""A module or a loop can change through code that no digest covers, so each is also known by its outputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.identity import digest
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.samples import Sample
from pytest_gpt.limits.accuracy import judging
from pytest_gpt.limits.accuracy.findings import AccuracySummary
from pytest_gpt.store import upgrade
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.pin import Pin
from pytest_gpt.workloads.loop import call_tally
from pytest_gpt.workloads.loop.loop import Loop
from pytest_gpt.workloads.one_call import OneCall
from pytest_gpt.workloads.workload import Workload

_ROUNDING = {2: 0.1}
"""How far another machine may move a float, by its bytes. Wider ones get 1%, for TF32."""


def own_outputs(workload: OneCall) -> Iterator[tuple[str, Arrays]]:
    """For the archive of references: each module's outputs, wherever they are not the references themselves."""
    for name, model in workload.parts[""].variants.items():
        eager = model.eager
        samples = [
            s for part, s in workload.each_sample() if model is not workload.parts[""].reference or part.supplied(s)
        ]
        if eager and samples:
            with suppress(Problem):  # A variant that fails costs only its routes.
                inputs = workload.inputs(samples[0])
                if agree(eager(inputs), eager(inputs)):
                    yield from ((_key(name, sample), eager(workload.inputs(sample))) for sample in samples)


def moved(workload: Workload, pin: Pin, pinned: Archive, rules_changed: bool) -> str | None:
    """In words, what gives other outputs than it did, beyond the tolerance or beyond rounding; or makes other calls."""
    if isinstance(workload, Loop):
        if _loop_moved(workload, pinned, rules_changed):
            return f"{workload.driver.name} gives other outputs"
        return other_calls(workload, pin, pinned)
    for name, model in workload.parts[""].variants.items():
        if model.eager is None:
            continue
        summary = AccuracySummary()
        for part, sample in workload.each_sample():
            supplied = part.supplied(sample)
            key = _key(name, sample)
            if key not in pinned.entries and model is workload.parts[""].reference:
                key = sample.key
            if key not in pinned.entries:
                continue
            inputs, before = part.inputs(sample), pinned[key]
            today = model.eager(inputs)
            if key == sample.key:
                today = {**today, **{output: before[output] for output in supplied}}
            if upgrade.knows_module_outputs(pin) and not agree(today, before):
                return f"{model.fingerprint.name} gives other outputs"
            if not rules_changed and before.keys() == set(workload.outputs):
                summary.add(sample.label, judging.judge(workload.rules, today, before, inputs), sample.split)
        if summary.seen and not summary.passed:
            return f"{model.fingerprint.name} gives other outputs"
    return None


def other_calls(loop: Loop, pin: Pin, pinned: Archive) -> str | None:
    """In words, how `run` calls the source models otherwise than it did, on the samples where that is known."""
    for _, sample in loop.each_sample():
        today, before = loop.source_tally(sample), call_tally.pinned_tally(pinned, sample.key)
        if today is None or sample.key not in pinned.entries or today == before:
            continue
        if before:
            was = "of other shapes" if today.count == before.count else f"not {before.count:,}"
        elif today.count > pin.most_calls:  # A pin without tallies knows only its longest run.
            was = f"not {pin.most_calls:,} at most"
        else:
            continue
        return f"{loop.driver.name} makes other calls: {today.count:,} for {sample.label}, {was}"
    return None


def _loop_moved(loop: Loop, pinned: Archive, rules_changed: bool) -> bool:
    """At first on its witnesses only. What it does with other samples is still judged against the pinned references."""
    for _, sample in loop.each_sample():
        if sample.key in pinned.entries and (today := loop.source_result(sample)):
            before = pinned[sample.key]
            findings = [] if rules_changed else judging.judge(loop.rules, today, before, loop.inputs(sample))
            if not agree(today, before, strict=True) or not all(one.passed for one in findings if one.rows is None):
                return True
    return False


def _key(variant: str, sample: Sample) -> str:
    return f"module/{digest(variant)[:8]}/{sample.key}"


def agree(today: Arrays, before: Arrays, strict: bool = False) -> bool:
    """`strict` forgives no other label or text."""
    return today.keys() >= before.keys() and all(_is_close(today[n], array, strict) for n, array in before.items())


def _is_close(today: Array, before: Array, strict: bool) -> bool:
    """Rounding can flip a label or move a value at a step, so a few elements may differ."""
    if today.shape != before.shape or not before.size:
        return today.shape == before.shape
    if "float" not in before.dtype.name or "float" not in today.dtype.name:
        return bool((today != before).sum() <= (0 if strict else max(1, before.size // 100)))
    share, wide = _ROUNDING.get(before.itemsize, 0.01), before.astype(np.float64)
    sizes = np.abs(wide[np.isfinite(wide) & (wide != 0)])
    usual = float(np.median(sizes)) if sizes.size else 1.0
    far = ~np.isclose(today.astype(np.float64), wide, rtol=share, atol=share * usual, equal_nan=True)
    return bool(far.sum() <= before.size // 100)
