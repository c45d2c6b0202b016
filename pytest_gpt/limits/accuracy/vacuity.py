"""Whether a tolerance or a score can fail at all, found by trying it on broken outputs.

One that guards nothing is refused. One that misses only some kind of fault gets a warning.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.problem import Problem, counted, listing
from pytest_gpt.limits.accuracy import broken_outputs, judging, metrics
from pytest_gpt.limits.accuracy.broken_outputs import Decoy, FloatOutput
from pytest_gpt.limits.accuracy.findings import ScoreResult
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.score import ScoredSet, is_same_row, name_of, short_repr
from pytest_gpt.limits.accuracy.summary import AccuracySummary

EachSample = Callable[[], Iterable[tuple[Arrays, Arrays]]]
"""Gives each sample's inputs and references, anew on every call."""

_NEIGHBOURS = 8
_NEIGHBOUR_BYTES = 32 << 20
"""The two bound the memory for the other samples' outputs, from which a single row's decoys are made."""


def refuse_vacuous_tolerance(rules: Sequence[Rule], samples: EachSample) -> list[str]:
    """Refuse a rule that all-zero outputs pass on every sample. Return warnings for lesser cases."""
    warnings: list[str] = []
    all_blind: list[str] = []
    any_rule_catches = False
    for rule in rules:
        warnings += _sign_warnings(rule, rules, samples)
        catches, blind = _try_zeros(rule, samples)
        if blind and not catches:
            what = "the threshold or k" if rule.tolerance.k else "the threshold"
            raise Problem(
                f"the tolerance {rule.spec()} guards nothing: all-zero outputs would pass it on every sample",
                f"Lower {what}, or choose another metric.",
            )
        if blind:
            warnings.append(f"all zeros in {listing(blind)} would pass {rule.spec()}; give it a tolerance of its own")
        any_rule_catches |= catches
        all_blind += blind
    if not any_rule_catches:
        raise Problem(
            "the tolerance guards nothing: every reference is all zeros or empty, so all-zero outputs would pass",
            "Add samples on which the model has something to say.",
        )
    return [*warnings, *decoy_warnings(rules, samples, all_blind)]


def _sign_warnings(rule: Rule, rules: Sequence[Rule], samples: EachSample) -> list[str]:
    """Warn of an output that is one number and has only `cos`, since the cosine of two numbers is 1 or -1."""
    if rule.tolerance.metric != "cos":
        return []
    always_single: set[str] = set()
    for index, (inputs, references) in enumerate(samples()):
        subjects = judging.subjects(rule, references, inputs)
        single = {name for name, array in subjects.items() if array.size == 1 and not metrics.is_exact(array)}
        if index == 0:
            always_single = single
        always_single &= single
        if not always_single:
            return []
    for other in rules:
        if other.metric != "cos":
            always_single -= set(other.outputs)
    return [
        f'cos sees only the sign of "{name}", which is one number; judge it with lInf or l1'
        for name in sorted(always_single)
    ]


def _try_zeros(rule: Rule, samples: EachSample) -> tuple[bool, list[str]]:
    """Whether the rule fails zeros in any of its outputs, and the outputs in which it passes them."""
    one_by_one = [rule]
    if not rule.tolerance.on:
        one_by_one = [Rule(rule.tolerance, (name,)) for name in rule.outputs]
    catches = False
    blind = []
    for one in one_by_one:
        caught = _catches_zeros(one, samples)
        if caught:
            catches = True
        elif caught is not None:
            blind.append(one.outputs[0])
    return catches, blind


def _catches_zeros(rule: Rule, samples: EachSample) -> bool | None:
    """Whether all-zero outputs fail. None if zeros are the right answer throughout, which is no fault of the rule."""
    summary = AccuracySummary()
    for inputs, references in samples():
        zeros = broken_outputs.zeros(references)
        if all(np.array_equal(zeros[name], references[name]) for name in rule.outputs):
            continue
        try:
            summary.add("", list(judging.apply(rule, zeros, references, inputs)))
        except Problem:
            # A user's function that cannot digest zeros does not pass them, but it must digest the references.
            _apply_to_references(rule, references, inputs)
            return True
        if summary.failed:
            return True
    if not summary.seen:
        return None
    return not summary.passed


def _apply_to_references(rule: Rule, references: Arrays, inputs: Arrays) -> None:
    """Raise the Problem of a user's function that fails even on the references."""
    list(judging.apply(rule, references, references, inputs))
    # Judging calls no metric for equal arrays.
    for reference in judging.subjects(rule, references, inputs).values():
        if callable(rule.tolerance.metric):
            judging.custom_loss(rule, reference, reference)


def decoy_warnings(rules: Sequence[Rule], samples: EachSample, known_blind: Sequence[str] = ()) -> Iterator[str]:
    """For each float output, a warning of the first decoy that passes on every sample."""
    neighbours = _neighbours(samples)
    floats = [name for name, array in neighbours[0].items() if metrics.is_float(array) and name not in known_blind]
    for names in _broken_together(floats, rules):
        own_rules = [rule for rule in rules if rule.tolerance.on or set(names) & set(rule.outputs)]
        if not own_rules:
            continue
        only_order_counts = all(rule.tolerance.metric == "overlap" for rule in own_rules)
        for decoy in broken_outputs.DECOYS:
            if decoy.keeps_order and only_order_counts:
                continue
            if _passes(decoy, names, own_rules, samples, neighbours):
                limits = " and ".join(str(rule.spec()) for rule in own_rules)
                yield f"blind tolerance: {listing(names)} {decoy.description} would pass {limits}; {decoy.advice}"
                break


def _broken_together(names: Sequence[str], rules: Sequence[Rule]) -> list[list[str]]:
    """Each output that a rule judges directly is broken alone. An `on=` may read any of the rest, so they go as one."""
    groups = []
    rest = []
    for name in names:
        if any(rule.judges_directly(name) for rule in rules):
            groups.append([name])
        else:
            rest.append(name)
    if rest:
        groups.append(rest)
    return groups


def _passes(
    decoy: Decoy, names: Sequence[str], rules: Sequence[Rule], samples: EachSample, neighbours: list[Arrays]
) -> bool:
    """Whether the decoy differs from the reference on most samples, and passes on all of those."""
    summary = AccuracySummary()
    for index, (inputs, references) in enumerate(samples()):
        broken = {}
        for name in names:
            reference = references[name]
            if not reference.size:
                continue
            made = decoy.make(_float_output(name, index, inputs, references, neighbours))
            if made is not None and not np.allclose(made, reference.astype(made.dtype), rtol=1e-5, atol=0):
                broken[name] = made.astype(reference.dtype)
        if broken:
            try:
                summary.add("", judging.judge(rules, {**references, **broken}, references, inputs))
            except Problem:  # A user's function that cannot digest it does not pass it.
                return False
            if summary.failed:
                return False
        elif index >= _NEIGHBOURS and summary.seen < index / 2:
            return False  # It seldom applies, so the other samples are not worth reading.
    return summary.passed and summary.seen > index / 2


def _neighbours(samples: EachSample) -> list[Arrays]:
    """The references of the first few samples."""
    found = []
    size = 0
    for _, references in itertools.islice(samples(), _NEIGHBOURS):
        found.append(references)
        size += sum(array.nbytes for array in references.values())
        if size > _NEIGHBOUR_BYTES:
            break
    return found


def _float_output(name: str, index: int, inputs: Arrays, references: Arrays, neighbours: list[Arrays]) -> FloatOutput:
    """One output of the sample with this index, in at least 32 bits, with what it can be compared to."""
    array = references[name]
    dtype = np.float64 if array.dtype == np.float64 else np.float32
    input_rows = next((len(given) for given in inputs.values() if getattr(given, "ndim", 0)), None)
    output = FloatOutput(array.astype(dtype, copy=False), input_rows, [])
    if output.is_batch:
        return output
    most = max(1, _NEIGHBOUR_BYTES // max(1, array.nbytes))
    others: list[Array] = []
    for at, neighbour in enumerate(neighbours):
        other = neighbour[name]
        if at != index and other.ndim == array.ndim and other.size and len(others) < most:
            others.append(_resized(other, array.shape).astype(dtype, copy=False))
    return replace(output, others=others)


def _resized(array: Array, shape: tuple[int, ...]) -> Array:
    """Cut or repeated along each axis."""
    for axis, size in enumerate(shape):
        if array.shape[axis] != size:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array


def refuse_vacuous_score(scored: ScoredSet) -> None:
    """Refuse a score that a constant answer would meet."""
    source = scored.source_value()
    name = name_of(scored.score)
    if not scored.source:
        raise Problem(f"the score {name} guards nothing: it has no rows", "Add samples on which the model answers.")
    answers = broken_outputs.constant_answers(scored.source, scored.truth)
    passing = []
    for answer in answers:
        value = scored.value_or_none([answer] * len(scored.source))
        if value is not None and scored.passes(value, source):
            passing.append((answer, value))
    if not passing:
        return
    # That a low constant loss passes says nothing. That every constant does, still does.
    if len(passing) < len(answers) and _rows_are_losses(scored, source):
        return
    answer, value = passing[0]
    steps = ["Tighten max_drop or limit, choose a metric that weighs rare answers, or use more varied samples."]
    if not scored.score.lower_is_better and scored.worse_by(value, source) < 0:
        steps.insert(0, "If the metric is an error or a loss, add lower_is_better=True.")
    raise Problem(
        f"the score {name} guards nothing: the constant answer {short_repr(answer, 40)} would score "
        f"{value:.4g} and pass; the source model has {source:.4g}",
        *steps,
        details=[("samples", f"{scored.samples[0][0]} and {len(scored.samples) - 1:,} more")],
    )


def _rows_are_losses(scored: ScoredSet, source: float) -> bool:
    """Whether the rows are losses already, as for a perplexity, and not answers: then their order does not matter."""
    reordered = scored.value_or_none(broken_outputs.swapped_rows(scored.source, 1.0, 0))
    if reordered is None or not math.isclose(reordered, source):
        return False
    # Nor does the order of answers matter, if the truth is the same for all.
    return not all(is_same_row(row, scored.truth[0]) for row in scored.truth)


def too_few_rows(scored: ScoredSet, result: ScoreResult) -> str | None:
    """A warning, if chance alone could hide a drop of the allowed size."""
    if scored.score.confidence or result.low is None or result.high is None:
        return None
    allowed = scored.allowed_drop(result.source)
    doubt = (result.high - result.low) / 2
    if doubt <= allowed or allowed <= 0:
        return None
    return (
        f"thin data: {counted(result.rows, 'row')} of the {result.set} are too few to show a drop of {allowed:.3g} "
        f"in {result.name}, since chance moves it by {doubt:.2g}; add samples"
    )
