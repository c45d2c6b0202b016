"""`routes="auto"`: give each layer the cheapest type that the tolerance allows, then try the backend's other knobs.

The 16-bit floats go first. If one is faster than fp32, it is what the quantised recipes leave in floating point.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from pytest_gpt.core.identity import digest
from pytest_gpt.core.problem import counted
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.routes import REST, Knob, Route, for_parts, of_part, parse_route, split, text_of, within
from pytest_gpt.core.trials import LayerLosses
from pytest_gpt.gates.accuracy import SAFE_SHARE
from pytest_gpt.models import layers
from pytest_gpt.search import recipes, warm_start
from pytest_gpt.search.layer_search import LayerSearch
from pytest_gpt.search.screen import Screen
from pytest_gpt.search.space import Space
from pytest_gpt.search.strategy import Evaluator, Strategy
from pytest_gpt.store.journal import Measurement

_HALVES = ("fp16", "bf16")
_SEVEN_BITS = "-int8:reduce_range"
_SAME_SPEED = 1.1
_HOPELESS = 1.25
_MOST_RECIPES_REFINED = 2


class AutoSearch(Strategy):
    margin = SAFE_SHARE
    adaptive = True
    needs_gains = True

    def __init__(
        self,
        space: Space,
        knobs: Mapping[str, Knob],
        recipes: Sequence[Route],
        layers_of: Callable[[Route], dict[str, list[str]]],
        before_retraining: LayerLosses | None = None,
    ) -> None:
        """`recipes` are the backend's. `layers_of` gives the layers that can have a precision of their own, by part."""
        self._space, self._knobs, self._recipes, self._layers_of = space, knobs, recipes, layers_of
        self._earlier = before_retraining
        self._searches: list[LayerSearch] = []
        self._screen: Screen | None = None
        self._adjusted = False
        self.default_route = space.fixed
        self.baseline = space.baseline

    def plan(self) -> tuple[list[Route], list[str]]:
        note = "the automatic search starts with these; the rest depends on what it measures"
        return [self.default_route, *self._whole_graph_routes()], [note]

    def run(self, evaluator: Evaluator, pinned_route: str | None) -> None:
        pinned = list(filter(self._space.allows, [] if pinned_route is None else [parse_route(pinned_route)]))
        evaluator.measure([self.default_route, *pinned])
        if pinned and self._earlier and self._earlier.graph == self._graph():
            self._adjusted = warm_start.adjust(evaluator, pinned[0], self._earlier.dearest_first)
            if self._adjusted:
                self._try_7_bits(evaluator)
                return
        routes = self._whole_graph_routes()
        self._refine(evaluator, list(filter(self._is_half, routes)))
        step = self._step(evaluator)
        self._refine(evaluator, [route | step for route in routes if not self._is_half(route)])
        self._try_knobs(evaluator)
        self._try_7_bits(evaluator)

    def reasons(self, route: str) -> list[str]:
        """Why each layer that this route keeps in a wider type is there."""
        knobs = parse_route(route)
        searches = sorted(self._searches, key=lambda search: search.led_to(knobs))
        reasons = {kept: why for search in searches for kept, why in search.reasons().items()}
        lines = ["the graph is the pinned one, so the search only adjusted its mix"] if self._adjusted else []
        if self._earlier and self._adjusted:
            for one in self._earlier.dearest_first:
                reasons[one.knob, knobs.get(one.knob, "")] = (
                    f"with earlier weights it took {one.share:.0%} of the tolerance"
                )
        for full_name, value in (kept for kept in knobs.items() if layers.PREFIX in kept[0]):
            part, knob = split(full_name)
            count = sum(layers.covers(knob, name) for name in self._layers_of(knobs).get(part, ()))
            size = f" ({counted(count, 'layer')})" if "#" in knob else ""
            why = reasons.get((full_name, value), "the pinned route has it so, and no other was clearly faster")
            lines.append(f"{of_part(part, knob.removeprefix(layers.PREFIX))}{size} stays in {value}: {why}")
        return lines + (self._screen.reasons(route) if self._screen else [])

    def layer_losses(self, route: str) -> LayerLosses | None:
        """Under the winner's recipe."""
        knobs = parse_route(route)
        if self._adjusted:
            return self._earlier
        if not (self._precisions(knobs) and any(self._layers_of(knobs).values())):
            return None
        own = [search.losses() for search in self._searches if search.led_to(knobs)]
        return LayerLosses(self._graph(), own[-1] if own else [])

    def _graph(self) -> str:
        return digest(self._layers_of(self.default_route))[:16]

    def _precisions(self, route: Route) -> Route:
        """By part."""
        return {part: route[knob] for part in self._space.auto if (knob := of_part(part, "-precision")) in route}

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

    def _is_half(self, route: Route) -> bool:
        return any(value in _HALVES for value in self._precisions(route).values())

    def _step(self, evaluator: Evaluator) -> Route:
        """The best 16-bit route, if it gains, as a type for the rest and the layers that stay in fp32 even so."""
        halves = [row for row in evaluator.ranked() if self._is_half(parse_route(row.route)) and _time(row) * GAIN < 1]
        route = next((parse_route(row.route) for row in halves if evaluator.admit(row)), {})
        step: Route = {}
        for part, value in self._precisions(route).items():
            if of_part(part, REST) not in self._space.fixed and value in self._allowed_rest(part):
                kept = {knob: own for knob, own in within(part, route).items() if knob.startswith(layers.PREFIX)}
                step |= for_parts([part], {REST: value, **kept})
        return step

    def _allowed_rest(self, part: str) -> Sequence[str]:
        """Nothing if the user has a group of that name."""
        knob = self._knobs.get(of_part(part, REST))
        return () if knob is None or knob is self._knobs[of_part(part, "-precision")] else knob.allowed

    def _refine(self, evaluator: Evaluator, routes: Sequence[Route]) -> None:
        """The fastest of these recipes; then another, if that has cost too much of its speed."""
        rows = evaluator.measure(routes)
        if len(self._space.auto) == 1 and not (rows and any(self._layers_of(self.default_route).values())):
            return
        left = [row for row in rows if row.ratio and row.identity != evaluator.default.identity]
        left = list(filter(evaluator.is_deterministic, left))
        for refined in range(_MOST_RECIPES_REFINED):
            best = _best(evaluator)
            if best:
                left = [row for row in left if _time(row) <= _time(best) * (1 / _SAME_SPEED if refined else _HOPELESS)]
            if not left:
                return
            chosen = recipes.by_races(evaluator, left)
            whole = recipes.remedied(evaluator, chosen, self._remedies(parse_route(chosen.route)))
            self._searches.append(LayerSearch(evaluator, whole, self._layers_of(parse_route(whole.route)), self.margin))
            self._searches[-1].run(_time(best) if best and best.identity != whole.identity else None)
            # One that loses as much and is no faster can help only with a budget, by its size.
            left = [
                row for row in left if row != chosen and (recipes.is_more_accurate(row, chosen) or not _best(evaluator))
            ]

    def _remedies(self, route: Route) -> list[list[Route]]:
        """For each knob that may cut the loss: its values, each set in all parts at once."""
        by_knob: dict[str, dict[str, Route]] = {}
        for name, value in self._options(route, lambda knob: knob.remedies):
            if self._knobs[name].remedies:
                by_knob.setdefault(split(name)[1], {}).setdefault(value, {})[name] = value
        return [list(changes.values()) for changes in by_knob.values()]

    def _options(self, route: Route, usual: Callable[[Knob], Sequence[str]]) -> Iterator[tuple[str, str]]:
        """The changes to a route that can have an effect: those that the expression lists, or else the usual ones."""
        auto = self._space.auto
        values = {name: usual(knob) for name, knob in self._knobs.items() if split(name)[0] in auto}
        values.update({term.knob: term.values if term.variable else () for term in self._space.terms})

        def now(name: str) -> str | None:
            return (
                self._knobs[name].meaning(route.get(name, self._knobs[name].default)) if name in self._knobs else None
            )

        for name, options in values.items():
            (part, own), knob = split(name), self._knobs[name]
            applies = all(now(of_part(part, other)) == value for other, value in knob.only_with)
            if applies and not (own == "-precision" and part in auto):
                yield from ((name, value) for value in options if knob.meaning(value) != now(name))

    def _try_knobs(self, evaluator: Evaluator) -> None:
        """One change at a time, each kept if it is faster in a race. The runtime's own are many, and are screened."""
        best = _best(evaluator)
        if best is None:
            return
        native = []
        for name, value in list(self._options(parse_route(best.route), lambda knob: knob.promising)):
            if self._knobs[name].native:
                native.append((name, value))
                continue
            (row,) = evaluator.measure([{**parse_route(best.route), name: value}])
            promising = evaluator.fits(row) and _time(row) * GAIN < _time(best) and row.identity != best.identity
            if promising and evaluator.is_faster(row, best) and evaluator.admit(row):
                best = row
        if native:
            self._screen = Screen(evaluator, best, native)
            self._screen.run()

    def _try_7_bits(self, evaluator: Evaluator) -> None:
        """If the best route is right only on a CPU with VNNI, give the finals a portable one to prefer."""
        best = _best(evaluator)
        if best is None or evaluator.is_portable(best):
            return
        route = parse_route(best.route)
        options = self._options(route, lambda knob: knob.remedies)
        changes = {name: value for name, value in options if split(name)[1] == _SEVEN_BITS}
        evaluator.measure([route | changes])


def _best(evaluator: Evaluator) -> Measurement | None:
    """The most accurate of the fastest routes that pass the holdout."""
    lead = next(filter(evaluator.admit, evaluator.ranked()), None)
    level = [row for row in evaluator.ranked() if lead and _time(lead) <= _time(row) <= _time(lead) * GAIN]
    return next(filter(evaluator.admit, sorted(level, key=lambda row: row.share or 0)), None)


def _time(row: Measurement) -> float:
    return row.timed.value
