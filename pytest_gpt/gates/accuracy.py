"""Every sample's outputs, against the references, and each set's scores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pytest_gpt.core.advice import Action, Step, Term
from pytest_gpt.core.problem import listing
from pytest_gpt.core.verdicts import GateName, Origin, Status, Verdict
from pytest_gpt.data.samples import Samples
from pytest_gpt.gates.gate import Candidate, Incumbent
from pytest_gpt.limits.accuracy.findings import AccuracySummary
from pytest_gpt.limits.accuracy.flat_columns import FlatColumns
from pytest_gpt.limits.accuracy.vacuity import too_few_rows
from pytest_gpt.limits.figures import Figures, GateResult, SampleLoss
from pytest_gpt.measure.bench import Bench
from pytest_gpt.workloads.references import References

SAFE_SHARE = 0.9
"""An engine that uses more of its tolerance may miss it on unseen samples."""


@dataclass(frozen=True)
class AccuracyGate:
    references: References
    sets: Sequence[Samples]
    reported: bool = True
    """Whether the scores' intervals are worth their time."""
    needs_room: bool = False
    """Whether the worst loss that more samples would show must be within the limit too."""

    def check(self, bench: Bench, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        flat = FlatColumns()
        judge = bench.accuracy(candidate.engine, self.references, self.sets, flat)
        summary, warnings, scores = judge.summary, flat.warnings(), []
        pinned = incumbent.pin.scores if incumbent and candidate.origin is Origin.PINNED else []
        for scored, found in judge.scores if self.reported else ():
            # A pin's interval still holds where nothing else differs, and drawing it again can take seconds.
            known = [old for old in pinned if replace(old, low=None, high=None) == found]
            low, high = (known[0].low, known[0].high) if known else scored.interval() or (None, None)
            scores.append(replace(found, low=low, high=high))
            warnings += filter(None, [too_few_rows(scored, scores[-1])])
        if summary.passed and summary.worst and (share := summary.worst.share) > SAFE_SHARE:
            warnings.append(
                f"this engine takes {share:.0%} of its tolerance, so other inputs or another device may miss it"
            )
        if judge.unread:
            warnings.append(
                f"no rule reads {listing(judge.unread)}, which need only resemble the references; "
                "if that is too little, add a tolerance"
            )
        result = result_of(summary)
        if self.needs_room and summary.passed and summary.projected > 1:
            message = f"too little room is left for other samples: {summary.worst}"
            result = replace(result, status=Status.FAILED, verdict=Verdict.INACCURATE, message=message)
        yield replace(result, figures=replace(result.figures, scores=scores), warnings=tuple(warnings))


def result_of(summary: AccuracySummary) -> GateResult:
    worst = summary.worst
    assert worst is not None
    figures = Figures(
        metric=worst.metric,
        loss=worst.loss,
        threshold=worst.limit,
        losses=dict(summary.losses),
        worst_samples=[
            SampleLoss(sample, f.subject, f.metric, f.loss, f.limit, f.element) for sample, f in summary.ranking
        ],
    )
    if summary.passed:
        message = f"loss / limit is {worst.loss:.3g} / {worst.limit:g} {worst.metric}"
        return GateResult(GateName.ACCURACY, Status.PASSED, message, figures)
    advice = Step("Look for an accurate route:", Action.SEARCH), Step(f"Add {Term.UPDATE} to pin it.", Action.THEN_PIN)
    return GateResult(
        GateName.ACCURACY, Status.FAILED, str(worst), figures, Verdict.INACCURATE, tuple(summary.details()), advice
    )
