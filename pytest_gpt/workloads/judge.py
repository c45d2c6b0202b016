"""Judging a workload's outputs: each sample by the tolerances, and each whole set by the scores."""

from __future__ import annotations

from collections import defaultdict

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.data.samples import Sample
from pytest_gpt.limits.accuracy import judging
from pytest_gpt.limits.accuracy.findings import AccuracySummary, ScoreResult
from pytest_gpt.limits.accuracy.resemblance import Resemblance
from pytest_gpt.limits.accuracy.score import ScoredSet
from pytest_gpt.workloads.workload import Workload


class Judge:
    def __init__(self, workload: Workload, declared_only: bool = False) -> None:
        """Unless `declared_only`, an output that no rule reads must resemble its reference."""
        self._workload = workload
        self._declared_only = declared_only
        self._resemblances: dict[str, Resemblance] = defaultdict(
            lambda: Resemblance(workload.rules, workload.scores, workload.feeds_outputs_back)
        )
        self._sets: dict[str, list[ScoredSet]] = {}
        self.summary = AccuracySummary()
        self.scores: list[tuple[ScoredSet, ScoreResult]] = []
        """Filled by `finish`."""

    def add(self, sample: Sample, outputs: Arrays, references: Arrays, inputs: Arrays) -> None:
        workload = self._workload
        findings = judging.judge(workload.rules, outputs, references, inputs)
        self.summary.add(sample.label, findings, sample.part)
        if not outputs.keys() >= references.keys():
            return
        values = workload.set_of(sample).values(sample) if workload.scores else inputs
        for scored in self._sets.setdefault(sample.part, [ScoredSet(one, sample.part) for one in workload.scores]):
            scored.add(sample.label, outputs, references, values)
        resemblance = self._resemblances[sample.part]
        if not self._declared_only and resemblance.is_needed_for(references):
            resemblance.add(outputs, references, values)

    @property
    def unread(self) -> list[str]:
        """The outputs that no rule has read."""
        return sorted({name for resemblance in self._resemblances.values() for name in resemblance.unread})

    def fail(self, sample: Sample, subject: str, fault: str) -> None:
        self.summary.add(sample.label, [judging.failure(self._workload.rules, subject, fault)], sample.part)

    def scores_have_dropped(self) -> bool:
        """On the samples so far, by more than is allowed."""
        for scored in (scored for some in self._sets.values() for scored in some):
            source, engine = scored.value_or_none(scored.source), scored.value_or_none(scored.engine)
            if scored.fault or (source is not None and engine is None):
                return True
            if (
                source is not None
                and engine is not None
                and scored.worse_by(engine, source) > abs(scored.allowed_drop(source))
            ):
                return True
        return False

    def finish(self) -> AccuracySummary:
        """Only for sets that are whole: a part of one has no score."""
        for scored in (scored for some in self._sets.values() for scored in some):
            finding, result = scored.judged()
            self.summary.add_whole(scored.set, finding)
            self.scores += [(scored, result)] if result else []
        for part, resemblance in self._resemblances.items():
            for finding in resemblance.failures():
                self.summary.add_whole(part, finding)
        return self.summary
