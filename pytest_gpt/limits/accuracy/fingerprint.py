"""Knowing a user's function by what it does: its *probes*, the losses that it gives to fixed errors in the references.

Pins store the probes, so the errors and their order are part of the format. Add new ones at the end.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.problem import Problem
from pytest_gpt.limits.accuracy import broken_outputs, judging
from pytest_gpt.limits.accuracy.broken_outputs import Perturber
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.score import Score, ScoredSet
from pytest_gpt.limits.accuracy.tolerance import RuleSpec

_NOISE_SCALES = [10 ** (half / 2) for half in range(-12, 5)]
_SHIFT_SCALES = [1e-3, 1e-1, 1e1]
_SLABS = {-1: 8, 0: 4}
"""By axis: into how many pieces it is cut, to see whether the rule still looks at each."""
_LADDER_PROBES = 8
_STEPS_IN_A_PROBE = 10
_SWAPPED_SHARES = (0.02, 0.1, 0.3, 1.0)
_SCORE_NOISE_SCALES = (0.1, 1.0, 10.0)

Pair = tuple[Arrays, Arrays]
"""A sample's inputs and its references."""
ScoredSample = tuple[str, Arrays, Mapping[str, Any]]
"""A sample's label, its references, and its values with the truth among them."""


def spec(rule: Rule, samples: Sequence[Pair]) -> RuleSpec:
    """The rule as a pin stores it. If it has a function, that includes its probes, averaged over the samples."""
    if not rule.has_function or not samples:
        return rule.spec()
    by_sample = [list(_rule_probes(rule, inputs, references)) for inputs, references in samples]
    means = [sum(probe) / len(probe) for probe in zip(*by_sample, strict=True)]
    return replace(rule.spec(), probes=" ".join(f"{mean:.4g}" for mean in means))


def repeatable_spec(rule: Rule, samples: Sequence[Pair]) -> tuple[RuleSpec, bool]:
    """The spec for a new pin, and whether the rule gives the same probes twice."""
    first = spec(rule, samples)
    if first == spec(rule, samples):
        return first, True
    # It could later seem weaker by chance, and nothing falls short of NaN.
    return replace(first, probes="nan"), False


def _rule_probes(rule: Rule, inputs: Arrays, references: Arrays) -> Iterator[float]:
    """How many elements the rule looks at, then its loss on each error, then its losses on a ladder of errors."""
    yield float(sum(array.size for array in judging.subjects(rule, references, inputs).values()))

    def loss(outputs: Arrays) -> float:
        try:
            return sum(finding.loss for finding in judging.apply(rule, outputs, references, inputs))
        except Problem:  # A function that cannot digest an error does not pass it.
            return math.inf

    perturbers = {name: Perturber(array) for name, array in sorted(references.items())}
    yield from map(loss, _perturbed(references, perturbers))
    for probe in range(_LADDER_PROBES):
        yield sum(map(loss, _on_the_ladder(references, perturbers, probe)))


def _perturbed(references: Arrays, perturbers: Mapping[str, Perturber]) -> Iterator[Arrays]:
    """Noise of many sizes; shifts; noise in one slab at a time; and noise in one output at a time."""
    for scale in _NOISE_SCALES:
        yield {name: one.added(scale * one.noise) for name, one in perturbers.items()}
        yield {name: one.multiplied(scale * one.noise) for name, one in perturbers.items()}
    for scale in _SHIFT_SCALES:
        yield {name: one.added(scale) for name, one in perturbers.items()}
        yield {name: one.multiplied(scale) for name, one in perturbers.items()}
    for axis, count in _SLABS.items():
        for index in range(count):
            yield {name: one.added(one.noise * one.slab(axis, index, count)) for name, one in perturbers.items()}
    for name, one in perturbers.items():
        yield {**references, name: one.added(one.noise)}


def _on_the_ladder(references: Arrays, perturbers: Mapping[str, Perturber], probe: int) -> Iterator[Arrays]:
    """One probe's stretch of slowly growing errors, for the outputs to which noise gives errors of few sizes."""
    coarse = {name: one for name, one in perturbers.items() if one.is_coarse}
    if not coarse:
        return
    for step in range(probe * _STEPS_IN_A_PROBE, (probe + 1) * _STEPS_IN_A_PROBE):
        stepped = {name: one.stepped(step) for name, one in coarse.items()}
        yield {**references, **stepped}


def score_probes(score: Score, samples: Sequence[ScoredSample]) -> str:
    """As a pin stores them: the source model's score, then its drops with rows swapped, then with noisy outputs."""
    clean = ScoredSet(score, "data")
    noisy = {scale: ScoredSet(score, "data") for scale in _SCORE_NOISE_SCALES}
    for label, references, values in samples:
        clean.add(label, references, references, values)
        read = references
        if isinstance(score.on, str):
            read = {score.on: references[score.on]}
        for scale, scored in noisy.items():
            scored.add(label, broken_outputs.with_noise(read, scale), references, values)

    broken = [broken_outputs.swapped_rows(clean.source, share, 0) for share in _SWAPPED_SHARES]
    broken += [scored.engine for scored in noisy.values()]
    source = clean.value_or_none(clean.source)
    probes = [math.nan if source is None else source]
    for rows in broken:
        value = clean.value_or_none(rows)
        if value is None or source is None:
            probes.append(math.inf)
        else:
            probes.append(clean.worse_by(value, source))
    return " ".join(f"{probe:.6g}" for probe in probes)
