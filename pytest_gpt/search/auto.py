"""`routes="auto"`: choose a recipe, find the layers that must stay in fp32, then try the backend's other knobs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from pytest_gpt.core.problem import counted
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.routes import Knob, Route, for_parts, of_part, parse_route, split, text_of
from pytest_gpt.core.search import Space
from pytest_gpt.gates.accuracy import SAFE_SHARE
from pytest_gpt.models import layers
from pytest_gpt.search.layer_search import LayerSearch
from pytest_gpt.search.screen import Screen
from pytest_gpt.search.strategy import Evaluator
from pytest_gpt.store.journal import Measurement

_SAME_SPEED = 1.1
_HOPELESS = 1.25
_MOST_RECIPES_REFINED = 2


class AutoSearch:
    margin = SAFE_SHARE
    adaptive = True
    needs_gains = True

    def __init__(
        self,
        space: Space,
        knobs: Mapping[str, Knob],
        recipes: Sequence[Route],
        layers_of: Callable[[Route], dict[str, list[str]]],
    ) -> None:
        """`recipes` are the backend's. `layers_of` gives the layers that can have a precision of their own, by part."""
        self._space, self._knobs, self._recipes, self._layers_of = space, knobs, recipes, layers_of
        self._searches: list[LayerSearch] = []
        self._screen: Screen | None = None
        self.default_route = space.fixed
        self.baseline = space.baseline

    def plan(self) -> tuple[list[Route], list[str]]:
        note = "the automatic search starts with these; the rest depends on what it measures"
        return [self.default_route, *self._whole_graph_routes()], [note]

    def run(self, evaluator: Evaluator, pinned_route: str | None) -> None:
        pinned = [] if pinned_route is None else [parse_route(pinned_route)]
        evaluator.measure([self.default_route, *filter(self._space.allows, pinned)])
        rows = evaluator.measure(self._whole_graph_routes())
        if rows and (len(self._space.auto) > 1 or any(self._layers_of(self.default_route).values())):
            self._refine(evaluator, rows)
        self._try_knobs(evaluator)

    def reasons(self, route: str) -> list[str]:
        """Why each layer that this route keeps in fp32 is there."""
        knobs = parse_route(route)
        reasons = {knob: why for search in self._searches for knob, why in search.reasons(knobs).items()}
        lines = []
        for full_name in (knob for knob, value in knobs.items() if layers.PREFIX in knob and value == "fp32"):
            part, knob = split(full_name)
            count = sum(layers.covers(knob, name) for name in self._layers_of(knobs).get(part, ()))
            size = f" ({counted(count, 'layer')})" if "#" in knob else ""
            why = reasons.get(full_name, "the pinned route has it so, and no other was clearly faster")
            lines.append(f"{of_part(part, knob.removeprefix(layers.PREFIX))}{size} stays in fp32: {why}")
        return lines + (self._screen.reasons(route) if self._screen else [])

    def _whole_graph_routes(self) -> list[Route]:
        """All parts under their first recipe, then all under their second, and so on."""
        fixed, by_part = self._space.fixed, list(filter(None, map(self._recipes_of, self._space.auto)))
        routes = [
            {**fixed, **{knob: v for own in by_part for knob, v in own[min(index, len(own) - 1)].items()}, **fixed}
            for index in range(max(map(len, by_part), default=0))
        ]
        return list({text_of(route): route for route in routes}.values())

    def _recipes_of(self, part: str) -> list[Route]:
        """The backend's; or, if the expression lists precisions, each of those under its recipes."""
        recipes, knob = list(self._recipes), of_part(part, "-precision")
        if listed := next((term.values for term in self._space.terms if term.knob == knob), None):
            recipes = [
                recipe
                for precision in listed
                if precision != self._knobs[knob].default
                for recipe in [r for r in recipes if r.get("-precision") == precision] or [{"-precision": precision}]
            ]
        return [for_parts([part], recipe) for recipe in recipes]

    def _refine(self, evaluator: Evaluator, rows: Sequence[Measurement]) -> None:
        """Of the recipes that are about the fastest, the most accurate; then the same among the other ones."""
        left = [row for row in rows if row.ratio and row.identity != evaluator.default.identity]
        left = list(filter(evaluator.is_deterministic, left))
        while left and len(self._searches) < _MOST_RECIPES_REFINED:
            fastest = min(map(_time, left))
            best = _best(evaluator)
            if best and fastest > _time(best) * (1 / _SAME_SPEED if self._searches else _HOPELESS):
                return
            alike = [row for row in left if _time(row) <= fastest * _SAME_SPEED]
            chosen = min(alike, key=lambda row: (row.share is None, row.share, _time(row)))
            left = [row for row in left if row not in alike]
            self._searches.append(
                LayerSearch(evaluator, chosen, self._layers_of(parse_route(chosen.route)), self.margin)
            )
            self._searches[-1].run()

    def _try_knobs(self, evaluator: Evaluator) -> None:
        """One change at a time, each kept if it is faster in a race. The runtime's own are many, and are screened."""
        best = _best(evaluator)
        if best is None:
            return
        auto = self._space.auto
        values = {name: knob.promising for name, knob in self._knobs.items() if split(name)[0] in auto}
        values.update({term.knob: term.values if term.variable else () for term in self._space.terms})
        for part in auto:
            values.pop(of_part(part, "-precision"), None)
        native = []
        for name, options in values.items():
            for value in options:
                knob, route = self._knobs[name], parse_route(best.route)
                if knob.meaning(value) == knob.meaning(route.get(name, knob.default)):
                    continue
                if knob.native:
                    native.append((name, value))
                    continue
                (row,) = evaluator.measure([{**route, name: value}])
                promising = evaluator.fits(row) and _time(row) * GAIN < _time(best) and row.identity != best.identity
                if promising and evaluator.is_faster(row, best) and evaluator.admit(row):
                    best = row
        if native:
            self._screen = Screen(evaluator, best, native)
            self._screen.run()


def _best(evaluator: Evaluator) -> Measurement | None:
    """The most accurate of the fastest routes that pass the holdout."""
    lead = next(filter(evaluator.admit, evaluator.ranked()), None)
    level = [row for row in evaluator.ranked() if lead and _time(lead) <= _time(row) <= _time(lead) * GAIN]
    return next(filter(evaluator.admit, sorted(level, key=lambda row: row.share or 0)), None)


def _time(row: Measurement) -> float:
    return row.timed.value
