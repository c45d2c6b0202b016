"""Under one low-precision recipe: the cheapest set of layers to keep in a wider type."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pytest_gpt.core.race import GAIN
from pytest_gpt.core.routes import REST, KnobValues, of_part, split, within
from pytest_gpt.core.text import to_digits
from pytest_gpt.core.trials import LayerLoss
from pytest_gpt.models import layers
from pytest_gpt.search.recipes import typical_loss
from pytest_gpt.search.strategy import Evaluator
from pytest_gpt.store.journal import Measurement

_MOST_RELEASES = 8
"""How many kept layers are tried in low precision again, once a mix fits."""
_MOST_AIMS = 6
_TIGHTER = 0.8
"""After a mix fails the holdout, the next one aims at this much of its loss."""
_LEAST_SHARE = 0.05
_MOST_SHARE = 20.0
"""Bounds on a share of the tolerance. A loss that moves in jumps may be 0 or infinite by chance."""


@dataclass(frozen=True)
class _Unit:
    """A layer, or a family of layers that repeat."""

    knob: str
    gain: float
    """The time that its low precision saves, as a share of the default route's."""
    cost: float
    """The share of the tolerance that it takes when it alone is in low precision."""


class LayerSearch:
    def __init__(
        self,
        evaluator: Evaluator,
        whole: Measurement,
        names: Mapping[str, list[str]],
        margin: float,
        wider: str | None = None,
        by_family: bool = False,
    ) -> None:
        """`whole` has the whole graph in low precision, and `names` are its layers by part.

        Layers are kept in the type of the route's rest, or else in the quantised type `wider`. With `by_family`, no
        family is timed or split into its layers.
        """
        self._quantised_wider = wider
        self._by_family = by_family
        self._evaluator = evaluator
        self._whole = whole
        route = whole.route
        self._floor = {knob: value for knob, value in route.items() if layers.PREFIX in knob}
        """The layers that even the type of the rest is too narrow for."""
        self._recipe = {knob: value for knob, value in route.items() if knob not in self._floor}
        self._precisions: dict[str, str] = {}
        """The low precision of each part that has one."""
        self._families: dict[str, list[str]] = {}
        """Each family's knob, with the knobs of its layers."""
        for part, own in names.items():
            knob = of_part(part, "-precision")
            if knob in self._recipe:
                self._precisions[part] = self._recipe[knob]
                self._families |= _families(part, own)
        self._part_losses: dict[str, tuple[float, float]] = {}
        self._aim = margin
        """The share of the tolerance that a mix may use on `data`."""
        self._slower: list[str] = []
        """The families that low precision slows down."""
        self._reasons: dict[str, str] = {}
        self._units: list[_Unit] = []

    def run(self, to_beat: float | None) -> None:
        """Measure mixes until one passes. `to_beat` is the time of the best route so far."""
        # Each family is timed and priced, about two are split, and a bisection follows.
        sizes = sorted(map(len, self._families.values()), reverse=True)
        self._evaluator.begin("choosing layers", 2 * len(sizes) + sum(sizes[:2]) + _MOST_RELEASES)
        gains = self._gains()
        if self._passes([]) or not gains:
            return
        # Keeping layers only adds time, so a recipe that is behind already cannot win.
        if to_beat and not self._slower and self._whole.timed.low > to_beat:
            return
        for _ in range(_MOST_AIMS):
            self._units = self._by_cost_for_gain(gains)
            count = fewest(len(self._units), lambda count: self._fits(self._units[:count]))
            if count > len(self._units):
                return
            kept = self._without_needless(self._units[:count])
            share = self._row(kept).projected or 0
            if self._passes(kept):
                return
            if not self._evaluator.has_room(self._row(kept)):
                break
            # The holdout wants more than the margin gave it. Its loss is not used, or the search would be fitted to it.
            self._aim = share * _TIGHTER
        # No aim satisfied the holdout, or it is yet to be seen. So keep a quarter more each time.
        while count < len(self._units):
            count = min(len(self._units), count + 1 + count // 4)
            if self._passes(self._units[:count]):
                return

    def led_to(self, route: KnobValues) -> bool:
        """Whether a route has this search's recipe, whatever the type of its rest."""
        return all(route.get(knob) == value for knob, value in self._recipe.items() if split(knob)[1] != REST)

    def reasons(self) -> dict[tuple[str, str], str]:
        """Why to keep a layer, by its knob and the type that it is kept in."""
        return {(knob, self._wider(knob)): why for knob, why in self._reasons.items()}

    def losses(self) -> list[LayerLoss]:
        """The share of the tolerance that each layer or family takes by itself, to three digits."""
        return [LayerLoss(unit.knob, to_digits(min(unit.cost, _MOST_SHARE), 3)) for unit in self._units]

    def _gains(self) -> dict[str, float]:
        """The time that each family saves in low precision, found by timing the graph without it.

        A family that saves none is left out, and stays in the wider type.
        """
        whole = self._whole
        assert whole.ratio is not None
        if len(self._families) < 2 or self._by_family:
            return dict.fromkeys(self._families, 1.0)
        rows = self._evaluator.measure(
            [{**self._recipe, family: self._wider(family), **self._floor} for family in self._families]
        )
        # A small family's gain is lost in the noise, so each layer counts for a part of the average at least.
        whole_gain = max(1 - whole.ratio.value, 0.1)
        layer_count = sum(map(len, self._families.values()))
        least = whole_gain / layer_count / 3
        gains = {}
        for (family, members), row in zip(self._families.items(), rows, strict=True):
            ratio = row.ratio or whole.ratio
            looks_faster = ratio.value * GAIN < whole.ratio.value and ratio.high < whole.ratio.low
            if looks_faster and self._evaluator.is_faster(row, whole):
                self._slower.append(family)
                self._reasons[family] = f"it is slower in {self._precision(family)}"
            else:
                gains[family] = max(ratio.value - whole.ratio.value, least * len(members))
                self._reasons[family] = f"no route with it in {self._precision(family)} was clearly faster"
        return gains

    def _by_cost_for_gain(self, gains: dict[str, float]) -> list[_Unit]:
        """The families, with the most loss for their gain first. Those that must give way are split into layers."""
        families = self._priced(gains)
        if self._by_family:
            return families
        total = sum(unit.cost for unit in families)
        # Losses do not quite add up, so the sum is scaled to what the whole graph measured.
        scale = 1.0
        if self._whole.projected and 0 < total < math.inf:
            scale = self._whole.projected / total
        singles: dict[str, float] = {}
        kept = []
        for index, family in enumerate(families):
            members = self._families[family.knob]
            rest = sum(unit.cost for unit in families[index:]) * scale
            if len(members) > 1 and (index == 0 or rest > self._aim):
                singles.update(dict.fromkeys(members, family.gain / len(members)))
            else:
                kept.append(family)
        return _costliest_first([*kept, *self._priced(singles)])

    def _priced(self, gains: dict[str, float]) -> list[_Unit]:
        """These layers or families with what each costs in accuracy, the costliest first."""
        units = self._priced_by_smooth_loss(gains)
        if units is None:
            units = self._priced_by_real_loss(gains)
        return _costliest_first(units)

    def _priced_by_real_loss(self, gains: dict[str, float]) -> list[_Unit]:
        rows = self._evaluator.measure([self._alone(knob) for knob in gains], timed=False)
        units = []
        for (knob, gain), row in zip(gains.items(), rows, strict=True):
            cost = typical_loss(row)
            effect = row.message
            if cost < math.inf:
                effect = f"it takes {row.share:.0%} of the tolerance"
            self._reasons[knob] = f"alone in {self._precision(knob)}, {effect}"
            units.append(_Unit(knob, gain, cost))
        return units

    def _priced_by_smooth_loss(self, gains: dict[str, float]) -> list[_Unit] | None:
        """Each costs as much of its part's real loss as it has of its part's smooth one.

        None if the workload has no smooth loss, because its real one serves.
        """
        units = []
        for knob, gain in gains.items():
            loss = self._evaluator.smooth_loss(self._alone(knob))
            if loss is None:
                return None
            part, _ = split(knob)
            whole, share = self._losses_of_part(part)
            fraction = loss
            if 0 < whole < math.inf:
                fraction = loss / whole
            self._reasons[knob] = f"alone in {self._precision(knob)}, it gives {fraction:.0%} of the error in a call"
            units.append(_Unit(knob, gain, fraction * share))
        return units

    def _losses_of_part(self, part: str) -> tuple[float, float]:
        """The smooth loss and the share of the tolerance, with this part alone in low precision."""
        if part not in self._part_losses:
            route = self._alone(of_part(part, "-precision"))
            (row,) = self._evaluator.measure([route], timed=False)
            share = _MOST_SHARE
            if row.share is not None:
                share = min(max(row.share, _LEAST_SHARE), _MOST_SHARE)
            self._part_losses[part] = self._evaluator.smooth_loss(route) or 0.0, share
        return self._part_losses[part]

    def _alone(self, knob: str) -> KnobValues:
        """The route in which only this layer, family or part is in low precision."""
        recipe = {name: value for name, value in self._recipe.items() if split(name)[1] != REST}
        others = {of_part(part, "-precision"): self._quantised_wider or "fp32" for part in self._precisions}
        return {**recipe, **others, knob: self._precision(knob)}

    def _precision(self, knob: str) -> str:
        return self._precisions[split(knob)[0]]

    def _wider(self, knob: str) -> str:
        """The type that a layer has if it is kept out of low precision."""
        part, _ = split(knob)
        return self._quantised_wider or self._recipe.get(of_part(part, REST), "fp32")

    def _without_needless(self, kept: list[_Unit]) -> list[_Unit]:
        """Drop each unit that the mix fits without. The last one may have made an earlier one needless."""
        for unit in sorted(kept[:-1], key=lambda unit: unit.cost)[:_MOST_RELEASES]:
            fewer = [other for other in kept if other != unit]
            if self._fits(fewer):
                kept = fewer
        return kept

    def _fits(self, kept: list[_Unit]) -> bool:
        # Beside a wider quantised type, losses do add up, roughly. That spares the builds that cannot fit.
        if self._quantised_wider and sum(unit.cost for unit in self._units if unit not in kept) > 2 * self._aim:
            return False
        row = self._row(kept)
        return self._evaluator.fits(row) and (self._aim >= 1 or (row.projected or 0) <= self._aim)

    def _row(self, kept: list[_Unit]) -> Measurement:
        return self._evaluator.measure([self._route(kept)], timed=False)[0]

    def _passes(self, kept: list[_Unit]) -> bool:
        """Whether the search can end with it. One that fits is a candidate, so it is timed."""
        if not self._fits(kept):
            return False
        (row,) = self._evaluator.measure([self._route(kept)])
        return self._evaluator.fits(row) and self._evaluator.admit(row) and self._evaluator.has_room(row)

    def _route(self, kept: list[_Unit]) -> KnobValues:
        """The recipe, with these units and the slower families in the wider type."""
        knobs = {*self._slower, *(unit.knob for unit in kept)}
        route = dict(self._recipe)
        for family, members in self._families.items():
            own = [knob for knob in members if knob in knobs]
            if family in knobs or len(own) == len(members):
                own = [family]
            route.update(dict.fromkeys(own, self._wider(family)))
        for part in self._precisions:
            families = [of_part(part, family) for family in within(part, self._families)]
            # A part that keeps every layer is simply left as it is.
            if part and all(route.get(family) == "fp32" for family in families):
                prefix = of_part(part, "-precision")
                route = {knob: value for knob, value in route.items() if not knob.startswith(prefix)}
        return route | self._floor


def fewest(most: int, will_do: Callable[[int], bool]) -> int:
    """The least count above 0 that will do, by doubling and then halving. One more than `most` if none will."""
    too_few = 0
    count = min(1, most)
    while not will_do(count):
        if count == most:
            return most + 1
        too_few = count
        count = min(2 * count, most)
    if count == 0:
        return 0
    return bisect.bisect_left(range(count), True, lo=too_few + 1, key=will_do)


def _families(part: str, names: list[str]) -> dict[str, list[str]]:
    """The knob of each family in a part, with the knobs of its layers."""
    families = {}
    for knob, members in layers.families(names).items():
        families[of_part(part, knob)] = [of_part(part, layers.knob(member)) for member in members]
    if part and not families:  # A part without layers of its own counts as one layer.
        whole = of_part(part, "-precision")
        return {whole: [whole]}
    return families


def _costliest_first(units: list[_Unit]) -> list[_Unit]:
    return sorted(units, key=lambda unit: -unit.cost / unit.gain)
