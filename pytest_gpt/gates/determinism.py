"""The accuracy check again and again, since a race in a kernel spoils only some calls."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_gpt.core.findings import AccuracySummary
from pytest_gpt.core.record import GateResult
from pytest_gpt.gates.accuracy import result_of
from pytest_gpt.gates.gate import Candidate, Incumbent
from pytest_gpt.measure.bench import Bench
from pytest_gpt.measure.references import References

UNSTEADY = "its outputs vary from call to call"

_CALLS = 100
"""An engine that is wrong on one call in twenty gets through these less than once in a hundred times."""
_SECONDS = 3


@dataclass(frozen=True)
class SteadinessGate:
    """For an engine that has passed once. It has no result unless a repeat fails."""

    references: References

    def check(self, bench: Bench, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        if summary := self._first_failed_repeat(bench, candidate):
            result = result_of(summary)
            yield replace(result, message=f"{result.message}; it passed before, so {UNSTEADY}")

    def _first_failed_repeat(self, bench: Bench, candidate: Candidate) -> AccuracySummary | None:
        sets, deadline = bench.workload.sets, time.monotonic() + _SECONDS
        for _ in range((_CALLS - 1) // sum(len(part.items) for part in sets)):
            if time.monotonic() > deadline:
                break
            if not (summary := bench.accuracy(candidate.engine, self.references, sets)).passed:
                return summary
        return None
