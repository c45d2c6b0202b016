"""`determinism=`: whether an engine gives the same outputs on another call, on another load and in another batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from pytest_gpt.core.advice import Action, Placeholder, Step
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem, listing, nearest
from pytest_gpt.core.verdicts import Origin, Status, Verdict
from pytest_gpt.limits.accuracy.limit import result_of
from pytest_gpt.limits.bench import Candidate, Incumbent, Instruments
from pytest_gpt.limits.figures import Figures, GateResult
from pytest_gpt.limits.limit import Limit, Scope

DETERMINISM = "determinism"
UNSTEADY = "its outputs vary from call to call"
_LEVELS = (None, "repeat", "batch")
"""Each asks for all that the one before does."""
_BATCH_SHARE = 0.01
"""Of the tolerance: how far a row alone may be from the same row in a batch."""
_REPEATS = "the same bits on every call and load"
_ADVICE = (
    Step("Look for a deterministic route:", Action.SEARCH),
    Step(f"Add {Placeholder.UPDATE} to pin it.", Action.THEN_PIN),
)


@dataclass(frozen=True)
class DeterminismLimit(Limit):
    label = DETERMINISM
    gates = (DETERMINISM,)
    stale_on = "tolerance"
    needs_scope = True

    determinism: str | None = None

    def __post_init__(self) -> None:
        if self.determinism not in _LEVELS:
            raise ValueError(f'"determinism" cannot be {self.determinism!r}')

    @classmethod
    def declared(cls, keywords: Mapping[str, object], scope: Scope) -> DeterminismLimit:
        level = keywords.get("determinism")
        if level is None:
            return cls()
        if not isinstance(level, str) or level not in _LEVELS:
            raise Problem(f"determinism: there is no level {level!r}", nearest(str(level), ("repeat", "batch")))
        if level == "batch" and not (scope.has_rows and scope.rules):
            raise Problem(
                'determinism: "batch" compares the rows of single calls by a Tolerance, '
                "and this guard has no such pair",
                'Use "repeat" here, and "batch" in a guard with a Tolerance and without run=.',
            )
        return cls(level)

    def __str__(self) -> str:
        return self.determinism or ""

    def weakenings(self, pinned: DeterminismLimit) -> list[str]:
        if _LEVELS.index(self.determinism) < _LEVELS.index(pinned.determinism):
            return [f"determinism was {pinned.determinism}, and is now {self.determinism or 'gone'}"]
        return []

    def check(self, bench: Instruments, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        if self.determinism:
            yield self._at_its_level(bench, candidate.engine)
        elif candidate.origin is not Origin.PINNED or incumbent is None:
            yield from steadiness(bench, candidate.engine)
        elif incumbent.spread is not None:  # A plain check does not pay for repeats, and takes the pin's word.
            yield _varying(incumbent.spread)

    def _at_its_level(self, bench: Instruments, engine: Engine) -> GateResult:
        difference = bench.first_difference(engine)
        if difference:
            sample, spread = difference
            message = f"two calls on {sample} gave other bits, up to {spread:.3g} apart"
            return replace(_failure(message), figures=Figures(spread=spread))
        if self.determinism != "batch":
            return GateResult(DETERMINISM, Status.PASSED, _REPEATS)
        summary, rowless, joined_rows = bench.alone_against_batched(engine)
        worst = summary.worst
        assert worst is not None
        message = f"a row alone and in a batch differs by {worst.share:.2%} of the tolerance, limit 1%"
        if worst.share > _BATCH_SHARE:
            return replace(_failure(message), details=(("worst", f"{summary.sample}: {worst.element}"),))
        result = GateResult(DETERMINISM, Status.PASSED, f"{_REPEATS}; {message}", Figures(joined_rows=joined_rows))
        if rowless:
            warning = f'determinism="batch" did not check {listing(rowless)}, since no axis has an entry for each row'
            result = replace(result, warnings=(warning,))
        return result


def steadiness(bench: Instruments, engine: Engine) -> Iterator[GateResult]:
    """What every engine is held to: each repeat must be accurate, since a race in a kernel spoils only some calls."""
    found = bench.steadiness(engine)
    if found.failure:
        result = result_of(found.failure)
        yield replace(result, message=f"{result.message}; it passed before, so {UNSTEADY}")
    elif found.spread is not None:
        yield _varying(found.spread)


def _failure(message: str) -> GateResult:
    return GateResult(DETERMINISM, Status.FAILED, message, verdict=Verdict.NONDETERMINISTIC, advice=_ADVICE)


def _varying(spread: float) -> GateResult:
    warning = (
        f'{UNSTEADY}, by up to {spread:.3g}, so this engine may fail now and then; determinism="repeat" forbids that'
    )
    return GateResult(DETERMINISM, Status.NO_LIMIT, warning, Figures(spread=spread), warnings=(warning,))
