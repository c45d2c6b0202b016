"""Guards that did not pass for one cause, which the terminal shows as one entry with one command."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_gpt.core.verdicts import Outcome, Status, Verdict
from pytest_gpt.guard.record import Record
from pytest_gpt.limits.accuracy.limit import ACCURACY
from pytest_gpt.report.run import headline

_COMMAND = "  pytest "
"""What stands between a step's text and the test that its command selects."""


@dataclass(frozen=True)
class Cause:
    records: list[Record]
    is_every_failure: bool

    @property
    def text(self) -> str:
        text = f"{len(self.records)} guards: {headline(self.records[0])}"
        if self.records[0].verdict is Verdict.STALE and all(map(_is_accurate, self.records)):
            text += "; all are still accurate"
        return text

    @property
    def steps(self) -> list[str]:
        """The guards' own, with commands that select them all."""
        lines = []
        for alike in zip(*(record.next_steps for record in self.records), strict=True):
            text, selected, flags = _parts(alike[0])
            if not selected:
                lines.append(text)
                continue
            tests = [_parts(step)[1] for step in alike]
            # pytest also remembers the failures of earlier runs, and nothing may be accepted for those.
            if self.is_every_failure and not any(flag.startswith("--trt-accept") for flag in flags):
                tests = ["--last-failed"]
            lines.append(text + _COMMAND + shlex.join([*tests, *flags]))
        return lines


def shared_causes(records: Sequence[Record], failures: int) -> list[Cause]:
    """Those of two guards or more. `failures` counts all that failed in the run, guards or not."""
    by_cause: dict[object, list[Record]] = {}
    for record in records:
        is_by_its_guard = record.outcome is Outcome.FAILED and record.verdict is not Verdict.BODY_FAILED
        if (is_by_its_guard or record.verdict is Verdict.SKIPPED) and record.explanation is None:
            steps = tuple((text, flags) for text, _, flags in map(_parts, record.next_steps))
            by_cause.setdefault((record.outcome, record.verdict, headline(record), steps), []).append(record)
    shared = [alike for alike in by_cause.values() if len(alike) > 1]
    return [Cause(alike, alike[0].outcome is Outcome.FAILED and len(alike) == failures) for alike in shared]


def _parts(step: str) -> tuple[str, str, tuple[str, ...]]:
    """A step's text, the test that its command selects, and the flags."""
    text, _, command = step.partition(_COMMAND)
    try:
        selected, *flags = shlex.split(command)
    except ValueError:  # It has no command, or only looks as if it had.
        return step, "", ()
    return text, selected, tuple(flags)


def _is_accurate(record: Record) -> bool:
    return any(gate.name == ACCURACY and gate.status is Status.PASSED for gate in record.gates)
