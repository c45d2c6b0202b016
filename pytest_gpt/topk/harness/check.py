"""`check_topk` and `replay_topk`: a whole suite in one call, and one saved case."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_gpt.core.problem import counted
from pytest_gpt.core.text import printable
from pytest_gpt.topk import devices
from pytest_gpt.topk.cases import plan
from pytest_gpt.topk.cases.plan import Case
from pytest_gpt.topk.cases.suite import Suite, declare
from pytest_gpt.topk.harness import failures, probes, saved
from pytest_gpt.topk.harness.failures import Failure
from pytest_gpt.topk.harness.kernel import Kernel
from pytest_gpt.topk.oracle.rules import WrongAnswer

_FAMILIES_SHRUNK = 4


@dataclass(frozen=True)
class Checked:
    """What `check_topk` ran: the cases' names, their count by family, and what was left out, with the reason."""

    cases: list[str]
    families: dict[str, int]
    left_out: dict[str, str]

    def __str__(self) -> str:
        ran = f"{counted(len(self.cases), 'case')} passed: {', '.join(self.families)}"
        return "\n".join([ran, *left_out_lines(self.left_out)])


def left_out_lines(left_out: dict[str, str]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for what, why in left_out.items():
        by_reason.setdefault(why, []).append(what)
    return ["Left out:", *(f"  {', '.join(names)} ({why})" for why, names in by_reason.items())]


def check_topk(
    kernel: Callable[..., Any], *, k: int | Sequence[int], determinism: str | Sequence[str] = "set", **options: Any
) -> Checked:
    """Run `kernel(scores, k)` through the suite of hard inputs and the determinism probes.

    It returns indices or `(values, indices)`, and gets `lengths`, `starts`, `hint` and `out` if it takes them.
    One AssertionError lists every family that failed. The options:

    - the rules, as for `assert_topk`: relative, largest, ties, sorted, nan
    - what the kernel takes: dtypes, device, min_width, max_width, width_multiple, max_rows, contiguous, alignment,
      index_dtype
    - the suite: boundaries, repeats, seed, only, skip, save_to
    """
    __tracebackhide__ = True
    suite = declare({"k": k, "determinism": determinism, **options})
    subject = Kernel(kernel)
    cases, left_out = _runnable(subject, suite)
    with devices.using(suite.device):
        failed, ran = _run(cases, subject, suite)
        if failed:
            raise AssertionError("\n".join([*_report(failed, ran, subject, suite), "", *left_out_lines(left_out)]))
    return Checked([case.name for case in ran], dict(Counter(case.family for case in ran)), left_out)


def replay_topk(kernel: Callable[..., Any], path: str | os.PathLike[str]) -> None:
    """Run a kernel on one case that `check_topk` saved, under the options that it failed with."""
    __tracebackhide__ = True
    subject, case = Kernel(kernel), saved.read(Path(path))
    needs: list[str] = [name for name in ("lengths", "starts") if name in case.inputs.arrays()]
    needs += {"any_hint": ["hint"], "dirty_out": ["out"]}.get(case.probe, [])
    if lacking := subject.lacks(tuple(needs)):
        raise ValueError(f"{path} needs a kernel that takes {lacking}, and {subject.name} does not.")
    with devices.using(case.suite.device):
        try:
            probes.run(case.probe, subject, case.inputs, case.suite)
        except WrongAnswer as wrong:
            raise AssertionError(printable(f"{wrong} (saved from {case.name})")) from None


def _runnable(kernel: Kernel, suite: Suite) -> tuple[list[Case], dict[str, str]]:
    planned = plan.plan(suite)
    cases, left_out, unable = [], {}, {}
    for case in planned.cases:
        if why := plan.cannot_run(case, suite):
            unable[case.family] = why
        elif lacking := kernel.lacks(case.needs):
            left_out[f"cases with {lacking}="] = "the kernel does not take it"
        else:
            cases.append(case)
    for name in suite.only or ():
        if not any(name in (case.family, case.name) for case in cases):
            why = unable.get(name, "the kernel lacks an argument that it needs")
            raise ValueError(f"only: {name} cannot run, as {why}.")
    if not cases:
        raise ValueError("No case is left that this kernel can take, so nothing would be checked. Skip less.")
    if unable:
        reasons = "; ".join(f"{family} ({why})" for family, why in unable.items())
        warnings.warn(f"check_topk could not run: {reasons}. To accept that, pass skip={list(unable)}.", stacklevel=3)
    return cases, unable | left_out | planned.left_out


def _run(cases: list[Case], kernel: Kernel, suite: Suite) -> tuple[list[Failure], list[Case]]:
    failed, ran = [], []
    for case in cases:
        ran.append(case)
        try:
            probes.run(case.probe, kernel, failures.inputs_for(case, kernel, suite), suite)
        except WrongAnswer as wrong:
            # A new exception, since this one's traceback and context hold the case's arrays.
            failed.append(Failure(case, WrongAnswer(str(wrong), wrong.rule, wrong.row)))
            if devices.is_lost(suite.device):
                break
    return failed, ran


def _report(failed: list[Failure], ran: list[Case], kernel: Kernel, suite: Suite) -> list[str]:
    families: dict[str, list[Failure]] = {}
    for failure in failed:
        families.setdefault(failure.case.family, []).append(failure)
    lines = [f"{kernel.name} failed {len(failed)} of {len(ran)} top-k cases, in: {', '.join(families)}"]
    if advice := failures.nan_advice([failure.case for failure in failed], kernel, suite):
        lines.append(advice)
    totals = Counter(case.family for case in ran)
    for place, (family, members) in enumerate(families.items()):
        smallest = min(members, key=lambda failure: failure.case.rows * failure.case.width)
        title = f"{family}: {len(members)} of {totals[family]} cases, such as {smallest.case.name}"
        shown = [("wrong", str(smallest.wrong))]
        if place < _FAMILIES_SHRUNK:
            shown += failures.details(smallest, kernel, suite)
        lines += [*([""] if place <= _FAMILIES_SHRUNK else []), title, *failures.labelled(shown)]
    if len(families) > _FAMILIES_SHRUNK:
        lines += ["", f'To shrink and save a later one, name it: only="{list(families)[_FAMILIES_SHRUNK]}"']
    return [*lines, "", failures.LOST] if devices.is_lost(suite.device) else lines
