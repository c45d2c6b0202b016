"""The orders in which the Global Performance Tuner visits routes. Nothing here builds or times."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from pytest_gpt.core.routes import Knob, KnobValues, Route, RouteTerm, for_parts, of_part, split

SEARCHES = ("fast", "mixed", "mixed-fast", "full", "screen")


@dataclass(frozen=True)
class Space:
    """The routes of an expression. `baseline` has fixed knobs at their value and variable ones at their default."""

    terms: tuple[RouteTerm, ...]
    baseline: Route
    auto: tuple[str, ...] = ()
    """The parts in which the search may set any knob that is not fixed."""

    @classmethod
    def of(cls, terms: list[RouteTerm], knobs: Mapping[str, Knob], auto: bool = False) -> Space:
        """The space of one model's expression."""
        fixed = {term.knob: term.values[0] for term in terms if not term.variable}
        baseline = {term.knob: fixed.get(term.knob) or _default_value(term, knobs, fixed) for term in terms}
        if auto:
            return cls(tuple(terms), Route(baseline), auto=("",))
        return cls(tuple(terms), Route(baseline))

    @classmethod
    def joined(cls, parts: Mapping[str, Space]) -> Space:
        """The spaces of several parts as one, in which each knob has its part's name in front."""
        terms: list[RouteTerm] = []
        baseline: dict[str, str] = {}
        for part, own in parts.items():
            terms += [replace(term, knob=of_part(part, term.knob)) for term in own.terms]
            baseline |= for_parts([part], own.baseline)
        return cls(tuple(terms), Route(baseline), tuple(part for part, own in parts.items() if own.auto))

    @property
    def fixed(self) -> Route:
        return Route({term.knob: term.values[0] for term in self.terms if not term.variable})

    def default(self, search: str) -> Route:
        """The default route, spelled as the baseline where the search visits that."""
        if self.auto:
            return self.fixed
        if search == "full" and any(self.baseline[term.knob] not in term.values for term in self.terms):
            return self.fixed
        return self.baseline

    def allows(self, route: KnobValues) -> bool:
        """Whether a search of this space could have chosen an engine with these settings."""
        values = {term.knob: {*term.values, self.baseline[term.knob]} for term in self.terms}
        listed = all(split(knob)[0] in self.auto or value in values.get(knob, ()) for knob, value in route.items())
        return self.fixed.items() <= route.items() and listed

    def pinned_if_allowed(self, pinned_route: Route | None) -> list[Route]:
        """A list of the pinned route, or an empty one if there is no pin or this space does not allow its route."""
        if pinned_route is None or not self.allows(pinned_route):
            return []
        return [pinned_route]

    def fast(self) -> Iterator[Route]:
        """The baseline, then one change at a time, last knob first."""
        yield self.baseline
        for term in reversed(self.terms):
            for value in term.values:
                if value != self.baseline[term.knob]:
                    yield self.baseline | {term.knob: value}

    def full(self, knobs: Collection[str] | None = None) -> Iterator[Route]:
        """The product of the lists, last knob fastest. Knobs outside `knobs` stay at the baseline."""
        for values in itertools.product(*self._lists(knobs)):
            yield Route(dict(zip(self.baseline, values, strict=True)))

    def size(self, knobs: Collection[str] | None = None) -> int:
        """How many routes `full` yields, without listing them."""
        return math.prod(map(len, self._lists(knobs)))

    def first_phase(self, search: str) -> list[Route]:
        """The routes that a search visits whatever it measures. The default route is always one of them."""
        if search != "full":
            return list(self.fast())
        default = self.default(search)
        if dict(default) == dict(self.baseline):
            return list(self.full())
        return [default, *self.full()]

    def subsets(self, changes: KnobValues) -> Iterator[Route]:
        """Two or more of these changes together: all of them first, and the first change is the last to be dropped."""
        for taken in itertools.product((True, False), repeat=len(changes)):
            if sum(taken) > 1:
                yield self.baseline | dict(itertools.compress(changes.items(), taken))

    def _lists(self, knobs: Collection[str] | None) -> list[tuple[str, ...]]:
        """The values to visit for each term. One that is not among `knobs` has only its baseline."""
        lists = []
        for term in self.terms:
            if knobs is None or term.knob in knobs:
                lists.append(term.values)
            else:
                lists.append((self.baseline[term.knob],))
        return lists


def _default_value(term: RouteTerm, knobs: Mapping[str, Knob], fixed: KnobValues) -> str:
    """The value that a variable knob has in the default route, spelled as the expression spells it."""
    knob = knobs[term.knob]
    value = knob.default
    if knob is knobs.get("-precision"):
        # A group that is not set follows the whole graph, so that the baseline is the default route's engine.
        value = fixed.get("-precision", value)
    for listed in term.values:
        if knob.meaning(listed) == value:
            return listed
    return value or term.values[0]
