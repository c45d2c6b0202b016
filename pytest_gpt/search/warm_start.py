"""After a retraining: the pinned mix, moved along its layers' order until it just fits the new weights."""

from __future__ import annotations

from itertools import accumulate

from pytest_gpt.core.routes import REST, KnobValues, of_part, split, within
from pytest_gpt.core.trials import LayerLoss
from pytest_gpt.models import layers
from pytest_gpt.search.layer_search import fewest
from pytest_gpt.search.strategy import Evaluator

_MOST_RELEASES = 2
_MOST_GROWTH = 0.5
"""The share of the pinned mix's loss that may be removed by keeping more. Past it, the old order says too little."""


def adjust(evaluator: Evaluator, pinned: KnobValues, losses: list[LayerLoss]) -> bool:
    """Measure mixes near the pinned one, and say whether one passes. `losses` are the pin's, the costliest first."""
    route: KnobValues | None
    if _passes(evaluator, pinned):
        route = _with_fewer_kept(evaluator, pinned, losses)
    else:
        route = _with_more_kept(evaluator, pinned, losses)
    if route is None:
        return False
    (timed,) = evaluator.measure([route])
    return evaluator.fits(timed)


def _passes(evaluator: Evaluator, route: KnobValues) -> bool:
    (row,) = evaluator.measure([route], timed=False)
    return evaluator.fits(row) and evaluator.admit(row) and evaluator.has_room(row)


def _with_fewer_kept(evaluator: Evaluator, pinned: KnobValues, losses: list[LayerLoss]) -> KnobValues:
    """Put the kept layers that lose least in low precision, for as long as the mix passes."""
    cheapest_first = [layer.knob for layer in reversed(losses) if layer.knob in pinned]
    route = pinned
    for released in cheapest_first[:_MOST_RELEASES]:
        fewer = {knob: value for knob, value in route.items() if knob != released}
        if not _passes(evaluator, fewer):
            break
        route = fewer
    return route


def _with_more_kept(evaluator: Evaluator, pinned: KnobValues, losses: list[LayerLoss]) -> KnobValues | None:
    """Keep as few more layers as make the mix pass. None if that takes too many."""
    low = [layer for layer in losses if not _is_kept(layer.knob, pinned)]
    *before, total = accumulate((layer.share for layer in low), initial=0.0)
    keepable = [layer for layer, share in zip(low, before, strict=True) if share <= total * _MOST_GROWTH]
    count = fewest(len(keepable), lambda count: _passes(evaluator, _keeping(pinned, keepable[:count])))
    if count > len(keepable):
        return None
    return _keeping(pinned, keepable[:count])


def _is_kept(knob: str, route: KnobValues) -> bool:
    """Whether a route sets this layer, by itself or with its family."""
    part, own = split(knob)
    kept = [name for name in within(part, route) if name.startswith(layers.PREFIX)]
    return knob in route or any(layers.covers(name, layers.name_in(own)) for name in kept)


def _keeping(pinned: KnobValues, more: list[LayerLoss]) -> KnobValues:
    """The pinned route with these layers in the wider type too."""
    own = {knob: value for knob, value in pinned.items() if layers.PREFIX in knob}
    route = {knob: value for knob, value in pinned.items() if knob not in own}
    for layer in more:
        part, _ = split(layer.knob)
        route[layer.knob] = pinned.get(of_part(part, REST), "fp32")
    return route | own  # The pin's own layers go last, so that they win.
