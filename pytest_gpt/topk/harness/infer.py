"""`infer_topk_options`: start from the strictest promises, and give up each one that the kernel breaks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_gpt.core.problem import counted
from pytest_gpt.core.text import printable
from pytest_gpt.topk import devices
from pytest_gpt.topk.cases import plan
from pytest_gpt.topk.cases.plan import Case
from pytest_gpt.topk.cases.suite import Suite, declare
from pytest_gpt.topk.harness import check, experiments, report
from pytest_gpt.topk.harness.diagnosis import diagnose
from pytest_gpt.topk.harness.failures import Failure
from pytest_gpt.topk.harness.kernel import Kernel
from pytest_gpt.topk.oracle.arrays import FORMATS

_ALWAYS_SHOWN = ("relative", "ties", "sorted", "nan", "zeros", "determinism", "contiguous", "alignment")
_TELLING = ("normal", "plateau", "constant", "zeros", "infinities", "nans", "repeat")
"""These families settle most options, so they run first."""
_ONLY_LOOSER = {"determinism", "sorted", "masked"}
"""What passed before such a change passes after it."""


@dataclass(frozen=True)
class Inferred:
    """`options` are for `check_topk`, and include those that were given. `faults` has a line for each fault."""

    options: dict[str, Any]
    faults: list[str]
    _text: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._text


def infer_topk_options(kernel: Callable[..., Any], *, k: int | Sequence[int], **known: Any) -> Inferred:
    """Find the strictest options of `check_topk` that fit a kernel, and the faults that no option explains.

    Any option that is given stays as it is. On a GPU the kernel is isolated, unless `isolate=False`. Print the result.
    """
    __tracebackhide__ = True
    subject, suite = Kernel(kernel), declare({"k": k, **known})
    shown = dict(known)
    if devices.is_cuda(suite.device) and "isolate" not in known:
        shown["isolate"], suite = True, suite.but(isolate=True)
    check.runnable(subject, suite)
    hidden: list[Failure] = []
    fatal: dict[Case, Failure] = {}
    with check.started(subject, suite) as runner:
        changes = experiments.find_options(runner, suite, known)
        suite = suite.but(**changes)
        suite = suite.but(**{name: value for name, value in _strictest(suite).items() if name not in known})
        is_whole, tried = False, set[tuple[str, Any]]()
        while True:
            cases, left_out = check.runnable(subject, suite)
            run = check.run_cases(
                [case for case in cases if is_whole or case.family in _TELLING], runner, suite, left_out
            )
            diagnosis = diagnose(runner, suite, run.failed, run.ran, {}, known, tried)
            suite, changes = suite.but(**diagnosis.options), changes | diagnosis.options
            hidden += diagnosis.hidden
            # A race need not show again in the next round, and only a narrower suite makes up for a crash.
            fatal = {case: fault for case, fault in fatal.items() if plan.within_limits(case, suite)}
            fatal |= {fault.case: fault for fault in diagnosis.faults if fault.wrong.fatal}
            if (is_whole and set(diagnosis.options) <= _ONLY_LOOSER) or not runner.can_go_on(suite):
                break
            is_whole = True
        causes = _by_rule(report.faults([*(fatal | {fault.case: fault for fault in diagnosis.faults}).values()]))
        causes += [report.Cause("nan", hidden, report.UNSAFE)] if hidden else []
        lost = [] if runner.can_go_on(suite) else ["", report.LOST]

    every = suite.options()
    options = shown | {name: _plain(every[name]) for name in (*_ALWAYS_SHOWN, *changes) if name not in known}
    found = [printable(f"{one.name}: {one.example.case.name}: {one.example.wrong}") for one in causes]
    verdict = f"No option explains {counted(len(causes), 'fault')}:" if causes else f"It passed {len(run.ran)} cases."
    lines = [f"check_topk({subject.name}, {report.spelled({'k': k, **options})})", "", verdict]
    lines += [line for cause in causes for line in report.section(cause)]
    return Inferred(options, found, "\n".join([*lines, *lost, "", *report.left_out_lines(run.left_out)]))


def _strictest(suite: Suite) -> dict[str, Any]:
    """Only promises that some case would put to the test."""
    on_gpu, is_mask = devices.is_cuda(suite.device), suite.rules.output == "mask"
    levels = ["set" if is_mask else "order"]
    levels += ["batch"] if suite.max_rows > 1 and "batch" not in suite.skip else []
    levels += ["context"] if on_gpu else []
    options: dict[str, Any] = {"ties": "lowest", "sorted": False if is_mask else "stable", "determinism": levels}
    if "zeros" not in suite.skip and any(FORMATS[dtype].floating for dtype in suite.dtypes):
        options["zeros"] = "signed"
    return options if suite.only is None else {}


def _by_rule(families: list[report.Cause]) -> list[report.Cause]:
    """One fault tends to show in many families, and to break the same rule in each."""
    groups: dict[str, list[report.Cause]] = {}
    for cause in families:
        groups.setdefault(cause.example.wrong.rule, []).append(cause)
    return [
        report.Cause(", ".join(one.name for one in group), [f for one in group for f in one.failures], group[0].note)
        for group in groups.values()
    ]


def _plain(value: Any) -> Any:
    return (value[0] if len(value) == 1 else list(value)) if isinstance(value, tuple) else value
