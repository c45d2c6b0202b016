"""A case put to a kernel, and what to tell a person if it fails."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_gpt.core.text import printable
from pytest_gpt.topk import devices
from pytest_gpt.topk.cases.build import build
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.plan import Case, plan
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness import probes, saved
from pytest_gpt.topk.harness.kernel import Kernel
from pytest_gpt.topk.harness.shrink import shrink
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.rules import WrongAnswer

_SHOWN_CELLS = 24
LOST = "The GPU is unusable for the rest of this process, so nothing more was run."


@dataclass(frozen=True)
class Failure:
    case: Case
    wrong: WrongAnswer


def inputs_for(case: Case, kernel: Kernel, suite: Suite) -> Inputs:
    hint = case.hint or ("stale" if "hint" in kernel.requires else None)
    return build(case, suite, hint if "hint" in kernel.takes else None)


def labelled(lines: Sequence[tuple[str, str]]) -> list[str]:
    return [printable(f"  {label:<7}  {text}") for label, text in lines]


def details(failure: Failure, kernel: Kernel, suite: Suite) -> list[tuple[str, str]]:
    """Shrink the case and save it."""
    case = failure.case
    inputs = inputs_for(case, kernel, suite)
    if smallest := shrink(case.probe, kernel, inputs, suite, failure.wrong):
        inputs, wrong = smallest
        lines = [("shrunk", f"to {inputs.rows} x {inputs.width}, k={inputs.k}: {wrong}"), *_listed(inputs)]
    elif devices.is_lost(suite.device):
        lines = []
    else:
        lines = [("shrunk", "no: it does not fail every time, so look for a race, or for state from earlier calls")]
    if suite.save_to is None:
        return lines
    try:
        path = saved.write(Path(suite.save_to), saved.Saved(case.name, case.probe, inputs, suite))
    except OSError as error:
        return [*lines, ("saved", f"no: {suite.save_to}: {error.strerror}. Give another folder as save_to=.")]
    return [*lines, ("again", f"pytest_gpt.replay_topk({kernel.name}, {path.as_posix()!r})")]


def _listed(inputs: Inputs) -> list[tuple[str, str]]:
    if inputs.scores.size > _SHOWN_CELLS:
        return []
    rows = [f"[{', '.join(arrays.show(bits, inputs.form) for bits in row)}]" for row in inputs.bits]
    others = [(name, str(array.tolist())) for name, array in inputs.arrays().items() if name != "scores"]
    return [("scores", " ".join(rows)), *others]


def nan_advice(failed: Sequence[Case], kernel: Kernel, suite: Suite) -> str | None:
    """The `nan=` that fits, if NaNs are all that is wrong."""

    def passes(case: Case, inputs: Inputs, nan: str) -> bool:
        if devices.is_lost(suite.device):
            return False
        try:
            probes.run(case.probe, kernel, inputs, replace(suite, rules=replace(suite.rules, nan=nan)))
        except WrongAnswer:
            return False
        return True

    for case in failed:
        inputs = inputs_for(case, kernel, suite)
        needs_nans = inputs.nans().any() and passes(case, inputs.without_nans(), "forbid")
        if not needs_nans or passes(case, inputs, suite.rules.nan):
            return None
    opposite = "smallest" if suite.rules.nan == "largest" else "largest"
    more = [case for case in plan(replace(suite, only=None)).cases if case.family == "nans"]
    cases = [case for case in dict.fromkeys([*failed, *more]) if not kernel.lacks(case.needs)]
    if all(passes(case, inputs_for(case, kernel, suite), opposite) for case in cases):
        return f'Only rows with NaN fail. The kernel ranks NaN the other way: nan="{opposite}" fits it.'
    return 'Only rows with NaN fail, under either ranking. If it never gets a NaN, nan="forbid" fits it.'
