"""`throughput=`: the samples served in a second under several clients, against a floor and against the pin."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral

from pytest_gpt.core.problem import Problem, checked_number, counted
from pytest_gpt.core.schema import UNLESS_EMPTY
from pytest_gpt.core.verdicts import Status
from pytest_gpt.limits import speed
from pytest_gpt.limits.bench import Candidate, Contender, Incumbent, Instruments, Timed
from pytest_gpt.limits.figures import Figures, GateResult, Rate, Reading
from pytest_gpt.limits.limit import Limit, Scope

THROUGHPUT = "throughput"
"""The name of its gate, and of its times in a pin."""
_MOST_CLIENTS = 256


@dataclass(frozen=True, init=False)
class Throughput:
    """How many samples an engine must serve in a second while several clients call it at once.

    Args:
        clients: How many threads call it, each again as soon as it has its answer. At most 256.
        min_per_second: A floor for the calls in a second, of all clients together; with `run=`, for whole runs.
        max_regression: How much longer than the pinned engine it may take for the same work; 0.05 is 5%.
    """

    clients: int
    min_per_second: float | None
    max_regression: float

    def __init__(self, clients: int = 4, min_per_second: float | None = None, max_regression: float = 0.05) -> None:
        __tracebackhide__ = True
        if isinstance(clients, bool) or not isinstance(clients, Integral) or not 1 <= int(clients) <= _MOST_CLIENTS:
            raise ValueError(f"Throughput: clients must be a whole number from 1 to {_MOST_CLIENTS}, not {clients!r}.")
        floor = None if min_per_second is None else checked_number("Throughput: min_per_second", min_per_second)
        if floor == 0:
            raise ValueError("Throughput: min_per_second must be above 0. Leave it out for no floor.")
        max_regression = checked_number("Throughput: max_regression", max_regression)
        vars(self).update(clients=int(clients), min_per_second=floor, max_regression=max_regression)


@dataclass(frozen=True)
class ThroughputSpec:
    """A `Throughput` as a pin stores it."""

    clients: int
    min_per_second: float | None
    max_regression: float

    def __str__(self) -> str:
        text = f"throughput with {counted(self.clients, 'client')}: max_regression {self.max_regression:g}"
        if self.min_per_second:
            text += f", at least {self.min_per_second:g} a second"
        return text


@dataclass(frozen=True)
class ThroughputLimit(Limit):
    label = "latency"
    gates = (THROUGHPUT,)
    is_timed = True
    names_itself = True

    throughput: ThroughputSpec | None = field(default=None, metadata=UNLESS_EMPTY)

    @classmethod
    def declared(cls, keywords: Mapping[str, object], scope: Scope) -> ThroughputLimit:
        given = keywords.get("throughput")
        if given is None:
            return cls()
        if not isinstance(given, Throughput):
            advice = "Write throughput=Throughput(clients=4, min_per_second=200)."
            raise Problem(f"throughput: {given!r} is not a Throughput", advice)
        return cls(ThroughputSpec(given.clients, given.min_per_second, given.max_regression))

    def __str__(self) -> str:
        return str(self.throughput or "")

    def differs_from(self, pinned: ThroughputLimit) -> bool:
        """To the digits that are shown."""
        return str(self) != str(pinned)

    def weakenings(self, pinned: ThroughputLimit) -> list[str]:
        was, now = pinned.throughput, self.throughput
        if was is None:
            return []
        if now is None:
            return [f"the {was} is gone"]
        found = []
        # Fewer clients hide a lock, and more can meet a floor that the pinned number would miss.
        if now.clients < was.clients or (was.min_per_second and now.clients != was.clients):
            found.append(f"the throughput's clients went from {was.clients} to {now.clients}")
        if now.max_regression > was.max_regression:
            found.append(f"the throughput's max_regression grew from {was.max_regression:g} to {now.max_regression:g}")
        if was.min_per_second and now.min_per_second is None:
            found.append(f"min_per_second was {was.min_per_second:g}, and is now gone")
        elif was.min_per_second and now.min_per_second and now.min_per_second < was.min_per_second:
            found.append(f"min_per_second was {was.min_per_second:g}, and is now {now.min_per_second:g}")
        return found

    def ranks_by(self) -> Timed | None:
        return Timed(THROUGHPUT, self.throughput.clients) if self.throughput else None

    def admit(self, bench: Instruments, contender: Contender) -> Iterator[GateResult]:
        """The search ranks by throughput, so if its winner misses the floor, every other route would too."""
        yield from ()

    def check(self, bench: Instruments, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        spec = self.throughput
        if spec is None:
            return
        timed = Timed(THROUGHPUT, spec.clients)
        if spec.min_per_second:
            found, calls = bench.timing(timed).against_budget(candidate.engine, 1000 / spec.min_per_second, 50)
            rate = Rate(spec.clients, 1000 / found.ms, spec.min_per_second)
            figures = Figures(throughput=rate, named_ms={THROUGHPUT: speed.medians(calls)})
            yield speed.budget_result(THROUGHPUT, found, f"the throughput is {rate}", figures, "Lower the floor.")
        else:
            medians = speed.medians(speed.calls_without_a_budget(bench.timing(timed), candidate))
            rate = Rate(spec.clients, 1000 / max(medians.values()), None)
            figures = Figures(throughput=rate, named_ms={THROUGHPUT: medians})
            yield GateResult(THROUGHPUT, Status.NO_LIMIT, str(rate), figures)
        if incumbent:
            yield from speed.AgainstPin(THROUGHPUT, bench, incumbent, timed, spec.max_regression).check(candidate)

    @classmethod
    def readings(cls, figures: Figures) -> Iterator[Reading]:
        rate = figures.throughput
        if rate:
            numbers = {"per_second": rate.per_second, "min_per_second": rate.floor}
            yield Reading("rate", f"the throughput is {rate}", numbers, place=3)
        if THROUGHPUT in figures.races:
            yield speed.race_reading(THROUGHPUT, figures.races[THROUGHPUT])
