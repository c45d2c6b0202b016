"""`routes="auto"`: choose a recipe, find the layers that must stay in fp32, then try the backend's other knobs."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from pytest_gpt.core.problem import counted
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.routes import Route, parse_route, text_of
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.layer_search import Cut, LayerSearch, measure
from pytest_gpt.guard.selection import admit
from pytest_gpt.guard.sweep import Sweep
from pytest_gpt.inputs import layers
from pytest_gpt.store.journal import Row

MARGIN = 0.9
"""The share of its tolerance that the winner may use on `data`, since unseen samples can be worse."""

_SAME_SPEED = 1.1
_HOPELESS = 1.25
_MOST_RECIPES_REFINED = 2


def recipes(case: Case) -> list[Route]:
    """The whole graph in each low precision, and int8 under each of the quantiser's recipes."""
    on_cpu = "dynamic" in case.knobs["-int8:mode"].allowed
    listed = next((term.values for term in case.space.terms if term.knob == "-precision"), None)
    found = []
    for precision in listed or (["int8"] if on_cpu else ["fp16", "bf16", "int8"]):
        if precision == "int8" and on_cpu:
            options = [
                {"-int8:mode": mode, "-int8:reduce_range": reduced}
                for mode in ("dynamic", "static")
                for reduced in ("off", "on")
            ]
            found += [{**case.space.fixed, "-precision": "int8", **option, **case.space.fixed} for option in options]
        elif precision != "fp32":
            found.append({**case.space.fixed, "-precision": precision})
    return list({text_of(route): route for route in found}.values())


class AutoSearch:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._case = sweep.bench.case
        self._searches: list[LayerSearch] = []
        sweep.margin = MARGIN

    def run(self, pinned_route: str | None) -> None:
        sweep = self._sweep
        pinned = [] if pinned_route is None else [parse_route(pinned_route)]
        with contextlib.suppress(Cut):
            measure(sweep, [self._case.default_route, *filter(self._case.space.allows, pinned)])
            self._refine(measure(sweep, recipes(self._case)))
            self._try_knobs()

    def explain(self, route: str) -> list[str]:
        """Why each layer that this route keeps in fp32 is there."""
        case, knobs = self._case, parse_route(route)
        reasons = {knob: why for search in self._searches for knob, why in search.reasons(knobs).items()}
        lines = []
        for knob in (knob for knob, value in knobs.items() if knob.startswith(layers.PREFIX) and value == "fp32"):
            known = case.graph(knobs.get("-model", case.matched.reference)).layers
            size = f" ({counted(sum(layers.covers(knob, name) for name in known), 'layer')})" if "#" in knob else ""
            why = reasons.get(knob, "the pinned route has it so, and no other was clearly faster")
            lines.append(f"{knob.removeprefix(layers.PREFIX)}{size} stays in fp32: {why}")
        return lines

    def _refine(self, rows: Sequence[Row]) -> None:
        """Of the recipes that are about the fastest, the most accurate; then the same among the other ones."""
        left = [row for row in rows if row.ratio and row.engine != self._sweep.default.engine]
        while left and len(self._searches) < _MOST_RECIPES_REFINED:
            fastest = min(map(_time, left))
            best = self._best()
            if best and fastest > _time(best) * (1 / _SAME_SPEED if self._searches else _HOPELESS):
                return
            alike = [row for row in left if _time(row) <= fastest * _SAME_SPEED]
            chosen = min(alike, key=lambda row: (row.share is None, row.share, _time(row)))
            left = [row for row in left if row not in alike]
            self._searches.append(LayerSearch(self._sweep, chosen))
            self._searches[-1].run()

    def _try_knobs(self) -> None:
        """One change at a time, each kept if it is faster in a race."""
        sweep, space = self._sweep, self._case.space
        best = self._best()
        if best is None:
            return
        values = {name: knob.promising for name, knob in self._case.knobs.items()}
        values.update({term.knob: term.values * term.variable for term in space.terms})
        values.pop("-precision")
        for name, options in values.items():
            for value in options:
                knob, route = self._case.knobs[name], parse_route(best.route)
                if knob.meaning(value) == knob.meaning(route.get(name, knob.default)):
                    continue
                (row,) = measure(sweep, [{**route, name: value}])
                if sweep.fits(row) and _time(row) * GAIN < _time(best) and row.engine != best.engine:
                    wins = sweep.bench.heats(sweep.engine(row), sweep.engine(best)).beats(1 / GAIN)
                    best = row if wins and admit(sweep, row) else best

    def _best(self) -> Row | None:
        """The most accurate of the fastest routes that pass the holdout."""
        sweep = self._sweep
        lead = next((row for row in sweep.ranked() if admit(sweep, row)), None)
        level = [row for row in sweep.ranked() if lead and _time(lead) <= _time(row) <= _time(lead) * GAIN]
        return next((row for row in sorted(level, key=lambda row: row.share or 0) if admit(sweep, row)), None)


def _time(row: Row) -> float:
    assert row.ratio is not None
    return row.ratio.value
