"""`check_topk` and `replay_topk`: a whole suite in one call, and one saved case."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_gpt.core.problem import counted
from pytest_gpt.core.text import printable
from pytest_gpt.topk import devices
from pytest_gpt.topk.cases import plan
from pytest_gpt.topk.cases.plan import Case
from pytest_gpt.topk.cases.suite import Suite, declare
from pytest_gpt.topk.harness import experiments, failures, report, saved
from pytest_gpt.topk.harness.diagnosis import diagnose
from pytest_gpt.topk.harness.failures import Failure
from pytest_gpt.topk.harness.isolation import runner_for
from pytest_gpt.topk.harness.kernel import Kernel
from pytest_gpt.topk.harness.runner import Job, Runner

_CAUSES_SHRUNK = 4
_HOPELESS = 12
"""A kernel that crashes or hangs in this many cases, before it has survived one, gets no more."""


@dataclass(frozen=True)
class Checked:
    """What `check_topk` ran: the cases' names, their count by family, and what was left out, with the reason."""

    cases: list[str]
    families: dict[str, int]
    left_out: dict[str, str]

    def __str__(self) -> str:
        ran = f"{counted(len(self.cases), 'case')} passed: {', '.join(self.families)}"
        return "\n".join([ran, *report.left_out_lines(self.left_out)])


@dataclass
class Run:
    left_out: dict[str, str]
    ran: list[Case] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)


def check_topk(
    kernel: Callable[..., Any], *, k: int | Sequence[int], determinism: str | Sequence[str] = "set", **options: Any
) -> Checked:
    """Run `kernel(scores, k)` through the suite of hard inputs and the determinism probes.

    It returns indices, `(values, indices)` or a mask, and gets `lengths`, `starts`, `hint`, `out`, `ks` and
    `page_table` if it takes them. One AssertionError lists every cause of failure. The options:

    - the rules, as for `assert_topk`: relative, largest, ties, sorted, nan, zeros, masked, output
    - what the kernel takes: dtypes, device, min_width, max_width, width_multiple, max_rows, min_length, contiguous,
      alignment, index_dtype, page_size
    - the suite: scale, isolate, timeout, boundaries, repeats, seed, only, skip, save_to
    """
    __tracebackhide__ = True
    suite = declare({"k": k, "determinism": determinism, **options})
    subject = Kernel(kernel)
    cases, left_out = runnable(subject, suite)
    with started(subject, suite) as runner:
        run = run_cases(cases, runner, suite, left_out)
        if run.failed:
            lines = [*_report(run.failed, run.ran, runner, suite), "", *report.left_out_lines(run.left_out)]
            raise AssertionError("\n".join(lines))
    if not run.ran:
        raise ValueError(f"{subject.name} refused every case that only= left, so nothing was checked.")
    return Checked([case.name for case in run.ran], dict(Counter(case.family for case in run.ran)), run.left_out)


def replay_topk(kernel: Callable[..., Any], path: str | os.PathLike[str]) -> None:
    """Run a kernel on one case that `check_topk` saved, under the options that it failed with."""
    __tracebackhide__ = True
    subject, stored = Kernel(kernel), saved.read(Path(path))
    needs = [*stored.case.needs, *{"any_hint": ["hint"], "dirty_out": ["out"]}.get(stored.case.probe, [])]
    if stored.inputs:
        needs += [name for name in ("lengths", "starts", "ks") if name in stored.inputs.arrays()]
    if lacking := subject.lacks(tuple(needs)):
        raise ValueError(f"{path} needs a kernel that takes {lacking}, and {subject.name} does not.")
    with started(subject, stored.suite) as runner:
        outcome = runner.perform(Job(stored.case, stored.suite, stored.inputs))
    if outcome.wrong or outcome.declined:
        raise AssertionError(printable(f"{outcome.wrong or outcome.declined} (saved from {stored.name})"))


@contextmanager
def started(kernel: Kernel, suite: Suite) -> Iterator[Runner]:
    kernel.check_output(suite.rules.output)
    devices.using(suite.device)
    if suite.timeout is None:
        devices.require_alive(suite.device)
    with closing(runner_for(kernel, suite)) as runner:
        yield runner


def runnable(kernel: Kernel, suite: Suite) -> tuple[list[Case], dict[str, str]]:
    planned = plan.plan(suite)
    cases, left_out, unable = [], {}, {}
    for case in planned.cases:
        if why := plan.cannot_run(case, suite):
            unable[case.name if case.family == "serving" else case.family] = why
        elif lacking := kernel.lacks(case.needs):
            left_out[f"cases with {lacking}="] = "the kernel does not take it"
        elif failures.too_large(case, kernel, suite):
            left_out[f"{case.rows:,} x {case.width:,}"] = failures.TOO_LARGE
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


def run_cases(cases: Sequence[Case], runner: Runner, suite: Suite, left_out: dict[str, str]) -> Run:
    run = Run(dict(left_out))
    for count, case in enumerate(cases, 1):
        outcome = runner.perform(Job(case, suite))
        if outcome.declined:
            run.left_out[case.name] = "the kernel refused it, as it may"
            continue
        run.ran.append(case)
        if outcome.wrong:
            run.failed.append(Failure(case, outcome.wrong))
            hopeless = count == _HOPELESS == sum(failure.wrong.fatal for failure in run.failed)
            if (hopeless or not runner.can_go_on(suite)) and count < len(cases):
                why = "the kernel survived none so far" if hopeless else "the GPU was lost"
                run.left_out = {f"the last {counted(len(cases) - count, 'case')}": why} | run.left_out
                break
    return run


def _report(failed: list[Failure], ran: list[Case], runner: Runner, suite: Suite) -> list[str]:
    survived = len(ran) < _HOPELESS or sum(failure.wrong.fatal for failure in failed) < len(ran)
    diagnosis = diagnose(runner, suite, failed, ran, experiments.find_options(runner, suite) if survived else {})
    first = {failure.case: failure for failure in failed}
    faults, contracts = report.faults([first[fault.case] for fault in diagnosis.faults]), report.contracts(diagnosis)
    causes = [*faults, *contracts]
    names = ", ".join(cause.name for cause in causes)
    lines = [f"{runner.kernel.name} failed {len(failed)} of {len(ran)} top-k cases, in: {names}"]
    if options := {name: value for name, value in diagnosis.options.items() if name != "nan" or not diagnosis.hidden}:
        rest = (
            "That leaves faults that no option explains." if faults or diagnosis.hidden else "That explains them all."
        )
        lines += [f"If the kernel is meant to work so, pass {report.spelled(options)}. {rest}"] if contracts else []
    for place, cause in enumerate(causes):
        more = report.details(cause.example, runner, suite) if place < _CAUSES_SHRUNK else []
        lines += [*([""] if place <= _CAUSES_SHRUNK else []), *report.section(cause, more)]
    if len(causes) > _CAUSES_SHRUNK:
        lines += ["", f'To shrink and save a later one, name it: only="{causes[_CAUSES_SHRUNK].example.case.name}"']
    return lines if runner.can_go_on(suite) else [*lines, "", report.LOST]
