"""After a retraining: the pinned mix, moved along its layers' order until it just fits the new weights."""

from __future__ import annotations

from itertools import accumulate

from pytest_gpt.core.routes import REST, Route, of_part, split
from pytest_gpt.core.trials import LayerLoss
from pytest_gpt.models import layers
from pytest_gpt.search.layer_search import fewest
from pytest_gpt.search.strategy import Evaluator

_MOST_RELEASES = 2
_MOST_GROWTH = 0.5
"""Of the loss that the pinned mix left in low precision. If more must go, the old order says too little."""


def adjust(evaluator: Evaluator, pinned: Route, losses: list[LayerLoss]) -> bool:
    """Whether that gave a mix that passes."""

    def passes(route: Route) -> bool:
        (row,) = evaluator.measure([route], timed=False)
        return evaluator.fits(row) and evaluator.admit(row)

    if passes(pinned):
        route = pinned
        for kept in [one.knob for one in reversed(losses) if one.knob in pinned][:_MOST_RELEASES]:
            fewer = {knob: value for knob, value in route.items() if knob != kept}
            if not passes(fewer):
                break
            route = fewer
    else:
        low = [one for one in losses if not _is_kept(one.knob, pinned)]
        *before, total = accumulate((one.share for one in low), initial=0.0)
        low = [one for one, share in zip(low, before, strict=True) if share <= total * _MOST_GROWTH]
        count = fewest(len(low), lambda count: passes(_keeping(pinned, low[:count])))
        if count > len(low):
            return False
        route = _keeping(pinned, low[:count])
    return evaluator.fits(evaluator.measure([route])[0])


def _is_kept(knob: str, route: Route) -> bool:
    part, own = split(knob)
    kept = [name for of, name in map(split, route) if of == part and name.startswith(layers.PREFIX)]
    return knob in route or any(layers.covers(name, layers.name_in(own)) for name in kept)


def _keeping(pinned: Route, more: list[LayerLoss]) -> Route:
    """The pin's own layers go last, so that they win."""
    own = {knob: value for knob, value in pinned.items() if layers.PREFIX in knob}
    added = {one.knob: pinned.get(of_part(split(one.knob)[0], REST), "fp32") for one in more}
    return {knob: value for knob, value in pinned.items() if knob not in own} | added | own
