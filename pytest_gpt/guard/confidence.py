"""Refusing a `share=` or a `confidence=` that the samples could not show for any engine."""

from __future__ import annotations

import math
from collections.abc import Callable

from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.limits.accuracy import bounds, broken_outputs, judging
from pytest_gpt.limits.accuracy.findings import ScoreResult
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.score import ScoredSet
from pytest_gpt.limits.accuracy.summary import AccuracySummary
from pytest_gpt.search.strategy import Strategy
from pytest_gpt.workloads.judge import Judge
from pytest_gpt.workloads.references import References
from pytest_gpt.workloads.workload import Workload

_ADD_A_HOLDOUT = "Add holdout=0.3, or other samples as holdout=."


def require_a_holdout(workload: Workload, make_strategy: Callable[[], Strategy]) -> None:
    """What can be told before any model has run."""
    share = max((rule.tolerance.share or 0 for rule in workload.rules), default=0)
    if share:
        _require_count(workload, share)
    if workload.holdout or not any(score.confidence for score in workload.scores):
        return
    # Of many routes, one would pass on `data` by chance. One route beside the default is no such choice.
    strategy = make_strategy()
    routes, _ = strategy.plan()
    if strategy.adaptive or len(routes) > 2:
        raise Problem("confidence= needs samples that the search does not choose its route by", _ADD_A_HOLDOUT)


def _require_count(workload: Workload, share: float) -> None:
    needed = bounds.fewest_samples(share)
    if workload.holdout is None:
        noun = workload.data.source.noun
        raise Problem(f"share={share:g} needs a holdout of {counted(needed, noun)}, and there is none", _ADD_A_HOLDOUT)
    count, noun = workload.holdout.source.count, workload.holdout.source.noun
    if count < needed:
        in_all = round(needed * (count + workload.data.source.count) / count)
        advice = f"Hold more {noun}s out, lower the share, or give about {in_all:,} in all, split as they are now."
        raise _too_few(count, noun, share, advice)


def require_enough(workload: Workload, references: References) -> None:
    """The source model itself must pass."""
    if workload.estimates_only or not workload.states_confidence:
        return
    repeats = workload.repeats_in_holdout()
    if repeats:
        raise Problem(
            f"{repeats[0].label} has the inputs of another sample, so the holdout would show more than it holds",
            f"Remove the {counted(len(repeats), 'repeat')}.",
        )
    judge, samples = Judge(workload, declared_only=True), workload.sets[-1]
    for sample in samples.items:
        outputs = references[sample]
        judge.add(sample, outputs, outputs, workload.inputs(sample))
    for found in judge.finish().shares.values():
        if len(found.losses) < bounds.fewest_samples(found.share):
            advice = "What is judged does not plainly have the rows on its first axis. Give Rows batch=1, or add rows."
            raise _too_few(len(found.losses), found.noun, found.share, advice)
    for scored, result in judge.scores:
        _require_enough_for_a_score(scored, result)
    for rule in workload.rules:
        if rule.tolerance.share and _passes_zeros(rule, workload, references):
            raise Problem(
                f"the tolerance {rule.spec()} guards nothing: all-zero outputs would pass it",
                "Raise the share, lower the threshold, or choose another metric.",
            )


def _passes_zeros(rule: Rule, workload: Workload, references: References) -> bool:
    summary = AccuracySummary()
    may_miss = (1 - (rule.tolerance.share or 1)) * workload.data.source.count
    for sample in workload.data.items:
        expected = references[sample]
        try:
            findings = judging.apply(
                rule, broken_outputs.zeros(expected), expected, workload.inputs(sample), workload.row_axis(sample)
            )
            summary.add(sample.label, list(findings), rows=sample.row_labels)
        except Problem:  # A function that cannot digest zeros does not pass them.
            return False
        if summary.failed or any(one.misses > may_miss for one in summary.shares.values()):
            return False
    return summary.passed


def _too_few(count: int, noun: str, share: float, advice: str) -> Problem:
    return Problem(
        f"the holdout has {counted(count, noun)}, and share={share:g} needs {bounds.fewest_samples(share):,}",
        advice,
        details=[("shows", f"{bounds.as_percent(bounds.share_shown(count, 0))} at best, with 95% confidence")],
    )


def _require_enough_for_a_score(scored: ScoredSet, result: ScoreResult) -> None:
    allowed = scored.allowed_drop(result.source)
    if result.bound is None or allowed <= 0 or result.bound <= allowed:
        return
    needed = math.ceil(result.rows * result.bound / allowed)
    raise Problem(
        f"the {result.set} has {counted(result.rows, 'row')}, and showing a drop of at most {allowed:.3g} in "
        f"{result.name} with confidence={scored.score.confidence:g} needs {needed:,}",
        "Add rows, or allow a greater drop. An engine that changes some answers needs more rows than that.",
    )
