"""A guard's scores against its references: whether they can fail at all, and how a pin knows their functions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.samples import is_repeat
from pytest_gpt.data.values import packed, unpacked
from pytest_gpt.limits.accuracy import fingerprint, random_outputs, score_checks
from pytest_gpt.limits.accuracy.score import Score, ScoredSet, ScoreSpec, name_of
from pytest_gpt.store.arrays import Archive
from pytest_gpt.workloads.one_call import OneCall
from pytest_gpt.workloads.references import References
from pytest_gpt.workloads.workload import Workload

_TRUTH = "truth/"
_PROBED_SAMPLES, _PROBED_ELEMENTS = 128, 1_000_000
_NOISE = (0.1, 1.0, 10.0)


def spec(score: Score) -> ScoreSpec:
    on = f"{function_name(score.on)}()" if callable(score.on) else score.on
    return ScoreSpec(name_of(score), on, score.truth, score.max_drop, score.limit, score.lower_is_better)


def refuse_vacuous(workload: Workload, references: References) -> None:
    for score in workload.scores:
        scored = ScoredSet(score, "data")
        for sample in workload.data.items:
            outputs = references[sample]
            scored.add(sample.label, outputs, outputs, workload.data.values(sample))
        score_checks.refuse_vacuous(scored)
        # A loop's outputs are not its engines', so its source pass tries nonsense itself.
        tries = range(random_outputs.TRIES) if isinstance(workload, OneCall) else ()
        if tries and all(_passes_nonsense(score, workload, references, seed) for seed in tries):
            raise Problem(
                f"the score {spec(score)} guards nothing: outputs of nonsense would pass it",
                "Make on= depend on the outputs. If the metric is an error or a loss, add lower_is_better=True.",
                details=[("tried", f"{workload.data.items[0].label} and {len(workload.data.items) - 1:,} more")],
            )


def _passes_nonsense(score: Score, workload: Workload, references: References, seed: int) -> bool:
    rng, scored = np.random.default_rng(seed), ScoredSet(score, "data")
    for sample in workload.data.items:
        outputs = references[sample]
        scored.add(sample.label, random_outputs.like(outputs, rng), outputs, workload.data.values(sample))
    return scored.judged()[0].passed


def truths(workload: Workload) -> Iterator[tuple[str, Arrays]]:
    """For the archive of references: the truth of the samples that are probed, so that new labels move no probe."""
    samples = {sample.key: sample for sample in workload.data.items if workload.scores and not is_repeat(sample.key)}
    for key in sorted(samples)[:_PROBED_SAMPLES]:
        values = workload.data.values(samples[key])
        yield _TRUTH + key, packed({one.truth: values[one.truth] for one in workload.scores if one.truth}, key)


def probed_specs(workload: Workload, references: Archive | None) -> list[ScoreSpec]:
    """Without probes, if one of the samples is gone."""
    samples = {sample.key: sample for sample in workload.data.items}
    keys = [key.removeprefix(_TRUTH) for key in references.entries if key.startswith(_TRUTH)] if references else []
    if references is None or not workload.scores or not keys or not samples.keys() >= set(keys):
        return list(map(spec, workload.scores))
    rows, elements = [], 0
    for key in keys:
        values = {**workload.data.values(samples[key]), **unpacked(references[_TRUTH + key])}
        rows.append((samples[key].label, references[key], values))
        if (elements := elements + sum(array.size for array in rows[-1][1].values())) > _PROBED_ELEMENTS:
            break

    def probes_of(score: Score) -> Iterator[float]:
        sets = {scale: ScoredSet(score, "data") for scale in (0, *_NOISE)}
        for label, outputs, values in rows:
            read = outputs if callable(score.on) else {score.on: outputs[score.on]}
            for scale, scored in sets.items():
                scored.add(label, fingerprint.with_noise(read, scale) if scale else outputs, outputs, values)
        yield from score_checks.probes(sets.pop(0), list(sets.values()))

    def probed(score: Score) -> ScoreSpec:
        return replace(spec(score), probes=" ".join(f"{x:.6g}" for x in probes_of(score)))

    return list(map(probed, workload.scores))
