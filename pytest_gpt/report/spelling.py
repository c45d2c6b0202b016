"""Problems and advice in the words of one way in: pytest, Python or the command."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_gpt.core.advice import ACCEPTING, Action, Placeholder, Step
from pytest_gpt.core.explanation import Explanation
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.text import one_line, printable
from pytest_gpt.core.verdicts import NOTHING_CHECKED, Verdict
from pytest_gpt.guard.record import Record
from pytest_gpt.report import explanation

_PYTEST_FLAGS = {
    Action.SEARCH: "--trt-tune",
    Action.SHOW_TRIALS: "--trt-tune -v",
    Action.SEARCH_AND_EXPLAIN: "--trt-tune --trt-explain",
    Action.UPDATE: "--trt-update",
    Action.UPDATE_BY_REPLAY: "--trt-update --trt-replay",
    Action.UPDATE_BY_RACE: "--trt-update --trt-replay --trt-pinned-python=auto",
    Action.UPDATE_AND_ACCEPT: "--trt-update",
    Action.REPLAY_AND_ACCEPT: "--trt-update --trt-replay",
    Action.SEARCH_AND_ACCEPT: "--trt-update --trt-tune",
}
_PYTHON_CALLS: dict[Action | None, str] = {
    Action.SHOW_TRIALS: "print(error.result)",
    Action.EXPLAIN: "print(error.result.explain())",
}
_PYTEST_TERMS = {
    Placeholder.TIMEOUT: "--trt-timeout",
    Placeholder.BUDGET: "--trt-budget",
    Placeholder.MAX_ROUTES: "--trt-max-routes",
    Placeholder.REQUIRE: "--trt-require",
    Placeholder.SCHEDULER: "--trt-scheduler",
    Placeholder.PINNED_PYTHON: "--trt-pinned-python",
    Placeholder.STORE: "--trt-store",
    Placeholder.PINS: "--trt-pins",
    Placeholder.UPDATE: "--trt-update",
    Placeholder.SEARCH: "--trt-tune",
    Placeholder.RESET_DRIFT: "--trt-update --trt-replay --trt-accept-only=moved",
    Placeholder.BACKEND: "backend=",
    Placeholder.DECLARATION: "the marker",
    Placeholder.BASE_FOLDER: "the test file's folder",
}


@dataclass(frozen=True)
class Spelling:
    terms: Mapping[Placeholder, str]
    command: Callable[[Step], str | None]
    """What to run for a step's action: nothing if the step's text says it all, and None if there is no such action."""
    keywords_as_flags: bool = False

    def text(self, text: str) -> str:
        for term, name in self.terms.items():
            text = text.replace(str(term), name)
        if self.keywords_as_flags:
            text = re.sub(r"(?<![\w:=/.-])(data|holdout|routes|engine|search)=", r"--\1=", text)
        return text

    def steps(self, problem: Problem) -> list[str]:
        lines: list[str] = []
        for step in problem.steps:
            line = self._step(step)
            if line and step.otherwise and lines:
                line = f"Or {line[0].lower()}{line[1:]}"
            if line:
                lines.append(one_line(line))
        return lines

    def describe(self, problem: Problem, verdict: bool = True) -> str:
        """A line that stands alone, then the labelled details."""
        headline = " ".join(problem.headline.splitlines())
        if problem.verdict in NOTHING_CHECKED and verdict:
            headline += "; nothing was checked"
        if verdict and problem.verdict is not Verdict.SKIPPED:  # pytest says "Skipped" itself.
            headline = f"{problem.verdict}: {headline}"
        lines = [headline]
        if problem.details:
            width = max(len(label) for label, _ in problem.details)
            lines += ["", *(f"  {label:<{width}}  {one_line(text)}" for label, text in problem.details)]
        return printable(self.text("\n".join(lines)))

    def in_full(self, problem: Problem, verdict: bool = True) -> str:
        return "\n".join([self.describe(problem, verdict), "", *self.steps(problem)]).rstrip()

    def record(self, record: Record, problem: Problem | None) -> Record:
        """A guard's record, ready for the reports."""
        message = ""
        next_steps = []
        if problem:
            message = self.describe(problem)
            next_steps += self.steps(problem)
        found = record.explanation
        if found:
            if problem:
                next_steps += explanation.steps(found, record.test)
            found = self.explained(found)
        return replace(
            record,
            message=message,
            next_steps=next_steps,
            explanation=found,
            notes=list(map(self.text, record.notes)),
            warnings=list(map(self.text, record.warnings)),
            gates=[replace(gate, message=self.text(gate.message)) for gate in record.gates],
        )

    def explained(self, found: Explanation) -> Explanation:
        return replace(found, gaps=list(map(self.text, found.gaps)))

    def _step(self, step: Step) -> str | None:
        command = self.command(step) if step.action else ""
        if command is None or any(str(term) in step.text for term in Placeholder if term not in self.terms):
            return None
        return f"{self.text(step.text)}  {command}".rstrip()


def for_pytest(command: Callable[[str], str], mode_flags: str = "", accepted: Sequence[str] = ()) -> Spelling:
    """`command` gives the command that runs this test with some flags. The other arguments are this run's own."""
    flags = {
        **_PYTEST_FLAGS,
        Action.ACCEPT: f"--trt-update {mode_flags}",
        Action.EXPLAIN: f"{mode_flags} --trt-explain",
        Action.FORBID_SKIP: f"--trt-strict {mode_flags}",
    }

    def spell(step: Step) -> str:
        if step.action not in flags:
            return ""
        words = flags[step.action].split()
        if step.action in ACCEPTING:
            words.append(f"--trt-accept-only={','.join(dict.fromkeys([*accepted, str(step.accepts)]))}")
        return command(" ".join(words))

    return Spelling(_PYTEST_TERMS, spell)


UPKEEP = for_pytest(lambda flags: f"pytest {flags}")
"""For the commands that look after a pytest project's pins."""

PYTHON = Spelling(
    {
        Placeholder.TIMEOUT: "timeout=",
        Placeholder.BUDGET: "budget=",
        Placeholder.BACKEND: "backend=",
        Placeholder.DECLARATION: "the call",
        Placeholder.BASE_FOLDER: "the working folder",
    },
    lambda step: _PYTHON_CALLS.get(step.action),
)

COMMAND = Spelling(
    {
        Placeholder.TIMEOUT: "--timeout",
        Placeholder.BUDGET: "--budget",
        Placeholder.BACKEND: "--backend",
        Placeholder.DECLARATION: "the command",
        Placeholder.BASE_FOLDER: "the working folder",
    },
    lambda step: None,
    keywords_as_flags=True,
)
