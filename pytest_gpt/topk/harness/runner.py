"""Who puts a case to a kernel: this process, or with `isolation.Isolated`, another one."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pytest_gpt.topk import devices
from pytest_gpt.topk.cases import plan
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.plan import Case
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness import failures, pins, probes
from pytest_gpt.topk.harness.kernel import Kernel
from pytest_gpt.topk.oracle.rules import WrongAnswer

_TORCH_ADVICE = re.compile(r" (Search for `|CUDA kernel errors might be).*")


@dataclass(frozen=True)
class Job:
    case: Case
    suite: Suite
    inputs: Inputs | None = None
    """In place of the case's own."""
    pin: bool = False


@dataclass(frozen=True)
class Outcome:
    wrong: WrongAnswer | None = None
    declined: str | None = None
    """How the kernel turned down an input that it need not take."""
    entry: str | None = None
    """For a pin."""


class Runner:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def use(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def can_go_on(self, suite: Suite) -> bool:
        return not devices.is_lost(suite.device)

    def attempt(self, case: Case, suite: Suite, inputs: Inputs | None = None) -> WrongAnswer | None:
        return self.perform(Job(case, suite, inputs)).wrong

    def perform(self, job: Job) -> Outcome:
        case, suite = job.case, job.suite
        inputs = job.inputs or failures.inputs_for(case, self.kernel, suite)
        with devices.using(suite.device):
            try:
                chosen = probes.run(case.probe, self.kernel, inputs, suite)
                return Outcome(entry=pins.entry(inputs, chosen, suite) if job.pin else None)
            except WrongAnswer as error:
                wrong = error.reworded(str(error))
            with self.kernel.running():
                if devices.is_lost(suite.device):
                    return Outcome(wrong.reworded(f"crash: {_TORCH_ADVICE.sub('', str(wrong))}", rule="crash"))
        if case.family in plan.TENTATIVE and wrong.rule.startswith(("refused", "raised", "shape")):
            return Outcome(declined=str(wrong))
        return Outcome(wrong)

    def close(self) -> None:
        """End whatever was started."""
