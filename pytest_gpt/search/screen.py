"""`search="screen"`: change many knobs in each build, and halve only the groups that made a difference.

A `Comparison` is two builds and the changes between them. A build halfway splits it into two comparisons, so a knob's
effect is always the measured difference of two builds, and does not assume that effects add up.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from pytest_gpt.core.problem import counted
from pytest_gpt.core.race import GAIN, Ratio
from pytest_gpt.core.routes import KnobValues, Route
from pytest_gpt.core.verdicts import DID_NOT_RUN
from pytest_gpt.search.space import Space
from pytest_gpt.search.strategy import Evaluator, Strategy
from pytest_gpt.store.journal import Measurement

Setting = tuple[str, str]
"""A knob and a value."""

_MOVED = 1.04
"""A smaller difference between two builds is taken for noise."""
_SURELY_MOVED = 1.06
"""A larger one is followed up, however wide its interval."""
_LINKS_AT_ONCE = 4
"""How many links of a chain are built side by side. Those after one that breaks are wasted."""


class ScreenSearch(Strategy):
    margin = 1.0
    adaptive = True
    needs_gains = True

    def __init__(self, space: Space) -> None:
        self._space = space
        self._changes: list[Setting] = []
        for term in space.terms:
            self._changes += [(term.knob, value) for value in term.values if value != space.baseline[term.knob]]
        self._screen: Screen | None = None
        self.default_route = space.baseline
        self.baseline = space.baseline

    def plan(self) -> tuple[list[Route], list[str]]:
        if not self._changes:
            return [self.baseline], []
        routes = [self.baseline, *(self.baseline | dict(group) for group in _groups(self._changes))]
        return routes, ["the screen starts with these; the rest depends on what it measures"]

    def run(self, evaluator: Evaluator, pinned_route: Route | None) -> None:
        start, *_ = evaluator.measure([self.baseline, *self._space.pinned_if_allowed(pinned_route)])
        # Nothing can be compared with a baseline that fails, so look for a route that passes.
        planned, _ = self.plan()
        for routes in (planned, list(self._space.fast())):
            if not evaluator.fits(start):
                start = next(filter(evaluator.fits, evaluator.measure(routes)), start)
        if evaluator.fits(start):
            self._screen = Screen(evaluator, start, self._changes)
            self._screen.run()

    def reasons(self, route: Route) -> list[str]:
        if self._screen is None:
            return []
        return self._screen.reasons(route)


@dataclass(frozen=True)
class Comparison:
    """Two builds, and the changes that lead from one to the other."""

    before: Measurement
    """Always a route that passes."""
    changes: Sequence[Setting]
    after: Measurement
    broken: bool = False
    """Whether `after` does not run, or is not accurate enough."""
    partners: Sequence[Setting] = ()
    """Changes in `before` that gain only together with one of `changes`."""

    @property
    def effect(self) -> Ratio:
        """The time after over the time before."""
        if self.broken:
            return Ratio(math.inf, math.inf, math.inf)
        if self.after.identity == self.before.identity:
            return Ratio(1, 1, 1)
        after = self.after.timed
        before = self.before.timed
        high = after.high / before.low if before.low else math.inf
        return Ratio(after.value / before.value, after.low / before.high, high)

    @property
    def factor(self) -> float:
        return self.effect.value

    @property
    def noise(self) -> float:
        """The factor within which `effect` means nothing."""
        if self.broken:
            return _MOVED
        spread = math.sqrt(self.effect.high / self.factor)  # The interval adds up two builds', so half is enough.
        return min(max(_MOVED, spread), _SURELY_MOVED)

    @property
    def gains(self) -> bool:
        return self.factor * self.noise < 1

    @property
    def harms(self) -> bool:
        """Whether `after` is clearly slower, or broken."""
        return self.factor > self.noise

    @property
    def with_partners(self) -> list[Setting]:
        """All that a route needs for this effect."""
        return [*self.partners, *self.changes]


class Screen:
    """Finds which of some changes make a route faster. It has no randomness, so it resumes where it was cut."""

    def __init__(self, evaluator: Evaluator, start: Measurement, changes: Sequence[Setting]) -> None:
        """`start` is timed and passes. A knob's values are next to each other in `changes`."""
        self._evaluator = evaluator
        self._start = start
        self.best = start
        route = start.route
        self._changes = [(knob, value) for knob, value in changes if route.get(knob) != value]
        self._order = list(dict.fromkeys([*route, *(knob for knob, _ in changes)]))
        """Knobs are always written in this order, so that a route has one text and is built once."""
        self._kept: dict[str, str] = {}
        """What `best` adds to `start`."""
        self._found: dict[Setting, Comparison] = {}
        """The changes whose effect was measured singly."""
        self._untried: set[Setting] = set()
        """The second halves of groups whose first half broke. Few of them matter, so they share a build."""
        self._quiet: list[Comparison] = []
        """The groups that showed nothing. A gain and a harm in one of them may have cancelled."""
        self._finished = False

    def run(self) -> None:
        self._narrow(self._compare([(self._start, group) for group in _groups(self._changes)]))
        # A gain and a harm in one group can cancel, and two knobs may gain only together.
        chain = self._chain(self._regrouped(list(filter(self._is_quiet, self._changes))))
        self._narrow(chain)
        if any(link.harms for link in chain):  # That link may have held one of such a pair.
            self._narrow(self._chain([self._changes]))
        # A harm can turn into a gain beside the gains.
        harms = {knob: value for knob, value in self._harms() if knob not in self._kept}
        if harms and self._kept:
            self._narrow(self._compare([(self.best, list(harms.items()))]))
        self._finished = True

    def reasons(self, winner: Route) -> list[str]:
        """A line for each change that had an effect, the greatest gain first, and one for all the others."""
        clear = {change: found for change, found in self._found.items() if found.gains or found.harms}
        lines = [_described(found, winner) for found in _best_first(clear.values())]
        rest = [change for change in self._changes if change not in clear]
        if not rest:
            return lines
        summary = counted(len(rest), "other value" if lines else "value")
        if self._finished:
            summary += " made no clear difference"
        else:
            summary += " had shown no effect when the screen was cut"
        taken = sum(change in winner.items() for change in rest)
        if taken:
            summary += f"; the winner has {taken} of them"
        return [*lines, summary]

    def _narrow(self, comparisons: list[Comparison]) -> None:
        """Halve the comparisons that show a difference, down to single changes, and adopt the gains among those."""
        not_adopted = []
        waiting = comparisons
        while True:
            # A quiet group is looked at again: if one of its changes has turned out to harm, another must gain.
            known = [*waiting, *self._quiet]
            waiting = [one for one in known if self._has_news(one)]
            self._quiet = [one for one in known if len(one.changes) > 1 and not self._has_news(one)]
            if not waiting:
                break
            gaining = [one for one in waiting if self._gains_unexpectedly(one)]
            chosen = gaining or waiting  # Gains go first, so a search that is cut has most of them.
            groups = [one for one in chosen if len(one.changes) > 1]
            if groups:
                waiting = [one for one in waiting if one not in groups] + self._halves(groups)
                continue
            waiting = [one for one in waiting if one not in chosen]
            if not gaining:
                chosen = [self._apart_from_gains(harm) for harm in chosen]
            self._found |= {single.changes[0]: single for single in chosen}
            not_adopted += self._adopt(_best_first(single for single in chosen if single.gains))
        untried = [change for change in self._changes if change in self._untried]
        if untried:
            self._untried.clear()
            self._narrow(self._compare([(self.best, group) for group in self._regrouped(untried)]))
        for gain in not_adopted:  # Last, when no harm can hide the partner.
            self._find_partner(gain)

    def _regrouped(self, changes: Sequence[Setting]) -> list[list[Setting]]:
        """Few groups of like sizes, in which no two changes shared a quiet group before, or are values of one knob."""
        met = {change: {other for other in changes if other[0] == change[0]} for change in changes}
        fewest = 1
        for quiet in self._quiet:
            members = met.keys() & quiet.changes
            fewest = max(fewest, len(members))
            for change in members:
                met[change] |= members
        groups: list[list[Setting]] = [[] for _ in range(fewest)]
        for change in changes:
            free = [group for group in groups if met[change].isdisjoint(group)]
            if free:
                min(free, key=len).append(change)
            else:
                groups.append([change])
        return groups

    def _halves(self, comparisons: Sequence[Comparison]) -> list[Comparison]:
        """Split each comparison in two, by a build with the first half of its changes."""
        firsts = self._compare([(whole.before, whole.changes[: len(whole.changes) // 2]) for whole in comparisons])
        halves = []
        for whole, first in zip(comparisons, firsts, strict=True):
            halves.append(replace(first, partners=whole.partners))
            rest = whole.changes[len(first.changes) :]
            if first.broken:
                self._untried.update(rest)
            else:
                halves.append(replace(whole, before=first.after, changes=rest))
        return halves

    def _chain(self, groups: Iterable[Sequence[Setting]]) -> list[Comparison]:
        """Add the changes of no known effect to the best route, group upon group, so that any two of them meet."""
        waiting: list[list[Setting]] = []
        for group in groups:
            quiet = [change for change in group if self._is_quiet(change)]
            if quiet:
                waiting.append(quiet)
        links = []
        last = self.best
        while waiting:
            piled_up = accumulate(waiting[:_LINKS_AT_ONCE])
            for link in self._compare([(last, changes) for changes in piled_up]):
                links.append(replace(link, before=last, changes=waiting.pop(0)))
                if link.broken:
                    break
                last = link.after
        return links

    def _apart_from_gains(self, harm: Comparison) -> Comparison:
        """Measure a harm again without the adopted gains, since it may be a greater gain that clashes with one."""
        if self._kept.items().isdisjoint(harm.before.route.items()):
            return harm
        (alone,) = self._compare([(self._start, harm.changes)])
        if alone.gains:
            return alone
        return harm

    def _adopt(self, gains: Sequence[Comparison]) -> list[Comparison]:
        """Add gains to the best route: together if they add up, else one by one. Return those that did not help it."""
        together = [change for gain in gains for change in gain.with_partners]
        knobs_differ = len(dict(together)) == len(together)
        if len(gains) > 1 and knobs_differ:
            expected = math.prod(gain.factor for gain in gains)
            if self._keep(self._kept | dict(together), most=expected * _MOVED):
                return []
        return [gain for gain in gains if not self._adopt_one(gain)]

    def _adopt_one(self, gain: Comparison) -> bool:
        """Add one gain to the best route; if need be, in place of a smaller gain that it was not measured with."""
        kept = self._kept | dict(gain.with_partners)
        seen_with = gain.after.route.items()
        rivals = [change for change in self._kept.items() if change in self._found and change not in seen_with]
        smaller = [change for change in rivals if gain.factor < self._found[change].factor]
        if self._keep(kept):
            return True
        return any(self._keep(dict(kept.items() - {dropped})) for dropped in smaller)

    def _find_partner(self, gain: Comparison) -> None:
        """Look for a change that a gain needs beside it, among those that it was measured with."""
        changes = gain.with_partners
        seen_with = gain.before.route.items()
        company = [one for one in self._changes if one in seen_with and one not in changes and self._is_quiet(one)]
        alone = self._against_best(self._kept | dict(changes))
        if company and not alone.harms:  # If it harms, it lacks no partner but clashes with a gain.
            (wider,) = self._compare([(alone.after, company)])
            self._narrow([replace(wider, partners=changes)])

    def _keep(self, kept: KnobValues, most: float = 1.0) -> bool:
        """Make the start with these changes the best route, if it is clearly faster and passes the holdout.

        It must also take under `most` times as long as the best route so far.
        """
        tried = self._against_best(kept)
        if tried.factor >= min(most, 1 / GAIN):
            return False
        needs_race = tried.effect.high * _MOVED >= 1
        if needs_race and not self._evaluator.is_faster(tried.after, self.best):
            return False
        if not self._evaluator.admit(tried.after):
            return False
        self._kept = dict(kept)
        self.best = tried.after
        return True

    def _against_best(self, kept: KnobValues) -> Comparison:
        """Build the start with these changes, and compare it with the best route."""
        (built,) = self._compare([(self._start, list(kept.items()))])
        return Comparison(self.best, (), built.after, built.broken)

    def _compare(self, wanted: Sequence[tuple[Measurement, Sequence[Setting]]]) -> list[Comparison]:
        """Build each row's route with these changes, in one batch."""
        routes = []
        for before, changes in wanted:
            route = before.route | dict(changes)
            routes.append({knob: route[knob] for knob in self._order if knob in route})
        rows = self._evaluator.measure(routes)
        return [
            Comparison(before, changes, after, broken=not self._evaluator.fits(after))
            for (before, changes), after in zip(wanted, rows, strict=True)
        ]

    def _is_quiet(self, change: Setting) -> bool:
        """Whether a change has shown no effect so far, and the best route leaves its knob free."""
        knob, _ = change
        return change not in self._found and knob not in self._kept

    def _has_news(self, comparison: Comparison) -> bool:
        """Whether it shows a gain or a new harm. A known harm that has grown is of no interest."""
        if self._gains_unexpectedly(comparison):
            return True
        return comparison.harms and self._found.keys().isdisjoint(comparison.changes)

    def _gains_unexpectedly(self, comparison: Comparison) -> bool:
        """Whether it gains, beyond the harm that its changes are known to do. Each of those adds its own noise."""
        known = [factor for change, factor in self._harms().items() if change in comparison.changes]
        noise = math.pow(comparison.noise, math.sqrt(len(known) or 1))
        return comparison.factor * noise < math.prod(known)

    def _harms(self) -> dict[Setting, float]:
        """The changes that are known to slow a route down, each with its factor."""
        return {change: found.factor for change, found in self._found.items() if found.factor > 1 and not found.broken}


def _best_first(comparisons: Iterable[Comparison]) -> list[Comparison]:
    return sorted(comparisons, key=lambda comparison: comparison.factor)


def _groups(changes: Sequence[Setting]) -> list[Sequence[Setting]]:
    """The first groups, dealt like cards, so that neighbours, and above all the values of one knob, are apart."""
    # In simulations of 200 knobs, groups of 8 took the fewest builds.
    fewest = min(len(changes), math.ceil(math.sqrt(3 * len(changes))))
    count = max([fewest, *Counter(knob for knob, _ in changes).values()])
    return [changes[first::count] for first in range(count)]


def _described(found: Comparison, winner: KnobValues) -> str:
    """What a single change does, in a line."""
    ((knob, value),) = found.changes
    if found.broken:
        fault = "does not run" if found.after.status in DID_NOT_RUN else "is not accurate enough"
        line = f"{knob}={value} {fault}"
        if found.after.message:
            line += f": {found.after.message}"
        return line
    effect = found.effect
    line = f"{knob}={value} takes {effect.value:.2f} ({effect.low:.2f}-{effect.high:.2f}) times as long"
    for partner, setting in found.partners:
        line += f", with {partner}={setting}"
    if found.gains and winner.get(knob) != value:
        line += ", but is not in the winner"
    return line
