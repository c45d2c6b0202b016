"""Under one low-precision recipe: the cheapest set of layers to keep in a wider type."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pytest_gpt.core.race import GAIN
from pytest_gpt.core.routes import REST, Route, of_part, parse_route, split, within
from pytest_gpt.core.trials import LayerLoss
from pytest_gpt.models import layers
from pytest_gpt.search.strategy import Evaluator
from pytest_gpt.store.journal import Measurement

_MOST_RELEASES = 8
_MOST_AIMS = 6
_TIGHTER = 0.8
_LEAST_SHARE, _MOST_SHARE = 0.05, 20.0
"""A loss that moves in jumps may be 0 or infinite by chance."""


@dataclass(frozen=True)
class _Unit:
    """A layer, or a family of layers that repeat."""

    knob: str
    gain: float
    """The time that its low precision saves, as a share of the default route's."""
    cost: float
    """The share of the tolerance that it takes when it alone is in low precision."""


class LayerSearch:
    def __init__(self, evaluator: Evaluator, whole: Measurement, names: Mapping[str, list[str]], margin: float) -> None:
        """`whole` has the whole graph in low precision, and `names` are its layers by part."""
        self._evaluator = evaluator
        self._whole = whole
        route = parse_route(whole.route)
        self._floor = {knob: value for knob, value in route.items() if layers.PREFIX in knob}
        """The layers that even the type of the rest is too narrow for."""
        self._recipe = {knob: value for knob, value in route.items() if knob not in self._floor}
        self._precisions = {p: self._recipe[knob] for p in names if (knob := of_part(p, "-precision")) in self._recipe}
        self._families = {knob: own for part in self._precisions for knob, own in _families(part, names[part]).items()}
        """Each one's knob, with the knobs of its layers."""
        self._scales: dict[str, tuple[float, float]] = {}
        self._aim = margin
        """The share of the tolerance that a mix may use on `data`."""
        self._slower: list[str] = []
        self._reasons: dict[str, str] = {}
        self._units: list[_Unit] = []

    def run(self, to_beat: float | None) -> None:
        """`to_beat` is the time of the best route so far."""
        gains = self._gains()
        if self._passes([]) or not gains:
            return
        if to_beat and not self._slower and self._whole.timed.low > to_beat:
            return
        for _ in range(_MOST_AIMS):
            units = self._units = self._by_cost_for_gain(gains)
            count = fewest(len(units), lambda count: self._fits(self._units[:count]))
            if count > len(units):
                return
            kept = self._released(units[:count])
            share = self._row(kept).projected or 0
            if self._passes(kept):
                return
            # The holdout wants more than the margin gave it. Its loss is not used, or the search would be fitted to it.
            self._aim = share * _TIGHTER
        while count < len(units):
            count = min(len(units), count + 1 + count // 4)
            if self._passes(units[:count]):
                return

    def led_to(self, route: Route) -> bool:
        """Whether a route has this search's recipe, whatever the type of its rest."""
        return all(route.get(knob) == value for knob, value in self._recipe.items() if split(knob)[1] != REST)

    def reasons(self) -> dict[tuple[str, str], str]:
        """Why to keep a layer, by its knob and the type that it is kept in."""
        return {(knob, self._wider(knob)): why for knob, why in self._reasons.items()}

    def losses(self) -> list[LayerLoss]:
        return [LayerLoss(unit.knob, float(f"{min(unit.cost, _MOST_SHARE):.3g}")) for unit in self._units]

    def _gains(self) -> dict[str, float]:
        """Time the graph with each family left in the wider type. One that is faster so stays there."""
        whole = self._whole
        assert whole.ratio is not None
        if len(self._families) < 2:
            return dict.fromkeys(self._families, 1.0)
        rows = self._evaluator.measure(
            [{**self._recipe, family: self._wider(family), **self._floor} for family in self._families]
        )
        # A small family's gain is lost in the noise, so each layer counts for a part of the average at least.
        least = max(1 - whole.ratio.value, 0.1) / sum(map(len, self._families.values())) / 3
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
        """The families, dearest first. Those that must give way are split into their layers."""
        families = self._priced(gains)
        total = sum(unit.cost for unit in families)
        # Losses do not quite add up, so the sum is scaled to what the whole graph measured.
        scale = self._whole.projected / total if self._whole.projected and 0 < total < math.inf else 1.0
        singles: dict[str, float] = {}
        kept = []
        for index, family in enumerate(families):
            members = self._families[family.knob]
            rest = sum(unit.cost for unit in families[index:]) * scale
            if len(members) > 1 and (index == 0 or rest > self._aim):
                singles.update(dict.fromkeys(members, family.gain / len(members)))
            else:
                kept.append(family)
        return _dearest_first([*kept, *self._priced(singles)])

    def _priced(self, gains: dict[str, float]) -> list[_Unit]:
        if (units := self._priced_smoothly(gains)) is None:
            units = []
            rows = self._evaluator.measure(list(map(self._alone, gains)), timed=False)
            for (knob, gain), row in zip(gains.items(), rows, strict=True):
                cost = math.inf if row.typical is None else row.typical
                effect = f"it takes {row.share:.0%} of the tolerance" if cost < math.inf else row.message
                self._reasons[knob] = f"alone in {self._precision(knob)}, {effect}"
                units.append(_Unit(knob, gain, cost))
        return _dearest_first(units)

    def _priced_smoothly(self, gains: dict[str, float]) -> list[_Unit] | None:
        """Each takes as much of its part's real loss as it has of its part's smooth one."""
        units = []
        for knob, gain in gains.items():
            if (loss := self._evaluator.smooth_loss(self._alone(knob))) is None:
                return None
            whole, share = self._scale(split(knob)[0])
            fraction = loss / whole if 0 < whole < math.inf else loss
            self._reasons[knob] = f"alone in {self._precision(knob)}, it gives {fraction:.0%} of the error in a call"
            units.append(_Unit(knob, gain, fraction * share))
        return units

    def _scale(self, part: str) -> tuple[float, float]:
        """The smooth loss and the share of the tolerance, with this part alone in low precision."""
        if part not in self._scales:
            route = self._alone(of_part(part, "-precision"))
            (row,) = self._evaluator.measure([route], timed=False)
            share = min(max(_MOST_SHARE if row.share is None else row.share, _LEAST_SHARE), _MOST_SHARE)
            self._scales[part] = self._evaluator.smooth_loss(route) or 0.0, share
        return self._scales[part]

    def _alone(self, knob: str) -> Route:
        recipe = {name: value for name, value in self._recipe.items() if split(name)[1] != REST}
        floats = {of_part(part, "-precision"): "fp32" for part in self._precisions}
        return {**recipe, **floats, knob: self._precision(knob)}

    def _precision(self, knob: str) -> str:
        return self._precisions[split(knob)[0]]

    def _wider(self, knob: str) -> str:
        return self._recipe.get(of_part(split(knob)[0], REST), "fp32")

    def _released(self, kept: list[_Unit]) -> list[_Unit]:
        """The last unit may have made an earlier one needless."""
        for unit in sorted(kept[:-1], key=lambda unit: unit.cost)[:_MOST_RELEASES]:
            fewer = [other for other in kept if other != unit]
            kept = fewer if self._fits(fewer) else kept
        return kept

    def _fits(self, kept: list[_Unit]) -> bool:
        row = self._row(kept)
        return self._evaluator.fits(row) and (row.projected or 0) <= self._aim

    def _row(self, kept: list[_Unit]) -> Measurement:
        return self._evaluator.measure([self._route(kept)], timed=False)[0]

    def _passes(self, kept: list[_Unit]) -> bool:
        """Whether it fits and passes the holdout. That makes it a candidate, so it is timed."""
        if not self._fits(kept):
            return False
        (row,) = self._evaluator.measure([self._route(kept)])
        return self._evaluator.fits(row) and self._evaluator.admit(row)

    def _route(self, kept: list[_Unit]) -> Route:
        knobs = {*self._slower, *(unit.knob for unit in kept)}
        route = dict(self._recipe)
        for family, members in self._families.items():
            own = [knob for knob in members if knob in knobs]
            whole = family in knobs or len(own) == len(members)
            route.update(dict.fromkeys([family] if whole else own, self._wider(family)))
        for part in filter(None, self._precisions):  # A part that keeps every layer is simply left as it is.
            if all(route.get(of_part(part, family)) == "fp32" for family in within(part, self._families)):
                route = {knob: v for knob, v in route.items() if not knob.startswith(of_part(part, "-precision"))}
        return route | self._floor


def fewest(most: int, will_do: Callable[[int], bool]) -> int:
    """The least count above 0 that will do, by doubling and then halving. One more than `most` if none will."""
    low, high = 0, min(1, most)
    while not will_do(high):
        if high == most:
            return high + 1
        low, high = high, min(2 * high, most)
    return bisect.bisect_left(range(high), True, low + 1, key=will_do) if high else 0


def _families(part: str, names: list[str]) -> dict[str, list[str]]:
    """A part without layers of its own counts as one."""
    found = {knob: list(map(layers.knob, members)) for knob, members in layers.families(names).items()}
    found = found or ({"-precision": ["-precision"]} if part else {})
    return {of_part(part, knob): [of_part(part, member) for member in members] for knob, members in found.items()}


def _dearest_first(units: list[_Unit]) -> list[_Unit]:
    return sorted(units, key=lambda unit: -unit.cost / unit.gain)
