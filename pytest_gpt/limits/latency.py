"""`latency=`: the time of all calls, of some of them or of a whole run, against a budget and against the pin."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_gpt.core.advice import Step
from pytest_gpt.core.budget import Budget
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.problem import Problem, checked_number, nearest
from pytest_gpt.core.schema import UNLESS_EMPTY
from pytest_gpt.core.text import to_digits
from pytest_gpt.core.verdicts import Origin, Status, Timing, Verdict
from pytest_gpt.limits import speed
from pytest_gpt.limits.bench import (
    DEVICE,
    SERVED,
    CallsByShape,
    Candidate,
    Contender,
    EditedRun,
    Incumbent,
    Instruments,
    Timed,
)
from pytest_gpt.limits.figures import Figures, GateResult, Reading
from pytest_gpt.limits.limit import Changed, Choice, Limit, Scope
from pytest_gpt.limits.throughput import THROUGHPUT

BUDGET, SPEED = "budget", "speed"
PREFILL, DECODE = "prefill", "decode"
_PINNED_DIGESTS = 96
_REPORTED_CALLS = 1000
_NONE_TRIED = "?"
"""Stands for the calls of a latency that selects some, and none of those that were tried."""


@dataclass(frozen=True, init=False)
class Latency:
    """How slow an engine may be. With `run=` it is about a whole run, unless `when` or `part` selects single calls.

    Args:
        max_regression: How much slower than the pinned engine it may be in a race; 0.05 is 5%.
        budget_ms: A limit on the time of one call, at every timed shape.
        percentile: The share of calls, in percent, that must be within `budget_ms`. Above 50, the race gates it too.
        when: A function `(inputs) -> bool` that selects the calls that this is about. With `Generate` also
            `"prefill"`, for all calls up to the first token together, or `"decode"`, for a later token.
        part: The one of `parts=` whose calls this is about.
        name: What reports call it.
        clock: `"served"` is the wall time that a caller of `load()` waits. `"device"` is the runtime's time alone.
    """

    max_regression: float
    budget_ms: float | None
    percentile: float
    when: Callable[[Mapping[str, Any]], Any] | str | None
    part: str | None
    name: str | None
    clock: str

    def __init__(
        self,
        max_regression: float = 0.05,
        budget_ms: float | None = None,
        percentile: float = 50,
        *,
        when: Callable[[Mapping[str, Any]], Any] | str | None = None,
        part: str | None = None,
        name: str | None = None,
        clock: str = SERVED,
    ) -> None:
        __tracebackhide__ = True
        max_regression = checked_number("Latency: max_regression", max_regression)
        if budget_ms is not None:
            budget_ms = checked_number("Latency: budget_ms", budget_ms)
        if budget_ms == 0:
            raise ValueError("Latency: budget_ms must be above 0. Leave it out for no budget.")
        percentile = checked_number("Latency: percentile", percentile)
        if not 1 <= percentile <= 99.9:
            raise ValueError(f"Latency: percentile must be from 1 to 99.9, not {percentile:g}. The median is 50.")
        if not (when is None or callable(when) or when in (PREFILL, DECODE)):
            raise TypeError(f"Latency: when= takes a function (inputs) -> bool, 'prefill' or 'decode', not {when!r}.")
        for keyword, text in (("part", part), ("name", name)):
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise TypeError(f"Latency: {keyword}= takes a name, not {text!r}.")
        if clock not in (SERVED, DEVICE):
            raise ValueError(f'Latency: clock= is "{SERVED}" or "{DEVICE}", not {clock!r}.')
        vars(self).update(clock=clock)
        vars(self).update(
            max_regression=max_regression, budget_ms=budget_ms, percentile=percentile, when=when, part=part, name=name
        )

    @property
    def selects(self) -> bool:
        """Whether it is about some calls only."""
        return self.when is not None or self.part is not None


@dataclass(frozen=True)
class LatencySpec:
    """A `Latency` as a pin stores it. Its `when` is known by the calls that it selects."""

    max_regression: float
    budget_ms: float | None
    percentile: float
    name: str = field(default="", metadata=UNLESS_EMPTY)
    part: str = field(default="", metadata=UNLESS_EMPTY)
    selected: str = field(default="", metadata=UNLESS_EMPTY)
    """If it selects calls: short digests of some that it takes, and of the shapes at which it takes all."""
    passed_over: str = field(default="", metadata=UNLESS_EMPTY)
    """The same of those that it does not take."""
    device_only: bool = field(default=False, metadata=UNLESS_EMPTY)

    @property
    def timed(self) -> Timed:
        return Timed(self.name, clock=DEVICE if self.device_only else SERVED)

    def recorded(self, bench: Instruments) -> Timed:
        """What its times in a pin are of. A device that has a clock gives them by that, since it is steadier."""
        return replace(self.timed, clock=DEVICE) if bench.has_own_clock else self.timed

    def __str__(self) -> str:
        text = f"max_regression {self.max_regression:g}"
        if self.budget_ms or self.percentile != 50:
            text += f", p{self.percentile:g}"
        if self.budget_ms:
            text += f" within {self.budget_ms:g} ms"
        if self.device_only:
            text += ", by the device's clock"
        name = self.name
        if self.part not in name:
            name += f" of {self.part}"
        return _named(name, text)

    def covers(self, other: LatencySpec) -> bool:
        """Whether it is about all the calls that `other` is about. Where they know none in common, its name tells."""
        if not (self.selected and other.selected) or self.part != other.part:
            return not (self.selected or other.selected)
        theirs = set(other.selected.split()) - {_NONE_TRIED}
        is_related = self.name == other.name or not theirs.isdisjoint(self.selected.split())
        return is_related and theirs.isdisjoint(self.passed_over.split())

    def weakenings(self, was: LatencySpec) -> list[str]:
        found = []
        if self.max_regression > was.max_regression:
            found.append(f"max_regression grew from {was.max_regression:g} to {self.max_regression:g}")
        if was.budget_ms is not None:
            if self.budget_ms is None:
                found.append(f"the budget of {was.budget_ms:g} ms is gone")
            elif self.budget_ms > was.budget_ms:
                found.append(f"budget_ms grew from {was.budget_ms:g} to {self.budget_ms:g}")
        if self.device_only and not was.device_only:
            found.append("the clock went from the served time to the device's")
        if self.percentile < was.percentile and (was.budget_ms is not None or was.percentile > 50):
            found.append(f"the percentile fell from {was.percentile:g} to {self.percentile:g}")
        return found


@dataclass(frozen=True)
class LatencyLimit(Limit):
    label = "latency"
    gates = (BUDGET, SPEED)
    is_timed = True
    needs_scope = True
    names_itself = True

    latency: LatencySpec
    """For all calls, or for a whole run."""
    latencies: list[LatencySpec] = field(default_factory=list, metadata=UNLESS_EMPTY)
    """The others, each with a name."""

    @classmethod
    def declared(cls, keywords: Mapping[str, object], scope: Scope) -> LatencyLimit:
        whole, others = _read(keywords, scope.parts)
        named = [_spec(name, one, scope) for name, one in sorted(others.items())]
        return cls(_spec("", whole, scope), named)

    @property
    def _all(self) -> list[LatencySpec]:
        return [self.latency, *self.latencies]

    def __str__(self) -> str:
        return "; ".join(map(str, self._all))

    def differs_from(self, pinned: LatencyLimit) -> bool:
        if not self._has_the_numbers_of(pinned):
            return True
        pairs = zip(pinned.latencies, self.latencies, strict=True)
        return not all(was.covers(now) and now.covers(was) for was, now in pairs)

    def hidden_change(self, pinned: LatencyLimit) -> Changed | None:
        if self._has_the_numbers_of(pinned):
            return Changed("latency (when= selects other calls)", needs_verb=True)
        return None

    def _has_the_numbers_of(self, pinned: LatencyLimit) -> bool:
        """To the digits that are shown, so that 1000 / 30 and 33.3333 are one budget."""
        return list(map(str, self._all)) == list(map(str, pinned._all))

    def weakenings(self, pinned: LatencyLimit) -> list[str]:
        found = []
        for was in pinned._all:
            covering = [now for now in self._all if now.covers(was)]
            if any(not now.weakenings(was) for now in covering):
                continue
            namesakes = [now for now in covering if now.name == was.name]
            if namesakes:
                found += [_named(was.name, text) for text in namesakes[0].weakenings(was)]
            elif any(now.name == was.name for now in self.latencies):
                found.append(f'the latency "{was.name}" no longer selects all the calls that it did')
            else:
                found.append(f"the latency {was} is gone")
        return found

    def for_a_pin(self) -> LatencyLimit:
        def first(digests: str) -> str:
            return " ".join(digests.split()[:_PINNED_DIGESTS])

        shortened = [
            replace(one, selected=first(one.selected), passed_over=first(one.passed_over)) for one in self.latencies
        ]
        return replace(self, latencies=shortened)

    def admit(self, bench: Instruments, contender: Contender) -> Iterator[GateResult]:
        """Only the budgets that the fastest route may miss and a slower one meet: those that the ranking is not by."""
        for spec in (*self.latencies, self.latency):
            if spec.budget_ms and spec.timed != bench.ranked_by:
                yield _against_budget(spec, bench, contender.candidate)
            yield from _first_calls(spec, bench, contender.candidate)

    def check(self, bench: Instruments, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        specs = [*self.latencies, self.latency]  # The more specific failure is the more telling.
        for spec in specs:
            result = _against_budget(spec, bench, candidate)
            if spec is self.latency:
                served_ms = bench.timing(Timed()).served_ms(candidate.engine, thorough=candidate.is_recorded)
                result = replace(result, figures=replace(result.figures, served_ms=served_ms))
            yield result
            yield from _first_calls(spec, bench, candidate)
        if incumbent is None:
            return
        for spec in specs:
            recorded = spec.recorded(bench)
            against_pin = speed.AgainstPin(SPEED, bench, incumbent, recorded, spec.max_regression, spec.percentile)
            yield from against_pin.check(candidate, also=spec.timed if spec.timed != recorded else None)
        if candidate.origin is not Origin.PINNED:
            edited = incumbent.edited_run(candidate.engine)
            if edited:
                yield _against_pinned_run(edited, self.latency.max_regression)

    @classmethod
    def readings(cls, figures: Figures) -> Iterator[Reading]:
        if figures.budget:
            numbers = {"budget_measured_ms": figures.budget.ms, "budget_ms": figures.budget.limit_ms}
            yield Reading(BUDGET, str(figures.budget), {**numbers}, place=1, is_drawn=True)
        for name, found in figures.budgets.items():
            numbers = {f"budget_measured_ms[{name}]": found.ms, f"budget_ms[{name}]": found.limit_ms}
            yield Reading(BUDGET, f"{name}: {found}", {**numbers}, place=1, is_drawn=True)
        for name, times in figures.named_ms.items():
            if name not in (*figures.budgets, THROUGHPUT):
                yield Reading("latency", f"{name}: {max(times.values()):.3g} ms", place=2)
        for name, race in figures.races.items():
            if name != THROUGHPUT:
                yield speed.race_reading(name, race)


def selections(keywords: Mapping[str, object], parts: Collection[str]) -> dict[str, Latency]:
    """The latencies that select calls, by name. A workload needs them to sort its calls."""
    _, others = _read(keywords, parts)
    return {name: one for name, one in others.items() if one.selects}


def _read(keywords: Mapping[str, object], parts: Collection[str]) -> tuple[Latency, dict[str, Latency]]:
    """The latency of all calls, and the others by name."""
    listed = _listed(keywords.get("latency"), parts)
    whole = next((one for one in listed if not one.selects and one.name is None), None)
    others: dict[str, Latency] = {}
    for one in listed:
        if one is not whole:
            others[_name_for(one, taken=[*others, THROUGHPUT])] = one
    if whole is None:  # Where only some calls have a limit, all are still raced, with the widest of the margins.
        clock = DEVICE if all(one.clock == DEVICE for one in listed) else SERVED
        whole = Latency(max(one.max_regression for one in listed), clock=clock)
    return whole, others


def _listed(declared: object, parts: Collection[str]) -> list[Latency]:
    listed: list[Any] = [declared]
    if declared is None:
        listed = [Latency()]
    elif isinstance(declared, list | tuple) and declared:
        listed = list(declared)
    for one in listed:
        if not isinstance(one, Latency):
            advice = "Write latency=Latency(max_regression=0.05, budget_ms=80), or a list of them."
            raise Problem(f"latency: {one!r} is not a Latency", advice)
        if one.part is not None and one.part not in parts:
            advice = "Remove part=, which is for a guard with parts=." if "" in parts else nearest(one.part, parts)
            raise Problem(f'latency: there is no part "{one.part}"', advice)
    return listed


def _name_for(latency: Latency, taken: Collection[str]) -> str:
    if latency.name is not None:
        if latency.name in taken:
            raise Problem(f'latency: the name "{latency.name}" is taken', "Give each Latency a name of its own.")
        return latency.name
    words = []
    if latency.part:
        words.append(latency.part)
    if isinstance(latency.when, str):
        words.append(latency.when)
    elif latency.when:
        words.append(f"when {function_name(latency.when)}")
    stem = " ".join(words) or f"p{latency.percentile:g}"
    name, count = stem, 1
    while name in taken:
        count += 1
        name = f"{stem} #{count}"
    return name


def _spec(name: str, latency: Latency, scope: Scope) -> LatencySpec:
    spec = LatencySpec(latency.max_regression, latency.budget_ms, latency.percentile, name, latency.part or "")
    spec = replace(spec, device_only=latency.clock == DEVICE)
    if not latency.selects:
        return spec
    chosen = [one for one in scope.choices[name] if one.selected]
    others = [one for one in scope.choices[name] if not one.selected]
    return replace(spec, selected=_digests(chosen, others) or _NONE_TRIED, passed_over=_digests(others, chosen))


def _digests(calls: list[Choice], others: list[Choice]) -> str:
    """What sets `calls` apart: first their shapes, which outlast a retraining; then their values."""
    shapes = {one.shape[:8] for one in calls} - {one.shape[:8] for one in others}
    values = {one.inputs[:8] for one in calls} - {one.inputs[:8] for one in others}
    return " ".join([*sorted(shapes), *sorted(values)])


def _named(name: str, text: str) -> str:
    return f"{name}: {text}" if name else text


def _against_budget(spec: LatencySpec, bench: Instruments, candidate: Candidate) -> GateResult:
    """Without a budget it only measures."""
    timer, recorded = bench.timing(spec.timed), bench.timing(spec.recorded(bench))
    if spec.budget_ms is None:
        calls = speed.calls_without_a_budget(recorded, candidate)
        return GateResult(BUDGET, Status.NO_LIMIT, "", _figures(spec.name, calls, recorded.clock, None))
    found, calls = timer.against_budget(candidate.engine, spec.budget_ms, spec.percentile)
    if recorded is not timer:
        calls = speed.calls_without_a_budget(recorded, candidate)
    figures = _figures(spec.name, calls, recorded.clock, found)
    return speed.budget_result(BUDGET, found, _named(spec.name, str(found)), figures, "Raise budget_ms.")


def _first_calls(spec: LatencySpec, bench: Instruments, candidate: Candidate) -> Iterator[GateResult]:
    if spec.budget_ms is None or spec.device_only:
        return
    found = bench.timing(spec.timed).first_calls(candidate.engine, spec.budget_ms, spec.percentile)
    if found:
        name = _named(spec.name, "the first call at a new shape")
        text, way_out = f"{name}: {found}", "Raise budget_ms, or pad the inputs to a few shapes."
        if found.verdict is not Timing.PASS:
            text += "; if the samples have all the shapes that you serve, give two of each"
        yield speed.budget_result(BUDGET, found, text, Figures(budgets={name: found}), way_out)


def _figures(name: str, calls: CallsByShape, clock: str, found: Budget | None) -> Figures:
    medians = speed.medians(calls)
    if name and found:
        return Figures(named_ms={name: medians}, budgets={name: found})
    if name:
        return Figures(named_ms={name: medians})
    times = {shape: [to_digits(call.ms, 5) for call in some[:_REPORTED_CALLS]] for shape, some in calls.items()}
    mean = statistics.fmean(medians.values())
    return Figures(latency_ms=mean, shape_ms=medians, times_ms=times, clock=clock, budget=found)


def _against_pinned_run(edited: EditedRun, max_regression: float) -> GateResult:
    """A race of the same calls cannot see a loop that makes dearer ones, so here each side makes its own."""
    if edited.fault:
        message = f"the run makes other calls, and the pinned ones cannot be raced: {edited.fault}"
        return GateResult(SPEED, Status.UNDECIDED, message, verdict=Verdict.INCONCLUSIVE)
    margin = 1 + max_regression
    if not edited.is_same_subject:
        margin *= 2  # A retrained model or new samples lead to other calls by themselves.
    race = edited.timer.gate(margin + edited.allowance)
    text = f"the run makes other calls, and its time over the pinned run's is {race}"
    advice = Step("Look at the edit to run=: has it lost a cache or a batch?")
    return speed.race_result(SPEED, edited.timer, race, text, Figures(races={"the edited run": race}), advice)
