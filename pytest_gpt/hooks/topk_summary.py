"""The terminal's section on `trt_topk` tests: what ran, what failed and what was left out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pytest_gpt.core.problem import counted
from pytest_gpt.core.text import printable
from pytest_gpt.topk.harness.report import left_out_lines


def summarise(terminal: Any, reports: Sequence[Any]) -> None:
    tests: dict[str, list[Any]] = {}
    for report in reports:
        tests.setdefault(report.trt_topk["test"], []).append(report)
    terminal.section("pytest-gpt: top-k")
    for test, members in sorted(tests.items()):
        outcomes = Counter(report.outcome for report in members)
        counts = [f"{outcomes[outcome]} {outcome}" for outcome in ("failed", "passed", "skipped") if outcomes[outcome]]
        pinned = sum(report.trt_topk["pinned"] for report in members)
        if pinned:
            counts.append(f"{counted(pinned, 'answer')} pinned")
        if outcomes["failed"]:
            colour = "red"
        elif outcomes["passed"]:
            colour = "green"
        else:
            colour = "yellow"
        terminal.line(printable(f"{test}: {', '.join(counts)}"), **{colour: True})
        failing = sorted({report.trt_topk["cause"] for report in members if report.failed})
        if failing:
            terminal.line(f"  Failed in: {', '.join(failing)}")
        left_out = members[0].trt_topk["left_out"]
        if terminal.config.get_verbosity() > 0:
            for line in left_out_lines(left_out):
                terminal.line(f"  {line}")
        elif left_out:
            terminal.line(f"  Left out: {counted(len(left_out), 'kind')} of case, which -v lists")
