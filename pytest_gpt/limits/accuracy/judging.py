"""Judging outputs against references, sample by sample."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.plain_values import for_user
from pytest_gpt.core.problem import Problem, listing, nearest, reason, user_code
from pytest_gpt.limits.accuracy import metrics, task_metrics
from pytest_gpt.limits.accuracy.findings import Finding
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.tolerance import POOLED_METRICS


def judge(rules: Sequence[Rule], outputs: Arrays, references: Arrays, inputs: Arrays) -> list[Finding]:
    """Every rule's findings on one sample. Names, shapes and finiteness come first, on every raw output.

    An output that is judged only through `on=` or a score may change its shape, as a detector's boxes do.
    """
    for name, reference in references.items():
        output = outputs.get(name)
        if output is None:
            fault: tuple[str, str] | None = "is missing", ""
        elif output.shape != reference.shape and all(rule.tolerance.on or name not in rule.outputs for rule in rules):
            fault = ("has NaN", "") if has_nan(output) else None
        else:
            fault = _fault(name, output, reference)
        if fault:
            return [failure([rule for rule in rules if name in rule.outputs] or rules, f'output "{name}"', *fault)]
    return [finding for rule in rules for finding in apply(rule, outputs, references, inputs)]


def failure(rules: Sequence[Rule], subject: str, fault: str, element: str = "") -> Finding:
    """What no threshold forgives. A guard that has only scores has no rules."""
    metric, limit = (rules[0].metric, rules[0].tolerance.threshold) if rules else ("score", 0.0)
    return Finding(subject, metric, math.inf, limit, fault, element)


def apply(rule: Rule, outputs: Arrays, references: Arrays, inputs: Arrays) -> Iterator[Finding]:
    """One rule's findings: one per output, or one for its `on` function."""
    view = rule.tolerance.on
    scores = _scores(rule, references, inputs)
    if view is None:
        for name in rule.outputs:
            yield _compare(rule, f'output "{name}"', name, outputs[name], references[name], scores)
        return
    ((name, reference),) = subjects(rule, references, inputs).items()
    try:
        with np.errstate(all="ignore"):
            output = np.asarray(view(_copies(outputs), _copies(inputs)))
    except Exception as error:
        # It has just worked on the reference, so the engine's outputs are at fault.
        yield Finding(name, rule.metric, math.inf, rule.tolerance.threshold, f"raised {reason(error)}")
        return
    fault = _fault(name, output, reference)
    if fault:
        yield Finding(name, rule.metric, math.inf, rule.tolerance.threshold, *fault)
    else:
        yield _compare(rule, name, name, output, reference, scores)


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
    metric = rule.tolerance.metric
    assert callable(metric)
    with user_code(f"tolerance: the metric {rule.metric}()"), np.errstate(all="ignore"):
        loss: object = metric(output.copy(), reference.copy())
        if hasattr(loss, "__float__") and math.prod(getattr(loss, "shape", ())) == 1:
            value = float(loss.item() if hasattr(loss, "item") else loss)
            if not value < -1e-6:
                return value
    raise Problem(
        f"tolerance: the metric {rule.metric}() returned {' '.join(str(loss).split())[:60]}",
        "Return one number, a loss: 0 for a match, and more for a worse output.",
    )


def has_nan(array: Array) -> bool:
    return not metrics.is_exact(array) and array.dtype.kind not in "iu" and bool(np.isnan(array).any())


def _copies(arrays: Arrays) -> dict[str, Array]:
    """What a `run=` takes and returns is more than arrays."""
    return {name: for_user(value) for name, value in arrays.items()}


def _fault(name: str, output: Array, reference: Array) -> tuple[str, str] | None:
    if _family(output) != _family(reference):
        return f"holds {output.dtype.name}, the reference {reference.dtype.name}", ""
    if output.shape != reference.shape:
        return f"has shape {output.shape}, the reference {reference.shape}", ""
    if metrics.is_exact(output) or metrics.is_exact(reference):
        return None
    if np.isfinite(output).all() and np.isfinite(reference).all():
        return None
    broken = ((output != reference) & ~(np.isfinite(output) & np.isfinite(reference))).reshape(-1)
    if not broken.any():
        return None
    index = int(broken.argmax())
    value = output.reshape(-1)[index]
    what = "NaN" if np.isnan(value) else "an infinity" if np.isinf(value) else "a finite value"
    return f"has {what} where the reference has {_show(reference, index)}", _element(name, output, reference, index)


def _family(array: Array) -> str:
    return "text" if array.dtype.kind in "OSU" else "complex" if array.dtype.kind == "c" else "number"


def _scores(rule: Rule, references: Arrays, inputs: Arrays) -> Array | None:
    scores = rule.tolerance.scores
    if callable(scores):
        with user_code(f"tolerance: scores={function_name(scores)}()"):
            return np.asarray(scores(_copies(references), _copies(inputs)))
    known = {**inputs, **references}
    if scores is not None and scores not in known:
        raise Problem(f'tolerance: scores="{scores}" is no output or input of the model', nearest(scores, known))
    return None if scores is None else known[scores]


def _by_task(rule: Rule, subject: str, output: Array, reference: Array, scores: Array | None) -> Finding:
    t = rule.tolerance
    if scores is not None:
        fits = reference.ndim and scores.shape[:-1] == reference.shape[:-1] and scores.ndim == reference.ndim
        if reference.dtype.kind not in "iu" or not fits or (reference.size and reference.max() >= scores.shape[-1]):
            raise Problem(
                f"tolerance: {subject} is {reference.dtype.name} of shape {reference.shape}, which are not indices "
                f"into the last axis of scores of shape {scores.shape}",
                'Give "indices" to the output of indices alone, in a dict of tolerances by output name.',
            )
    elif t.k and metrics.is_exact(reference):
        raise Problem(f'tolerance: "overlap" ranks scores, and {subject} holds none', 'Use "labels" for it.')
    if not reference.size:
        rows = np.zeros(0)
    elif scores is not None:
        rows = task_metrics.indices(output, reference, scores)
    else:
        rows = task_metrics.overlap(output, reference, t.k) if t.k else task_metrics.labels(output, reference)
    element = ""
    if rows.any():
        row = int(rows.argmax())
        ours, theirs = (side.reshape(len(rows), -1)[row] for side in (output, reference))
        if scores is None and (t.k or "float" in reference.dtype.name):
            ours, theirs = (task_metrics.best(side[None], t.k or 1)[0] for side in (ours, theirs))
        element = (
            f"row {row} chose {listing(list(map(str, ours)), 8)}, the reference {listing(list(map(str, theirs)), 8)}"
        )
    metric = f"top-{t.k} overlap" if t.k else rule.metric
    loss = float(rows.mean()) if rows.size else 0.0
    return Finding(subject, metric, loss, t.threshold, element=element, rows=None if scores is not None else len(rows))


def _compare(rule: Rule, subject: str, name: str, output: Array, reference: Array, scores: Array | None) -> Finding:
    t = rule.tolerance
    if t.metric in POOLED_METRICS or scores is not None:
        return _by_task(rule, subject, output, reference, scores)
    exact = metrics.is_exact(output) or metrics.is_exact(reference)
    if exact:
        differs = (output != reference).reshape(-1)
        index = int(differs.argmax()) if differs.any() else None
    else:
        gap = metrics.distance(output, reference) if output.size <= metrics.BLOCK else None
        index = metrics.farthest(output, reference, gap)
    if index is None:
        return Finding(subject, rule.metric, 0.0, t.threshold)
    element = _element(name, output, reference, index)
    if not isinstance(t.metric, str):
        loss = custom_loss(rule, output, reference)
        if math.isnan(loss):
            return Finding(subject, rule.metric, math.inf, t.threshold, f"has {rule.metric} loss NaN", element)
        return Finding(subject, rule.metric, max(loss, 0.0), t.threshold, element=element)
    if exact:
        fault = f"must match exactly, and differs in {int(differs.sum())} of {differs.size} elements"
        return Finding(subject, rule.metric, math.inf, t.threshold, fault, element)
    loss = metrics.loss(t.metric, output, reference, t.atol or 0, t.rtol or 0, gap)
    return Finding(subject, rule.metric, loss, t.threshold, element=element)


def _element(name: str, output: Array, reference: Array, index: int) -> str:
    place = ", ".join(str(int(axis)) for axis in np.unravel_index(index, output.shape)) if output.ndim else ""
    return f"{name}{f'[{place}]' if place else ''} is {_show(output, index)}, reference {_show(reference, index)}"


def _show(array: Array, index: int) -> str:
    value = array.reshape(-1)[index]
    if _family(array) == "text":
        return repr(str(value))
    return str(value) if array.dtype.kind in "biuc" else f"{float(value):.6g}"
