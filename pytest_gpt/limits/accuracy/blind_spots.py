"""What a tolerance fails to see: outputs that it lets be zero, or broken in another plain way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.limits.accuracy import decoys, judging, metrics
from pytest_gpt.limits.accuracy.findings import AccuracySummary
from pytest_gpt.limits.accuracy.rules import Rule


def refuse_vacuous_tolerance(
    rules: Sequence[Rule], samples: Callable[[], Iterable[tuple[Arrays, Arrays]]]
) -> list[str]:
    """Refuse a rule that all-zero outputs pass on every `(inputs, references)`. Return warnings for lesser cases."""
    warnings = []
    bites = False
    unseen: list[str] = []
    for rule in rules:
        warnings += _signs_only(rule, rules, samples())
        parts = [rule] if rule.tolerance.on else [Rule(rule.tolerance, (name,)) for name in rule.outputs]
        caught = [_catches_zeros(part, samples()) for part in parts]
        blind = [part.outputs[0] for part, result in zip(parts, caught, strict=True) if result is False]
        if blind and not any(caught):
            raise Problem(
                f"the tolerance {rule.spec()} guards nothing: all-zero outputs would pass it on every sample",
                f"Lower the threshold{' or k' if rule.tolerance.k else ''}, or choose another metric.",
            )
        if blind:
            warnings.append(f"all zeros in {listing(blind)} would pass {rule.spec()}; give it a tolerance of its own")
        bites = bites or any(caught)
        unseen += blind
    if not bites:
        raise Problem(
            "the tolerance guards nothing: every reference is all zeros or empty, so all-zero outputs would pass",
            "Add samples on which the model has something to say.",
        )
    return [*warnings, *decoys.warnings(rules, samples, unseen)]


def _signs_only(rule: Rule, rules: Sequence[Rule], samples: Iterable[tuple[Arrays, Arrays]]) -> list[str]:
    """The cosine of two single numbers is 1 or -1."""
    if rule.tolerance.metric != "cos":
        return []
    single: set[str] | None = None
    for inputs, references in samples:
        found = {name for name, a in judging.subjects(rule, references, inputs).items() if _is_one_number(a)}
        single = found if single is None else single & found
        if not single:
            return []
    names = sorted((single or set()) - {name for other in rules if other.metric != "cos" for name in other.outputs})
    return [f'cos sees only the sign of "{name}", which is one number; judge it with lInf or l1' for name in names]


def _is_one_number(array: Array) -> bool:
    return array.size == 1 and not metrics.is_exact(array)


def _catches_zeros(rule: Rule, samples: Iterable[tuple[Arrays, Arrays]]) -> bool | None:
    """None if zeros are the right answer throughout, which is no fault of the rule."""
    summary = AccuracySummary()
    for inputs, references in samples:
        zeros = {name: np.full_like(a, "" if a.dtype.kind in "OSU" else 0) for name, a in references.items()}
        if all(np.array_equal(zeros[name], references[name]) for name in rule.outputs):
            continue
        try:
            summary.add("", list(judging.apply(rule, zeros, references, inputs)))
        except Problem:
            # A user's function that cannot digest zeros does not pass them, but it must digest the references.
            list(judging.apply(rule, references, references, inputs))
            for reference in judging.subjects(rule, references, inputs).values():
                if callable(rule.tolerance.metric):
                    judging.custom_loss(rule, reference, reference)
            return True
        if summary.failed:
            return True
    return not summary.passed if summary.seen else None
