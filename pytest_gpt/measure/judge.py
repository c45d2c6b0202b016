"""Judging a workload's outputs: each sample by the tolerances, and each whole set by the scores."""

from __future__ import annotations

from pytest_gpt.core import accuracy
from pytest_gpt.core.findings import AccuracySummary, ScoreResult
from pytest_gpt.core.metrics import Arrays
from pytest_gpt.core.score import ScoredSet
from pytest_gpt.data.samples import Sample
from pytest_gpt.measure.workload import Workload


class Judge:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._sets: dict[str, list[ScoredSet]] = {}
        self.summary = AccuracySummary()
        self.scores: list[tuple[ScoredSet, ScoreResult]] = []
        """Filled by `finish`."""

    def add(self, sample: Sample, outputs: Arrays, references: Arrays, inputs: Arrays) -> None:
        workload = self._workload
        findings = accuracy.judge(workload.rules, outputs, references, inputs)
        self.summary.add(sample.label, findings, sample.part)
        if workload.scores and outputs.keys() >= references.keys():
            values = workload.set_of(sample).values(sample)
            for scored in self._sets.setdefault(sample.part, [ScoredSet(one, sample.part) for one in workload.scores]):
                scored.add(sample.label, outputs, references, values)

    def fail(self, sample: Sample, subject: str, fault: str) -> None:
        self.summary.add(sample.label, [accuracy.failure(self._workload.rules, subject, fault)], sample.part)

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
        return self.summary
