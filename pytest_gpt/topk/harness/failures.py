"""A case as one kernel gets it, and its failure."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pytest_gpt.topk.cases import plan
from pytest_gpt.topk.cases.build import build
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.plan import Case
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness.kernel import Kernel
from pytest_gpt.topk.oracle.rules import WrongAnswer

TOO_LARGE = 'they would pass the 2 GB of scale="serving"'


@dataclass(frozen=True)
class Failure:
    case: Case
    wrong: WrongAnswer


def inputs_for(case: Case, kernel: Kernel, suite: Suite) -> Inputs:
    given = _arguments(case, kernel)
    hint = (case.hint or "stale") if "hint" in given else None
    inputs = build(case, suite, hint, "ks" in given and "ks" not in suite.skip)
    return replace(inputs, paged="page_table" in given and "page_table" not in suite.skip)


def too_large(case: Case, kernel: Kernel, suite: Suite) -> bool:
    return plan.too_large(case, suite, _arguments(case, kernel) | {"out"} & kernel.takes)


def _arguments(case: Case, kernel: Kernel) -> set[str]:
    """The cases without a hint are those that leave out whatever has a default."""
    return kernel.takes if case.hint else kernel.requires
