"""`versus=`: an engine's served time against what the team serves today, which by default is the source model."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from pytest_gpt.core.identity import function_name
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.core.schema import UNLESS_EMPTY
from pytest_gpt.core.text import rounded, to_digits
from pytest_gpt.core.verdicts import Status, Verdict
from pytest_gpt.limits.bench import Candidate, Contender, Incumbent, Instruments, ServeToday, SourceFailed, VersusRace
from pytest_gpt.limits.figures import Figures, GateResult, Reading, Versus
from pytest_gpt.limits.limit import Changed, Limit, Scope
from pytest_gpt.limits.speed import FIND_FASTER

VERSUS = "versus"
_WORTH_A_WARNING_MS = 0.05
"""A call of microseconds is mostly overhead, which no route changes."""
_HOW = "Write versus=serve_today, where serve_today(sample) answers one sample as your service does now."


@dataclass(frozen=True)
class VersusLimit(Limit):
    label = "versus"
    gates = (VERSUS,)
    is_timed = True

    versus: str = field(default="", metadata=UNLESS_EMPTY)
    """The name of the user's function, for the reader. A pin is held only to there being one."""
    function: ServeToday | None = field(default=None, compare=False)

    @classmethod
    def declared(cls, keywords: Mapping[str, object], scope: Scope) -> VersusLimit:
        given = keywords.get("versus")
        if given is None:
            return cls()
        if not callable(given):
            raise Problem(f"versus: {repr(given)[:60]} is not a function", _HOW)
        name = function_name(given)
        if not _takes_one_argument(given):
            raise Problem(f"versus: {name}() cannot be called with one sample", _HOW)
        return cls(name, given)

    def __str__(self) -> str:
        return f"no slower than {self.versus}()" if self.versus else ""

    def differs_from(self, pinned: VersusLimit) -> bool:
        return bool(self.versus) != bool(pinned.versus)

    def hidden_change(self, pinned: VersusLimit) -> Changed:
        return Changed("versus= was added" if self.versus else "versus= was removed")

    def weakenings(self, pinned: VersusLimit) -> list[str]:
        if pinned.versus and not self.versus:
            return [f"versus={pinned.versus} is gone"]
        return []

    def for_a_pin(self) -> VersusLimit:
        return replace(self, function=None)

    def admit(self, bench: Instruments, contender: Contender) -> Iterator[GateResult]:
        """Only the winner is raced. If it loses, a slower route would too."""
        yield from ()

    def check(self, bench: Instruments, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        if not candidate.races_versus:
            yield self._as_pinned(incumbent.versus if incumbent else None)
            return
        try:
            race = bench.race_versus(candidate, self.function)
        except SourceFailed as problem:
            note = f"the source model was not raced: {problem.headline}; give versus= to say how you serve it"
            yield GateResult(VERSUS, Status.NO_LIMIT, note, notes=(note,))
            return
        if race:
            yield self._judged(race)

    def _as_pinned(self, pinned: Versus | None) -> GateResult:
        status = Status.NOT_CHECKED if self.versus else Status.NO_LIMIT
        message = "versus= runs only in a search or an update"
        if pinned is None:
            return GateResult(VERSUS, status, message)
        return GateResult(VERSUS, status, message, _figures(pinned, f"as pinned, {pinned}"))

    def _judged(self, race: VersusRace) -> GateResult:
        found = Versus(to_digits(race.ms), to_digits(1 / race.ratio.value), race.name)
        figures = _figures(found, str(found))
        is_trifling = not self.versus and race.served_ms - race.ms < _WORTH_A_WARNING_MS
        if not race.is_lost or is_trifling:
            status = Status.PASSED if self.versus else Status.NO_LIMIT
            notes = (f"the machine was busy during the race against {race.name}, so that ratio may be far off",)
            return GateResult(VERSUS, status, str(found), figures, notes=notes if race.was_busy else ())
        ratio = race.ratio
        message = f"served, the engine takes {ratio.value:.2f} times as long as {race.name}"
        times = f"{rounded(race.served_ms)} ms against {rounded(race.ms)} ms"
        if not self.versus:
            return GateResult(VERSUS, Status.NO_LIMIT, message, figures, warnings=(f"{message}: {times}",))
        details = (
            ("versus", f"{times} for a sample; {ratio.low:.2f}-{ratio.high:.2f} in {counted(race.rounds, 'round')}"),
        )
        advice = (FIND_FASTER,)
        return GateResult(VERSUS, Status.FAILED, message, figures, Verdict.SLOWER, details, advice)


def _takes_one_argument(function: ServeToday) -> bool:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # Some built-in functions do not say. The first call will.
        return True
    try:
        signature.bind({})
    except TypeError:
        return False
    return True


def _figures(found: Versus, text: str) -> Figures:
    return Figures(versus=found, readings=[Reading(VERSUS, text)])
