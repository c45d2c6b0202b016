"""What to tell a person about failures: each cause once, with a small case to replay."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_gpt.core.problem import counted, listing
from pytest_gpt.core.text import printable
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness import failures, saved
from pytest_gpt.topk.harness.diagnosis import HOME, Diagnosis
from pytest_gpt.topk.harness.failures import Failure
from pytest_gpt.topk.harness.runner import Runner
from pytest_gpt.topk.harness.shrink import FATAL_SECONDS, shrink
from pytest_gpt.topk.oracle import arrays

_SHOWN_CELLS = 24
LOST = (
    "The GPU is unusable for the rest of this process. With isolate=True the other cases run too, and "
    "infer_topk_options tells whether an option such as alignment= explains the crash."
)
_FINDINGS = {
    "output": "The kernel returns the other kind of answer",
    "largest": "The kernel chooses from the other end",
    "relative": "The kernel counts indices from the other origin",
    "alignment": "The kernel needs aligned rows",
    "contiguous": "The kernel does not follow every stride",
    "width_multiple": "The kernel takes only some widths",
    "min_width": "The kernel refuses narrow rows",
    "max_width": "The kernel refuses wide rows",
    "max_rows": "The kernel refuses large batches",
    "ties": "The kernel treats ties at the cutoff another way",
    "sorted": "The kernel's answer is not in that order",
    "zeros": "The kernel ranks +0 and -0 another way",
    "masked": "The kernel leaves the slots of masked scores at -1",
    "determinism": "The answers are valid, but they are not always the same",
    "nan": "The kernel ranks NaN the other way",
    "nan=safe": "The kernel gives NaN no fixed rank, but its indices stay distinct and in range",
    "nan=forbid": "The kernel refuses NaN",
}
UNSAFE = 'Rows with NaN fail even nan="safe", and a server can meet a NaN. nan="forbid" only hides this fault.'
_NOTES = {
    "refused": "The kernel raised an error, and gave no wrong answer. If it need not take this, declare its limits.",
    "hang": "If the kernel is only slow, or compiles in its first call, raise timeout=.",
    "other_k": 'If the kernel takes only the k that you gave, let it raise for others, or pass skip="other_k".',
}


@dataclass(frozen=True)
class Cause:
    """`name` is an option, a family, or: crash, hang, refused."""

    name: str
    failures: list[Failure]
    note: str | None = None

    @property
    def example(self) -> Failure:
        """The smallest, and if there is a choice, of the family that shows it best and without a probe."""

        def rank(failure: Failure) -> tuple[bool, bool, int]:
            case = failure.case
            plain = case.probe in ("once", "alone")
            return case.family != HOME.get(self.name, self.name), not plain, case.rows * case.width

        return min(self.failures, key=rank)


def spelled(options: Mapping[str, Any]) -> str:
    """As keyword arguments."""

    def source(value: Any) -> str:
        if isinstance(value, tuple | list):
            return source(value[0]) if len(value) == 1 else f"[{', '.join(map(source, value))}]"
        if isinstance(value, float) and math.isinf(value):
            return f'float("{value}")'
        return json.dumps(value) if isinstance(value, str) else repr(value)

    return ", ".join(f"{name}={source(value)}" for name, value in options.items())


def advice(option: str, diagnosis: Diagnosis) -> str:
    value = diagnosis.options[option]
    if option == "nan" and diagnosis.hidden:
        return UNSAFE
    return f"{_FINDINGS.get(f'{option}={value}', _FINDINGS[option])}: {spelled({option: value})} fits it."


def contracts(diagnosis: Diagnosis) -> list[Cause]:
    return [Cause(option, members, advice(option, diagnosis)) for option, members in diagnosis.explained.items()]


def faults(failed: Sequence[Failure]) -> list[Cause]:
    """By family. A probe is not blamed for what its first, plain call did, if another family shows the same."""

    def is_incidental(failure: Failure) -> bool:
        case = failure.case
        return case.family == "other_k" or (case.probe not in ("once", "alone") and failure.wrong.probe is None)

    def name(failure: Failure) -> str:
        rule = failure.wrong.rule
        if rule in ("crash", "hang", "refused") and failure.case.family != "other_k":
            return rule
        return "repeat" if failure.wrong.probe == "repeat" else failure.case.family

    shown_by = {failure.wrong.rule: name(failure) for failure in reversed(failed) if not is_incidental(failure)}
    groups: dict[str, list[Failure]] = {}
    for failure in failed:
        own = name(failure)
        groups.setdefault(shown_by.get(failure.wrong.rule, own) if is_incidental(failure) else own, []).append(failure)
    return [Cause(name, members, _NOTES.get(name)) for name, members in groups.items()]


def labelled(lines: Sequence[tuple[str, str]]) -> list[str]:
    return [printable(f"  {label:<7}  {text}") for label, text in lines]


def section(cause: Cause, more: Sequence[tuple[str, str]] = ()) -> list[str]:
    example = cause.example
    lines = [("wrong", str(example.wrong)), *([("cause", cause.note)] if cause.note else [])]
    if example.wrong.fatal and (others := [one.case.name for one in cause.failures if one is not example]):
        lines.append(("also", listing(others)))
    return [
        f"{cause.name}: {counted(len(cause.failures), 'case')}, such as {example.case.name}",
        *labelled([*lines, *more]),
    ]


def details(failure: Failure, runner: Runner, suite: Suite, may_shrink: bool = True) -> list[tuple[str, str]]:
    """Shrink the case and save it."""
    inputs, lines = failures.inputs_for(failure.case, runner.kernel, suite), []
    if failure.wrong.rule == "hang" and (suite.timeout or 0) > FATAL_SECONDS / 2:
        lines = [("shrunk", "no: every step would wait for the timeout. Give a shorter one to shrink it")]
    elif may_shrink and (smallest := shrink(failure, runner, inputs, suite)):
        inputs, wrong = smallest
        lines = [("shrunk", f"to {inputs.rows} x {inputs.width}, k={inputs.k}: {wrong}"), *_listed(inputs)]
    elif may_shrink and runner.can_go_on(suite):
        lines = [("shrunk", "no: it does not fail every time, so look for a race, or for state from earlier calls")]
    if suite.save_to is None:
        return lines
    try:
        path = saved.write(Path(suite.save_to), failure.case, inputs, suite)
    except OSError as error:
        return [*lines, ("saved", f"no: {suite.save_to}: {error.strerror}. Give another folder as save_to=.")]
    return [*lines, ("again", f"pytest_gpt.replay_topk({runner.kernel.name}, {path.as_posix()!r})")]


def _listed(inputs: Inputs) -> list[tuple[str, str]]:
    if inputs.rows * inputs.width > _SHOWN_CELLS:
        return []
    inputs = inputs.dense()
    rows = [f"[{', '.join(arrays.show(bits, inputs.form) for bits in row)}]" for row in inputs.bits]
    others = [(name, str(array.tolist())) for name, array in inputs.arrays().items() if name != "scores"]
    return [("scores", " ".join(rows)), *others]


def left_out_lines(left_out: dict[str, str]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for what, why in left_out.items():
        by_reason.setdefault(why, []).append(what)
    return ["Left out:", *(f"  {', '.join(names)} ({why})" for why, names in by_reason.items())]
