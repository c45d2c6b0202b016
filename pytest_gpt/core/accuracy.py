"""Judging outputs against references, sample by sample."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from pytest_gpt.core import metrics
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.metrics import Array, Arrays
from pytest_gpt.core.problem import Problem, reason, user_code
from pytest_gpt.core.rules import Rule

_RANKED = 10


@dataclass(frozen=True)
class Finding:
    """One rule's loss on one output of one sample. A `fault` is a difference that no threshold forgives."""

    subject: str
    metric: str
    loss: float
    limit: float
    fault: str = ""
    element: str = ""

    @property
    def name(self) -> str:
        return self.subject.removeprefix('output "').removesuffix('"')

    @property
    def passed(self) -> bool:
        return self.loss == 0 or self.loss < self.limit

    @property
    def share(self) -> float:
        """The loss as a share of the limit, which makes different rules comparable."""
        return self.loss / self.limit if self.limit else math.inf if self.loss else 0.0

    def __str__(self) -> str:
        return f"{self.subject} {self.fault or f'has {self.metric} loss {self.loss:.3g}, limit {self.limit:g}'}"


@dataclass
class Tally:
    """The worst finding over the samples seen so far."""

    worst: Finding | None = None
    sample: str = ""
    seen: int = 0
    failed: int = 0
    losses: dict[str, float] = field(default_factory=dict)
    """The worst loss of each output or view, under the first rule that judges it."""
    ranking: list[tuple[str, Finding]] = field(default_factory=list)
    """The worst few samples, each with its worst finding."""

    def add(self, sample: str, findings: Sequence[Finding]) -> None:
        self.seen += 1
        self.failed += not all(finding.passed for finding in findings)
        for name, loss in {finding.name: finding.loss for finding in reversed(findings)}.items():
            self.losses[name] = max(loss, self.losses.get(name, 0.0))
        self.ranking.append((sample, max(findings, key=_badness)))
        self.ranking = sorted(self.ranking, key=lambda entry: _badness(entry[1]), reverse=True)[:_RANKED]
        self.sample, self.worst = self.ranking[0]

    @property
    def passed(self) -> bool:
        return self.seen > 0 and self.failed == 0

    def details(self) -> list[tuple[str, str]]:
        verb = "is" if self.failed == 1 else "are"
        lines = [("worst", f"{self.sample}; {self.failed} of {self.seen} samples {verb} over the limit")]
        return [*lines, ("element", self.worst.element)] if self.worst and self.worst.element else lines


def _badness(finding: Finding) -> tuple[float, float]:
    return finding.share, finding.loss


def judge(rules: Sequence[Rule], outputs: Arrays, references: Arrays, inputs: Arrays) -> list[Finding]:
    """Every rule's findings on one sample. Names, shapes and finiteness come first, on every raw output."""
    for name, reference in references.items():
        fault = _fault(name, outputs[name], reference) if name in outputs else ("is missing", "")
        if fault:
            rule = next((rule for rule in rules if name in rule.outputs), rules[0])
            return [Finding(f'output "{name}"', rule.metric, math.inf, rule.tolerance.threshold, *fault)]
    return [finding for rule in rules for finding in apply(rule, outputs, references, inputs)]


def apply(rule: Rule, outputs: Arrays, references: Arrays, inputs: Arrays) -> Iterator[Finding]:
    """One rule's findings: one per output, or one for its `on` function."""
    view = rule.tolerance.on
    if view is None:
        for name in rule.outputs:
            yield _compare(rule, f'output "{name}"', name, outputs[name], references[name])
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
        yield _compare(rule, name, name, output, reference)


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
    return {name: array.copy() for name, array in arrays.items()}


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


def _compare(rule: Rule, subject: str, name: str, output: Array, reference: Array) -> Finding:
    t = rule.tolerance
    exact = metrics.is_exact(output) or metrics.is_exact(reference)
    gap = (output != reference).reshape(-1) if exact else metrics.distance(output, reference)
    if not gap.any():
        return Finding(subject, rule.metric, 0.0, t.threshold)
    element = _element(name, output, reference, int(gap.argmax()) * output.size // gap.size)
    if not isinstance(t.metric, str):
        loss = custom_loss(rule, output, reference)
        if math.isnan(loss):
            return Finding(subject, rule.metric, math.inf, t.threshold, f"has {rule.metric} loss NaN", element)
        return Finding(subject, rule.metric, max(loss, 0.0), t.threshold, element=element)
    if exact:
        fault = f"must match exactly, and differs in {int(gap.sum())} of {gap.size} elements"
        return Finding(subject, rule.metric, math.inf, t.threshold, fault, element)
    loss = metrics.loss(t.metric, output, reference, t.atol or 0, t.rtol or 0)
    return Finding(subject, rule.metric, loss, t.threshold, element=element)


def _element(name: str, output: Array, reference: Array, index: int) -> str:
    place = ", ".join(str(int(axis)) for axis in np.unravel_index(index, output.shape)) if output.ndim else ""
    return f"{name}{f'[{place}]' if place else ''} is {_show(output, index)}, reference {_show(reference, index)}"


def _show(array: Array, index: int) -> str:
    value = array.reshape(-1)[index]
    if _family(array) == "text":
        return repr(str(value))
    return str(value) if array.dtype.kind in "biuc" else f"{float(value):.6g}"
