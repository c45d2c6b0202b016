"""Judging a workload's outputs: each sample by the tolerances, and each whole set by the scores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.data.samples import Sample
from pytest_gpt.limits.accuracy import judging
from pytest_gpt.limits.accuracy.findings import ScoreResult
from pytest_gpt.limits.accuracy.resemblance import Resemblance
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.score import ScoredSet
from pytest_gpt.limits.accuracy.summary import AccuracySummary
from pytest_gpt.limits.accuracy.tolerance import Tolerance
from pytest_gpt.worker.client import Loaded
from pytest_gpt.workloads.workload import RunFailed, Workload

_SAMPLES_TO_GIVE_UP = 8
_COARSE = Tolerance("kl", 1)
"""For a guard that has no tolerance on its logits. 4-bit weights stay well below it, and a lost mask does not."""


class Judge:
    """Takes an engine's outputs sample by sample, and sums up how accurate they are."""

    def __init__(self, workload: Workload, declared_only: bool = False, estimates_only: bool = False) -> None:
        """Unless `declared_only`, an output that no rule reads must resemble its reference.

        Unless `estimates_only`, the last set must show each `share=` and `confidence=`.
        """
        self._deciding = ""
        if not (estimates_only or workload.estimates_only):
            self._deciding = "holdout" if workload.holdout else "data"
        self._workload = workload
        self._declared_only = declared_only
        self._choices = self._equal_choices = 0
        # What a free run gives may differ from its first token on. The logits vouch for it.
        freely_run = set(workload.outputs) - {workload.next_token_logits} if workload.next_token_logits else set()
        self._resemblances: dict[str, Resemblance] = defaultdict(
            lambda: Resemblance(workload.rules, workload.scores, workload.feeds_outputs_back, freely_run)
        )
        self._sets: dict[str, list[ScoredSet]] = {}
        """Each score's rows, for "data" and for "holdout"."""
        self.summary = AccuracySummary(self._deciding)
        self.scores: list[tuple[ScoredSet, ScoreResult]] = []
        """Filled by `finish`."""

    def add(self, sample: Sample, outputs: Arrays, references: Arrays, inputs: Arrays) -> None:
        workload = self._workload
        workload.judge(self.summary, sample, outputs, references, inputs)
        if not outputs.keys() >= references.keys():
            return
        if workload.next_token_logits:
            self._count_choices(outputs[workload.next_token_logits], references[workload.next_token_logits])
        values = inputs
        if workload.scores:  # They need the sample's labels too.
            values = workload.set_of(sample).values(sample)
        if sample.split not in self._sets:
            self._sets[sample.split] = [ScoredSet(score, sample.split) for score in workload.scores]
        for scored in self._sets[sample.split]:
            scored.add(sample.label, outputs, references, values, sample.rows, workload.batch(sample).rows)
        resemblance = self._resemblances[sample.split]
        if not self._declared_only and resemblance.is_needed_for(references):
            resemblance.add(outputs, references, values)

    def _count_choices(self, logits: Array, reference: Array) -> None:
        self._choices += len(reference)
        if logits.shape == reference.shape:
            self._equal_choices += int((logits.argmax(-1) == reference.argmax(-1)).sum())

    @property
    def equal_first_choices(self) -> float | None:
        """The share of the steps at which the engine's likeliest token is the source model's."""
        return self._equal_choices / self._choices if self._choices else None

    @property
    def unread(self) -> list[str]:
        """The outputs that no rule has read."""
        names: set[str] = set()
        for resemblance in self._resemblances.values():
            names.update(resemblance.unread)
        return sorted(names)

    def fail(self, sample: Sample, subject: str, fault: str) -> None:
        """Count a sample that gave no outputs."""
        self.summary.add(sample.label, [judging.failure(self._workload.rules, subject, fault)], sample.split)

    def scores_have_dropped(self) -> bool:
        """Whether any score has dropped by more than is allowed, on the samples so far."""
        return any(scored.has_dropped() for scored in self._scored_sets())

    def is_hopeless(self) -> bool:
        """Whether more samples are not worth running: one has failed, or the scores have dropped on the first few."""
        if self.summary.failed:
            return True
        return self.summary.seen == _SAMPLES_TO_GIVE_UP and self.scores_have_dropped()

    def passes(self) -> bool:
        """Finish, and say whether everything passed."""
        return self.finish().passed

    def finish(self) -> AccuracySummary:
        """Add the findings on whole sets. Call it once, after the last sample: a part of a set has no score."""
        for scored in self._scored_sets():
            finding, result = scored.judged(scored.set == self._deciding)
            self.summary.add_whole(scored.set, finding)
            if result:
                self.scores.append((scored, result))
        for part, resemblance in self._resemblances.items():
            for finding in resemblance.failures():
                self.summary.add_whole(part, finding)
        return self.summary

    def _scored_sets(self) -> Iterator[ScoredSet]:
        for sets in self._sets.values():
            yield from sets


def first_failed_challenge(workload: Workload, loaded: Loaded) -> AccuracySummary | None:
    """Those that pass are left out of every figure, which is about the user's own samples."""
    name = workload.next_token_logits
    rules = [Rule(rule.tolerance, (name,)) for rule in workload.rules if rule.judges_directly(name)]
    rules = rules or [Rule(_COARSE, (name,))]
    summary = AccuracySummary()
    try:
        for label, logits, expected in workload.challenges(loaded):
            summary = AccuracySummary()
            summary.add(label, judging.judge(rules, {name: logits}, {name: expected}, {}), label)
            if not summary.passed:
                return summary
    except RunFailed as fault:
        summary.add("a text made of the samples", [judging.failure(rules, "with this engine,", str(fault))])
        return summary
    return None
