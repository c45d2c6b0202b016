"""Judging one sample's outputs against its references."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.plain_values import for_user, one_number
from pytest_gpt.core.problem import Problem, listing, nearest, reason, user_code
from pytest_gpt.limits.accuracy import metrics
from pytest_gpt.limits.accuracy.findings import Finding
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.tolerance import POOLED_METRICS

_Fault = tuple[str, str]
"""In words: a difference that no threshold forgives, and the element that shows it, if one does."""


@dataclass(frozen=True)
class RowAxis:
    """In a call that `Rows` made, what is judged row by row."""

    size: int = 1
    subjects: Collection[str] = ()
    """The outputs and `on=` functions whose first axis has the rows."""

    def is_in(self, subject: str, array: Array) -> bool:
        return self.size > 1 and subject in self.subjects and array.shape[:1] == (self.size,)


WHOLE_CALL = RowAxis()


def judge(
    rules: Sequence[Rule], outputs: Arrays, references: Arrays, inputs: Arrays, batch: RowAxis = WHOLE_CALL
) -> list[Finding]:
    """Every rule's findings on one sample. Names, shapes and finiteness come first, on every raw output."""
    for name, reference in references.items():
        fault = _raw_fault(rules, name, outputs.get(name), reference)
        if fault:
            own_rules = [rule for rule in rules if name in rule.outputs]
            row = _faulty_row(name, outputs.get(name), reference, batch)
            return [replace(failure(own_rules or rules, name, *fault), is_output=True, row=row)]
    findings: list[Finding] = []
    for rule in rules:
        findings += apply(rule, outputs, references, inputs, batch)
    return findings


def failure(rules: Sequence[Rule], subject: str, fault: str, element: str = "") -> Finding:
    """A finding that no threshold forgives, under the first rule. A guard that has only scores has no rules."""
    if not rules:
        return Finding(subject, "score", math.inf, 0.0, fault, element)
    return Finding(subject, rules[0].metric, math.inf, rules[0].tolerance.threshold, fault, element)


def apply(
    rule: Rule, outputs: Arrays, references: Arrays, inputs: Arrays, batch: RowAxis = WHOLE_CALL
) -> Iterator[Finding]:
    """One rule's findings: one for each output, or one for its `on` function."""
    view = rule.tolerance.on
    scores = _indexed_scores(rule, references, inputs)
    if view is None:
        for name in rule.outputs:
            yield from _compare_rows(rule, name, outputs[name], references[name], scores, batch)
        return
    ((name, reference),) = subjects(rule, references, inputs).items()
    try:
        with np.errstate(all="ignore"):
            output = np.asarray(view(_copies(outputs), _copies(inputs)))
    except Exception as error:
        # It has just worked on the reference, so the engine's outputs are at fault.
        yield failure([rule], name, f"raised {reason(error)}")
        return
    fault = _fault(name, output, reference)
    if fault:
        yield replace(failure([rule], name, *fault), row=_faulty_row(name, output, reference, batch))
    else:
        yield from _compare_rows(rule, name, output, reference, scores, batch)


def subjects(rule: Rule, references: Arrays, inputs: Arrays) -> dict[str, Array]:
    """What a rule judges in the references: its outputs, or the result of its `on` function."""
    view = rule.tolerance.on
    if view is None:
        return {name: references[name] for name in rule.outputs}
    name = f"{function_name(view)}()"
    with user_code(f"tolerance: on={name}"), np.errstate(all="ignore"):
        reference = np.asarray(view(_copies(references), _copies(inputs)))
    if reference.dtype == object and not all(isinstance(item, str) for item in reference.flat):
        raise Problem(f"tolerance: on={name} did not return an array", "Return one array of numbers.")
    if has_nan(reference):
        raise Problem(f"tolerance: on={name} gives NaN for the reference", "Make it return numbers for every sample.")
    return {name: reference}


def custom_loss(rule: Rule, output: Array, reference: Array) -> float:
    """The loss by the user's own metric. It may be NaN, or below 0 by rounding."""
    metric = rule.tolerance.metric
    assert callable(metric)
    with user_code(f"tolerance: the metric {rule.metric}()"), np.errstate(all="ignore"):
        returned: object = metric(output.copy(), reference.copy())
        loss = one_number(returned)
    if loss is None or loss < -1e-6:
        raise Problem(
            f"tolerance: the metric {rule.metric}() returned {' '.join(str(returned).split())[:60]}",
            "Return one number, a loss: 0 for a match, and more for a worse output.",
        )
    return loss


def has_nan(array: Array) -> bool:
    return metrics.is_continuous(array) and bool(np.isnan(array).any())


def _copies(arrays: Arrays) -> dict[str, Array]:
    """For a user's function, which may write to them."""
    return {name: for_user(value) for name, value in arrays.items()}


def _raw_fault(rules: Sequence[Rule], name: str, output: Array | None, reference: Array) -> _Fault | None:
    """An output that is judged only through `on=` or a score may change its shape, as a detector's boxes do."""
    if output is None:
        return "is missing", ""
    if output.shape == reference.shape or any(rule.judges_directly(name) for rule in rules):
        return _fault(name, output, reference)
    if has_nan(output):
        return "has NaN", ""
    return None


def _fault(name: str, output: Array, reference: Array) -> _Fault | None:
    """Another kind of value, another shape, or a NaN or an infinity that only one side has."""
    if _family(output) != _family(reference):
        return f"holds {output.dtype.name}, the reference {reference.dtype.name}", ""
    if output.shape != reference.shape:
        return f"has shape {output.shape}, the reference {reference.shape}", ""
    if metrics.is_exact(output) or metrics.is_exact(reference):
        return None
    if np.isfinite(output).all() and np.isfinite(reference).all():
        return None
    both_finite = np.isfinite(output) & np.isfinite(reference)
    broken = ((output != reference) & ~both_finite).reshape(-1)
    if not broken.any():
        return None
    index = int(broken.argmax())
    value = output.reshape(-1)[index]
    if np.isnan(value):
        what = "NaN"
    elif np.isinf(value):
        what = "an infinity"
    else:
        what = "a finite value"
    return f"has {what} where the reference has {_show(reference, index)}", _element(name, output, reference, index)


def _faulty_row(name: str, output: Array | None, reference: Array, batch: RowAxis) -> int | None:
    if output is None or output.shape != reference.shape or not batch.is_in(name, reference):
        return None
    return next(
        (row for row in range(batch.size) if _fault(name, output[row : row + 1], reference[row : row + 1])), None
    )


def _family(array: Array) -> str:
    if metrics.is_text(array):
        return "text"
    if array.dtype.kind == "c":
        return "complex"
    return "number"


def _indexed_scores(rule: Rule, references: Arrays, inputs: Arrays) -> Array | None:
    """For the metric `indices`: the array that they index. None for any other metric."""
    scores = rule.tolerance.scores
    if scores is None:
        return None
    if callable(scores):
        with user_code(f"tolerance: scores={function_name(scores)}()"):
            return np.asarray(scores(_copies(references), _copies(inputs)))
    known = {**inputs, **references}
    if scores not in known:
        raise Problem(f'tolerance: scores="{scores}" is no output or input of the model', nearest(scores, known))
    return known[scores]


def _compare_rows(
    rule: Rule, name: str, output: Array, reference: Array, scores: Array | None, batch: RowAxis
) -> Iterator[Finding]:
    """A finding for each row, or one for the whole call if it has no rows to judge."""
    sees_only_signs = rule.tolerance.metric == "cos" and reference.size == batch.size
    if sees_only_signs or not batch.is_in(name, reference) or (scores is not None and not batch.is_in(name, scores)):
        yield _compare(rule, name, output, reference, scores)
        return
    for row in range(batch.size):
        own = slice(row, row + 1)
        own_scores = None if scores is None else scores[own]
        yield replace(_compare(rule, name, output[own], reference[own], own_scores), row=row)


def _compare(rule: Rule, name: str, output: Array, reference: Array, scores: Array | None) -> Finding:
    """The rule's loss on two arrays of one shape."""
    tolerance = rule.tolerance
    match = Finding(name, rule.metric, 0.0, tolerance.threshold, is_output=tolerance.on is None, asked=rule.asked_share)
    if scores is not None:
        return _by_indices(match, output, reference, scores)
    if tolerance.metric in POOLED_METRICS:
        return _by_choices(match, output, reference, tolerance.k)
    return _by_elements(match, rule, output, reference)


def _by_elements(match: Finding, rule: Rule, output: Array, reference: Array) -> Finding:
    """The loss by a metric that compares elements, or by the user's own. `match` is the finding for equal arrays."""
    tolerance = rule.tolerance
    exact = metrics.is_exact(output) or metrics.is_exact(reference)
    gap = None
    if exact:
        differs = (output != reference).reshape(-1)
        index = int(differs.argmax()) if differs.any() else None
    else:
        if output.size <= metrics.BLOCK:  # A small one's distances are worth keeping for the loss.
            gap = metrics.distance(output, reference)
        index = metrics.farthest(output, reference, gap)
    if index is None:
        return match
    fault = ""
    if not isinstance(tolerance.metric, str):
        loss = custom_loss(rule, output, reference)
        if math.isnan(loss):
            loss = math.inf
            fault = f"has {rule.metric} loss NaN"
        loss = max(loss, 0.0)
    elif exact:
        loss = math.inf
        fault = f"must match exactly, and differs in {int(differs.sum())} of {differs.size} elements"
    else:
        loss = metrics.loss(tolerance.metric, output, reference, tolerance.atol or 0, tolerance.rtol or 0, gap)
    return replace(match, loss=loss, fault=fault, element=_element(match.name, output, reference, index))


def _by_indices(match: Finding, output: Array, reference: Array, scores: Array) -> Finding:
    """The share of rows whose indices pick other scores than the reference's do."""
    if not _are_indices(reference, scores):
        raise Problem(
            f"tolerance: {match.subject} is {reference.dtype.name} of shape {reference.shape}, which are not indices "
            f"into the last axis of scores of shape {scores.shape}",
            'Give "indices" to the output of indices alone, in a dict of tolerances by output name.',
        )
    if not reference.size:
        return match
    losses = metrics.indices(output, reference, scores)
    return replace(match, loss=float(losses.mean()), element=_worst_row(losses, output, reference, None))


def _are_indices(array: Array, scores: Array) -> bool:
    """Whether each of its rows could index that row of `scores`."""
    same_rows = array.ndim > 0 and scores.ndim == array.ndim and scores.shape[:-1] == array.shape[:-1]
    if not (same_rows and metrics.is_integer(array)):
        return False
    return not array.size or bool(array.max() < scores.shape[-1])


def _by_choices(match: Finding, output: Array, reference: Array, k: int | None) -> Finding:
    """The mean loss of the rows by `overlap` among the best `k`; without `k`, by `labels`."""
    if k:
        if metrics.is_exact(reference):
            raise Problem(f'tolerance: "overlap" ranks scores, and {match.subject} holds none', 'Use "labels" for it.')
        match = replace(match, metric=f"top-{k} overlap")
    if not reference.size:
        return replace(match, rows=0)
    if k:
        losses = metrics.overlap(output, reference, k)
    else:
        losses = metrics.labels(output, reference)
        if metrics.is_float(reference):
            k = 1  # Floats are scores, and a row's label is its best.
    element = _worst_row(losses, output, reference, k)
    return replace(match, loss=float(losses.mean()), element=element, rows=len(losses))


def _worst_row(losses: Array, output: Array, reference: Array, k: int | None) -> str:
    """In words, what each side chose in the row with the most loss. With `k`, rows are scores and choose their best."""
    if not losses.any():
        return ""
    row = int(losses.argmax())

    def choices(side: Array) -> str:
        chosen = side.reshape(len(losses), -1)[row]
        if k:
            chosen = metrics.best(chosen[None], k)[0]
        return listing([str(one) for one in chosen], 8)

    chooser = f"row {row}" if len(losses) > 1 else "it"
    return f"{chooser} chose {choices(output)}, the reference {choices(reference)}"


def _element(name: str, output: Array, reference: Array, index: int) -> str:
    """In words, the element at a flat index beside its reference."""
    if output.ndim:
        place = ", ".join(str(int(axis)) for axis in np.unravel_index(index, output.shape))
        name = f"{name}[{place}]"
    return f"{name} is {_show(output, index)}, reference {_show(reference, index)}"


def _show(array: Array, index: int) -> str:
    value = array.reshape(-1)[index]
    if metrics.is_text(array):
        return repr(str(value))
    if array.dtype.kind in "biuc":
        return str(value)
    return f"{float(value):.6g}"
