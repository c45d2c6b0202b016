"""`tolerance=`: every sample's outputs against the references, and each set's scores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_gpt.core.advice import Action, Placeholder, Step
from pytest_gpt.core.problem import counted, listing
from pytest_gpt.core.schema import UNLESS_EMPTY
from pytest_gpt.core.verdicts import Origin, Status, Verdict
from pytest_gpt.limits.accuracy import bounds
from pytest_gpt.limits.accuracy.findings import ScoreResult
from pytest_gpt.limits.accuracy.score import ScoredSet, ScoreSpec
from pytest_gpt.limits.accuracy.summary import AccuracySummary
from pytest_gpt.limits.accuracy.tolerance import RuleSpec
from pytest_gpt.limits.accuracy.vacuity import too_few_rows
from pytest_gpt.limits.bench import Candidate, Contender, Incumbent, Instruments, Judgement
from pytest_gpt.limits.figures import Figures, GateResult, Reading, SampleLoss
from pytest_gpt.limits.limit import Changed, Limit, Scope

ACCURACY = "accuracy"
HOLDOUT, HOLDOUT_SHOWS = "holdout", "holdout_shows"
SAFE_SHARE = 0.9
"""An engine that uses more of its tolerance may miss it on unseen samples."""
_ADVICE = (
    Step("Look for an accurate route:", Action.SEARCH),
    Step(f"Add {Placeholder.UPDATE} to pin it.", Action.THEN_PIN),
)


@dataclass(frozen=True)
class AccuracyLimit(Limit):
    label = "tolerance"
    gates = (ACCURACY,)
    stale_on = "tolerance"
    needs_scope = True

    tolerance: list[RuleSpec]
    scores: list[ScoreSpec] = field(default_factory=list, metadata=UNLESS_EMPTY)
    probed: list[str] = field(default_factory=list)
    """The keys of the samples that the rules' `probes` are of."""

    def __post_init__(self) -> None:
        if not (self.tolerance or self.scores):
            raise ValueError('"matched.tolerance" is empty')
        for rule in self.tolerance:
            if rule.probes is not None and not list(map(float, rule.probes.split())):
                raise ValueError('"probes" is empty')

    @classmethod
    def declared(cls, keywords: Mapping[str, object], scope: Scope) -> AccuracyLimit:
        """The workload has read the keyword, since it says which keys of a sample are labels."""
        return cls(scope.rules, scope.scores)

    def __str__(self) -> str:
        return " and ".join(map(str, (*self.tolerance, *self.scores)))

    @property
    def has_function(self) -> bool:
        return bool(self.scores) or any(rule.has_function for rule in self.tolerance)

    @property
    def is_probed(self) -> bool:
        return any(rule.probes for rule in self.tolerance) or any(score.probes for score in self.scores)

    def unprobed(self) -> AccuracyLimit:
        """For a comparison in which nothing is known of what the user's functions do."""
        rules = [rule.unprobed() for rule in self.tolerance]
        return AccuracyLimit(rules, [replace(score, probes="") for score in self.scores])

    def differs_from(self, pinned: AccuracyLimit) -> bool:
        """The order of the rules and the names of their functions make no difference."""
        return not (self._is_among(pinned) and pinned._is_among(self))

    def _is_among(self, other: AccuracyLimit) -> bool:
        rules = all(any(map(rule.is_equal_to, other.tolerance)) for rule in self.tolerance)
        return rules and all(any(map(score.is_equal_to, other.scores)) for score in self.scores)

    def hidden_change(self, pinned: AccuracyLimit) -> Changed | None:
        if self._as_declared() == pinned._as_declared():
            return Changed(f"tolerance {self} gives other losses")
        return None

    def _as_declared(self) -> list[RuleSpec | ScoreSpec]:
        return [*map(_as_declared, self.tolerance), *map(_as_declared, self.scores)]

    def weakenings(self, pinned: AccuracyLimit) -> list[str]:
        found = []
        for rule in pinned.tolerance:
            covered = {name for now in self.tolerance if now.is_as_strict_as(rule) for name in now.outputs}
            if covered.issuperset(rule.outputs):
                continue
            if _as_declared(rule) in self._as_declared():
                found.append(f"the tolerance {rule} gives lower losses than it did for the same errors")
            else:
                found.append(f"the tolerance was {rule}, and is now {self}")
        for score in pinned.scores:
            if any(now.is_as_strict_as(score) for now in self.scores):
                continue
            if _as_declared(score) in self._as_declared():
                found.append(f"the score {score} drops less than it did for the same errors")
            else:
                found.append(f"the score was {score}, and is now {' and '.join(map(str, self.scores)) or 'gone'}")
        return found

    def admit(self, bench: Instruments, contender: Contender) -> Iterator[GateResult]:
        """The search has judged `data` itself, unless another machine did."""
        if bench.has_challenges:
            yield from _challenged(bench, contender.candidate)
        if contender.waits_for_holdout or not (bench.has_holdout or contender.judged_elsewhere):
            return
        summary = bench.judge(contender.candidate.engine, holdout_only=not contender.judged_elsewhere).summary
        result = result_of(summary)
        if contender.needs_room and summary.passed and summary.projected > 1:
            message = f"too little room is left for other samples: {summary.worst}"
            result = replace(result, status=Status.FAILED, verdict=Verdict.INACCURATE, message=message)
        yield result

    def check(self, bench: Instruments, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        judgement = bench.judge(candidate.engine)
        summary, warnings = judgement.summary, list(judgement.warnings)
        pinned_scores: Sequence[ScoreResult] = ()
        if incumbent and candidate.origin is Origin.PINNED:
            pinned_scores = incumbent.scores
        scores = []
        for scored, found in judgement.scores:
            scores.append(_with_interval(found, scored, pinned_scores))
            thin = too_few_rows(scored, scores[-1])
            if thin:
                warnings.append(thin)
        is_guessed = not summary.shares and not any(score.confidence for score in self.scores)
        if is_guessed and summary.passed and summary.worst and summary.worst.share > SAFE_SHARE:
            warnings.append(
                f"this engine takes {summary.worst.share:.0%} of its tolerance, "
                "so other inputs or another device may miss it"
            )
        if judgement.unread:
            warnings.append(
                f"no rule reads {listing(judgement.unread)}, which need only resemble the references; "
                "if that is too little, add a tolerance"
            )
        result = result_of(summary)
        readings, share = list(_what_the_holdout_shows(judgement)), judgement.equal_first_choices
        if share is not None:
            text = f"{share:.1%} of the likeliest tokens are the source model's"
            readings.append(Reading("choices", text, {"equal_first_choices": share}, place=0))
        figures = replace(result.figures, scores=scores, readings=readings)
        yield replace(result, figures=figures, warnings=tuple(warnings))
        if bench.has_challenges:
            yield from _challenged(bench, candidate)

    @classmethod
    def readings(cls, figures: Figures) -> Iterator[Reading]:
        for one in figures.scores:
            name = f"{one.name}, {one.set}"
            numbers = {f"score[{name}]": one.score, f"source_score[{name}]": one.source}
            yield Reading("score", str(one), {**numbers}, place=0)


def _what_the_holdout_shows(judgement: Judgement) -> Iterator[Reading]:
    """The least share that it shows for any tolerance."""
    summary = judgement.summary
    found = []
    for one in summary.shares.values():
        if one.part == "holdout":
            _, worst = one.worst[0]
            found.append((len(one.losses), one.misses, one.noun, f"the {worst.metric} tolerance of {worst.limit:g}"))
    distinct = summary.judged_alone["holdout"] - judgement.repeats_in_holdout
    if distinct > 0:
        found.append((distinct, 0, summary.noun, "the tolerance"))
    if not (found and summary.passed):
        return
    count, misses, noun, limit = min(found, key=lambda one: bounds.share_shown(one[0], one[1]))
    share = bounds.share_shown(count, misses)
    missed = f"with {misses:,} over the limit" if misses else "without a miss"
    text = (
        f"{counted(count, noun)} {missed} show{'s' * (count == 1)}, with 95% confidence, "
        f"that {bounds.as_percent(share)} of such inputs are within {limit}"
    )
    yield Reading(HOLDOUT, text, {HOLDOUT_SHOWS: share}, place=0)


def _challenged(bench: Instruments, candidate: Candidate) -> Iterator[GateResult]:
    failure = bench.failed_challenge(candidate.engine)
    if failure:
        yield result_of(failure)


def result_of(summary: AccuracySummary) -> GateResult:
    worst = summary.worst
    assert worst is not None
    figures = Figures(
        metric=worst.metric,
        loss=worst.loss,
        threshold=worst.limit,
        losses=dict(summary.losses),
        worst_samples=[
            SampleLoss(sample, one.subject, one.metric, one.loss, one.limit, one.element)
            for sample, one in summary.ranking
        ],
    )
    if summary.passed:
        message = f"loss / limit is {worst.loss:.3g} / {worst.limit:g} {worst.metric}"
        return GateResult(ACCURACY, Status.PASSED, message, figures)
    return GateResult(
        ACCURACY, Status.FAILED, str(worst), figures, Verdict.INACCURATE, tuple(summary.details()), _ADVICE
    )


def _as_declared(spec: RuleSpec | ScoreSpec) -> RuleSpec | ScoreSpec:
    """What the user wrote, without what its functions were seen to do."""
    return replace(spec, probes="")


def _with_interval(found: ScoreResult, scored: ScoredSet, pinned: Sequence[ScoreResult]) -> ScoreResult:
    """A pin's interval still holds where nothing else differs, and drawing it again can take seconds."""
    for old in pinned:
        if old.low != old.high and replace(old, low=None, high=None) == found:
            return old
    low, high = scored.interval() or (None, None)
    return replace(found, low=low, high=high)
