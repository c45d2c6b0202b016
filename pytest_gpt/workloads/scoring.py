"""A workload's scores against its references: whether they can fail at all, and how a pin knows their functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.samples import Sample, is_repeat
from pytest_gpt.data.values import packed, unpacked
from pytest_gpt.limits.accuracy import broken_outputs, fingerprint, vacuity
from pytest_gpt.limits.accuracy.score import Score, ScoredSet, ScoreSpec, name_of, without_confidence
from pytest_gpt.limits.accuracy.tolerance import stored_name
from pytest_gpt.store.arrays import Archive
from pytest_gpt.workloads.judge import Judge
from pytest_gpt.workloads.references import References
from pytest_gpt.workloads.workload import Workload

_TRUTH = "truth/"
_PROBED_SAMPLES = 128
_PROBED_ELEMENTS = 1_000_000

Nonsense = Callable[[Sample, np.random.Generator], Arrays | None]
"""Gives a sample's outputs with an engine that returns nonsense, or None if that makes the run fail."""


def spec(score: Score) -> ScoreSpec:
    """The score as a pin stores it, but without probes."""
    on = stored_name(score.on)
    return ScoreSpec(
        name_of(score), on, score.truth, score.max_drop, score.limit, score.lower_is_better, "", score.confidence
    )


def refuse_vacuous(workload: Workload, references: References) -> None:
    """Refuse a score that a constant answer or random outputs would pass.

    Random outputs are tried only where the score sees an engine's own. A loop tries them inside its runs.
    """

    def nonsense(sample: Sample, rng: np.random.Generator) -> Arrays:
        return broken_outputs.like(references[sample], rng)

    samples = workload.data.items
    for score in workload.scores:
        scored = ScoredSet(score, "data")
        for sample in samples:
            outputs = references[sample]
            scored.add(sample.label, outputs, outputs, workload.data.values(sample), sample.rows)
        vacuity.refuse_vacuous_score(scored)
        if workload.judges_raw_outputs and passes_nonsense(workload, references, nonsense, partial(_OneScore, score)):
            raise Problem(
                f"the score {spec(score)} guards nothing: outputs of nonsense would pass it",
                "Make on= depend on the outputs. If the metric is an error or a loss, add lower_is_better=True.",
                details=[("tried", f"{samples[0].label} and {len(samples) - 1:,} more")],
            )


def passes_nonsense(
    workload: Workload, references: References, nonsense: Nonsense, new_judge: Callable[[], Judge | _OneScore]
) -> bool:
    """Whether all of `data` passes with nonsense, on each of a few tries. Most guards fail on the first samples."""
    for seed in range(broken_outputs.TRIES):
        rng = np.random.default_rng(seed)
        judge = new_judge()
        for sample in workload.data.items:
            outputs = nonsense(sample, rng)
            if outputs is None:
                return False
            judge.add(sample, outputs, references[sample], workload.data.values(sample))
            if judge.is_hopeless():
                return False
        if not judge.passes():
            return False
    return True


class _OneScore:
    """Judges by one score alone. A `Judge` would fail nonsense for other reasons, such as an infinity that it lacks."""

    def __init__(self, score: Score) -> None:
        self._scored = ScoredSet(without_confidence(score), "data")

    def add(self, sample: Sample, outputs: Arrays, references: Arrays, values: Arrays) -> None:
        self._scored.add(sample.label, outputs, references, values, sample.rows)

    def is_hopeless(self) -> bool:
        """Never: no model runs for these outputs, so the whole set is cheap."""
        return False

    def passes(self) -> bool:
        finding, _ = self._scored.judged()
        return finding.passed


def truths(workload: Workload) -> Iterator[tuple[str, Arrays]]:
    """Entries for the archive of references: the truth of the probed samples, so that new labels move no probe."""
    if not workload.scores:
        return
    names = [score.truth for score in workload.scores if score.truth]
    samples = {sample.key: sample for sample in workload.data.items if not is_repeat(sample.key)}
    for key in sorted(samples)[:_PROBED_SAMPLES]:
        values = workload.data.values(samples[key])
        yield _TRUTH + key, packed({name: values[name] for name in names}, key)


def probed_specs(workload: Workload, references: Archive | None) -> list[ScoreSpec]:
    """The scores as a pin stores them. They have no probes if a sample that these references probed is gone."""
    samples = []
    if references is not None and workload.scores:
        samples = _probed_samples(workload, references)
    if not samples:
        return [spec(score) for score in workload.scores]
    return [replace(spec(score), probes=fingerprint.score_probes(score, samples)) for score in workload.scores]


def _probed_samples(workload: Workload, references: Archive) -> list[fingerprint.ScoredSample]:
    """The samples whose truth is in the archive, up to a total size. None of them, unless all are still in `data`."""
    today = {sample.key: sample for sample in workload.data.items}
    keys = [key.removeprefix(_TRUTH) for key in references.entries if key.startswith(_TRUTH)]
    if not today.keys() >= set(keys):
        return []
    probed: list[fingerprint.ScoredSample] = []
    elements = 0
    for key in keys:
        outputs = references[key]
        values = {**workload.data.values(today[key]), **unpacked(references[_TRUTH + key])}
        probed.append((today[key].label, outputs, values))
        elements += sum(array.size for array in outputs.values())
        if elements > _PROBED_ELEMENTS:
            break
    return probed
