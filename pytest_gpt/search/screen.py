"""`search="screen"`: change many knobs in each build, and halve only the groups that made a difference.

A `Step` is two builds and the changes between them. A build halfway splits it into two steps, so a knob's effect is
always the measured difference of two builds, and does not assume that effects add up.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pytest_gpt.core.problem import counted
from pytest_gpt.core.race import GAIN, Ratio
from pytest_gpt.core.routes import Route, parse_route
from pytest_gpt.core.verdicts import DID_NOT_RUN
from pytest_gpt.search.space import Space
from pytest_gpt.search.strategy import Evaluator, Strategy
from pytest_gpt.store.journal import Measurement

Change = tuple[str, str]
"""A knob and a value."""

_MOVED = 1.04
"""A step of less is taken for noise."""
_SURELY_MOVED = 1.06
"""A step of more is followed up, however wide its interval."""
_LINKS_AT_ONCE = 4
"""Enough to build side by side, and few are wasted after one that breaks."""


class ScreenSearch(Strategy):
    margin = 1.0
    adaptive = True
    needs_gains = True

    def __init__(self, space: Space) -> None:
        self._space = space
        self._changes = [(t.knob, value) for t in space.terms for value in t.values if value != space.baseline[t.knob]]
        self._screen: Screen | None = None
        self.default_route = self.baseline = space.baseline

    def plan(self) -> tuple[list[Route], list[str]]:
        routes = [self.baseline, *(self.baseline | dict(group) for group in _groups(self._changes))]
        return routes, ["the screen starts with these; the rest depends on what it measures"] if self._changes else []

    def run(self, evaluator: Evaluator, pinned_route: str | None) -> None:
        pinned = [] if pinned_route is None else [parse_route(pinned_route)]
        start, *_ = evaluator.measure([self.baseline, *filter(self._space.allows, pinned)])
        # Nothing can be compared with a baseline that fails, so look for a route that passes.
        for routes in (self.plan()[0], list(self._space.fast())):
            if not evaluator.fits(start):
                start = next(filter(evaluator.fits, evaluator.measure(routes)), start)
        if evaluator.fits(start):
            self._screen = Screen(evaluator, start, self._changes)
            self._screen.run()

    def reasons(self, route: str) -> list[str]:
        return self._screen.reasons(route) if self._screen else []


@dataclass(frozen=True)
class Step:
    before: Measurement
    """Always a route that passes."""
    changes: Sequence[Change]
    after: Measurement
    broken: bool = False
    """Whether `after` does not run, or is not accurate enough."""
    partners: Sequence[Change] = ()
    """Changes in `before` that gain only together with one of `changes`."""

    @property
    def effect(self) -> Ratio:
        """The time after over the time before."""
        if self.broken:
            return Ratio(math.inf, math.inf, math.inf)
        if self.after.identity == self.before.identity:
            return Ratio(1, 1, 1)
        after, before = self.after.timed, self.before.timed
        high = after.high / before.low if before.low else math.inf
        return Ratio(after.value / before.value, after.low / before.high, high)

    @property
    def factor(self) -> float:
        return self.effect.value

    @property
    def noise(self) -> float:
        """The factor within which `effect` means nothing. Its interval adds up two, so half of that is enough."""
        spread = 1 if self.broken else math.sqrt(self.effect.high / self.factor)
        return min(max(_MOVED, spread), _SURELY_MOVED)

    @property
    def gains(self) -> bool:
        return self.factor * self.noise < 1


class Screen:
    """Finds which of some changes make a route faster. It has no randomness, so it resumes where it was cut."""

    def __init__(self, evaluator: Evaluator, start: Measurement, changes: Sequence[Change]) -> None:
        """`start` is timed and passes. A knob's values are next to each other in `changes`."""
        self._evaluator = evaluator
        self._start = self.best = start
        route = parse_route(start.route)
        self._changes = [(knob, value) for knob, value in changes if route.get(knob) != value]
        self._order = list(dict.fromkeys([*route, *(knob for knob, _ in changes)]))
        self._kept: Route = {}
        """What `best` adds to `start`."""
        self._found: dict[Change, Step] = {}
        self._untried: set[Change] = set()
        """The second halves of steps whose first half broke. Few of them matter, so they share a build."""
        self._finished = False

    def run(self) -> None:
        groups = _groups(self._changes)
        self._narrow(self._steps([(self._start, group) for group in groups]))
        # A gain and a harm in one group can cancel, and two knobs may gain only together.
        chain = self._chain(_across(groups))
        self._narrow(chain)
        if any(link.factor > link.noise for link in chain):  # That link may have held one of such a pair.
            self._narrow(self._chain([self._changes]))
        # A harm can turn into a gain beside the gains.
        harms = {knob: value for knob, value in self._harms() if knob not in self._kept}
        if harms and self._kept:
            self._narrow(self._steps([(self.best, list(harms.items()))]))
        self._finished = True

    def reasons(self, route: str) -> list[str]:
        """What each change did that did anything, the greatest gain first."""
        winner = parse_route(route)
        clear = {change: step for change, step in self._found.items() if step.gains or step.factor > step.noise}
        lines = [_described(step, winner) for step in sorted(clear.values(), key=lambda step: step.factor)]
        if rest := [change for change in self._changes if change not in clear]:
            end = "made no clear difference" if self._finished else "had shown no effect when the screen was cut"
            taken = sum(change in winner.items() for change in rest)
            line = f"{counted(len(rest), 'other value' if lines else 'value')} {end}"
            lines.append(f"{line}; the winner has {taken} of them" if taken else line)
        return lines

    def _narrow(self, steps: list[Step]) -> None:
        """Halve the steps that moved, down to single changes. Gains go first, so a search that is cut has most."""
        lonely = []
        while steps := list(filter(self._moved, steps)):
            gaining = list(filter(self._surprises, steps))
            chosen = [step for step in gaining or steps if len(step.changes) > 1] or gaining or steps
            steps = [step for step in steps if step not in chosen]
            if len(chosen[0].changes) > 1:
                steps += self._halves(chosen)
                continue
            singles = chosen if gaining else list(map(self._apart_from_gains, chosen))
            self._found |= {step.changes[0]: step for step in singles}
            lonely += self._adopt(sorted((step for step in singles if step.gains), key=lambda step: step.factor))
        if untried := [change for change in self._changes if change in self._untried]:
            self._untried.clear()
            self._narrow(self._steps([(self.best, group) for group in _dealt(untried, 1)]))
        for step in lonely:  # Last, when no harm can hide the partner.
            self._find_partner(step)

    def _halves(self, steps: Sequence[Step]) -> list[Step]:
        firsts = self._steps([(step.before, step.changes[: len(step.changes) // 2]) for step in steps])
        halves = []
        for step, first in zip(steps, firsts, strict=True):
            halves.append(replace(first, partners=step.partners))
            rest = step.changes[len(first.changes) :]
            if first.broken:
                self._untried.update(rest)
            else:
                halves.append(replace(step, before=first.after, changes=rest))
        return halves

    def _chain(self, groups: Iterable[Sequence[Change]]) -> list[Step]:
        """Add the quiet changes to the best route, group upon group, so that any two of them meet."""
        waiting = [quiet for group in groups if (quiet := list(filter(self._is_quiet, group)))]
        steps, last = [], self.best
        while waiting:
            counts = range(1, min(len(waiting), _LINKS_AT_ONCE) + 1)
            for link in self._steps([(last, [change for group in waiting[:n] for change in group]) for n in counts]):
                steps.append(replace(link, before=last, changes=waiting.pop(0)))
                if link.broken:
                    break
                last = link.after
        return steps

    def _apart_from_gains(self, harm: Step) -> Step:
        """What looks like a harm beside a gain may be a greater gain that clashes with it."""
        if self._kept.items().isdisjoint(parse_route(harm.before.route).items()):
            return harm
        (alone,) = self._steps([(self._start, harm.changes)])
        return alone if alone.gains else harm

    def _adopt(self, gains: Sequence[Step]) -> list[Step]:
        """Add gains to the best route: together if they add up, else in this order. Return those that were none."""
        together = [change for step in gains for change in (*step.partners, *step.changes)]
        if len(gains) > 1 and len(dict(together)) == len(together):
            kept = self._kept | dict(together)
            if self._keep(kept, math.prod(step.factor for step in gains) * _MOVED):
                return []
        return [step for step in gains if not self._adopt_one(step)]

    def _adopt_one(self, step: Step) -> bool:
        """If need be, in place of a smaller gain that it was not seen with."""
        kept, seen_with = self._kept | dict([*step.partners, *step.changes]), parse_route(step.after.route).items()
        rivals = [change for change in self._kept.items() if change in self._found and change not in seen_with]
        smaller = [change for change in rivals if step.factor < self._found[change].factor]
        return any(self._keep(dict(kept.items() - {dropped})) for dropped in [None, *smaller])

    def _find_partner(self, step: Step) -> None:
        """For a gain that is none on the best route: it may need one of the changes that it was seen with."""
        gain, seen_with = [*step.partners, *step.changes], parse_route(step.before.route).items()
        company = [c for c in self._changes if c in seen_with and c not in gain and self._is_quiet(c)]
        added = self._build(self._kept | dict(gain))
        alone = Step(self.best, gain, added, not self._evaluator.fits(added))
        if company and alone.factor <= alone.noise:  # Else it clashes with a gain.
            self._narrow([replace(wider, partners=gain) for wider in self._steps([(added, company)])])

    def _keep(self, kept: Route, most: float = 1.0) -> bool:
        """Make that the best route if it is clearly faster, and takes at most `most` times as long."""
        evaluator, row = self._evaluator, self._build(kept)
        effect = Step(self.best, (), row, not evaluator.fits(row)).effect
        if effect.value >= min(most, 1 / GAIN):
            return False
        if not ((effect.high * _MOVED < 1 or evaluator.is_faster(row, self.best)) and evaluator.admit(row)):
            return False
        self._kept, self.best = kept, row
        return True

    def _build(self, kept: Route) -> Measurement:
        return self._steps([(self._start, list(kept.items()))])[0].after

    def _steps(self, wanted: Sequence[tuple[Measurement, Sequence[Change]]]) -> list[Step]:
        """Build each row's route with these changes, in one batch."""
        routes = [parse_route(before.route) | dict(changes) for before, changes in wanted]
        rows = self._evaluator.measure([{knob: r[knob] for knob in self._order if knob in r} for r in routes])
        return [Step(*asked, row, not self._evaluator.fits(row)) for asked, row in zip(wanted, rows, strict=True)]

    def _is_quiet(self, change: Change) -> bool:
        return change not in self._found and change[0] not in self._kept

    def _moved(self, step: Step) -> bool:
        """A known harm that has grown is of no interest."""
        return self._surprises(step) or (step.factor > step.noise and self._found.keys().isdisjoint(step.changes))

    def _surprises(self, step: Step) -> bool:
        """Whether it gains, beyond the harm that its changes are known to do. Each of those adds its own noise."""
        known = [factor for change, factor in self._harms().items() if change in step.changes]
        return step.factor * math.pow(step.noise, math.sqrt(len(known) or 1)) < math.prod(known)

    def _harms(self) -> dict[Change, float]:
        return {change: step.factor for change, step in self._found.items() if step.factor > 1 and not step.broken}


def _groups(changes: Sequence[Change]) -> list[Sequence[Change]]:
    """In simulations of 200 knobs, groups of 8 took the fewest builds."""
    return _dealt(changes, min(len(changes), math.ceil(math.sqrt(3 * len(changes)))))


def _dealt(changes: Sequence[Change], fewest: int) -> list[Sequence[Change]]:
    """Like cards, so that neighbours, and above all the values of one knob, are in different groups."""
    count = max([fewest, *Counter(knob for knob, _ in changes).values()])
    return [changes[first::count] for first in range(count)]


def _across(groups: Sequence[Sequence[Change]]) -> list[list[Change]]:
    """New groups, in which no two changes are together that were before."""
    crossed: list[list[Change]] = [[] for _ in range(max(map(len, groups), default=0))]
    for row, group in enumerate(groups):
        for column, change in enumerate(group):
            crossed[(row + column) % len(crossed)].append(change)
    return crossed


def _described(step: Step, winner: Route) -> str:
    ((knob, value),), effect = step.changes, step.effect
    if step.broken:
        fault = "does not run" if step.after.status in DID_NOT_RUN else "is not accurate enough"
        return ": ".join(filter(None, [f"{knob}={value} {fault}", step.after.message]))
    line = f"{knob}={value} takes {effect.value:.2f} ({effect.low:.2f}-{effect.high:.2f}) times as long"
    line += "".join(f", with {partner}={setting}" for partner, setting in step.partners)
    return f"{line}, but is not in the winner" if step.gains and winner.get(knob) != value else line
