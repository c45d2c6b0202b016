"""`routes="auto"`: give each layer the cheapest type that the tolerance allows, then try the backend's other knobs.

The 16-bit floats go first. If one is faster than fp32, it is what the quantised recipes leave in floating point.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from pytest_gpt.core.identity import digest
from pytest_gpt.core.problem import counted
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.routes import REST, Knob, KnobValues, Route, for_parts, of_part, split, within
from pytest_gpt.core.trials import LayerLosses
from pytest_gpt.models import layers
from pytest_gpt.models.onnx.precision.knobs import for_graph
from pytest_gpt.models.source import Graph
from pytest_gpt.search import recipes, warm_start
from pytest_gpt.search.layer_search import LayerSearch
from pytest_gpt.search.screen import Screen
from pytest_gpt.search.space import Space
from pytest_gpt.search.strategy import Evaluator, Strategy
from pytest_gpt.store.journal import Measurement

_HALVES = ("fp16", "bf16")
_BLOCK8 = "block8"
_SEVEN_BITS = "-int8:reduce_range"
_FIRST_RECIPE_TIME = 1.25
"""A recipe is worth refining if it takes at most this many times as long as the best route so far."""
_LATER_RECIPE_TIME = 1 / 1.1
"""The same for each further recipe, which must promise a gain to be worth its builds."""
_MOST_RECIPES_REFINED = 2
_HOPELESS_SHARE = 10
"""A recipe that takes this many tolerances can keep so few layers that a mix is no faster than the wider recipe."""


class AutoSearch(Strategy):
    adaptive = True
    needs_gains = True

    def __init__(
        self,
        space: Space,
        knobs: Mapping[str, Knob],
        recipes: Sequence[KnobValues],
        graphs_of: Callable[[KnobValues], Mapping[str, Graph | None]],
        margin: float,
        before_retraining: LayerLosses | None = None,
        by_family: bool = False,
    ) -> None:
        """`recipes` are the backend's. `graphs_of` gives each part's graph, if its layers can have own precisions.

        `by_family` is for a workload in which each route takes long to judge.
        """
        self.margin = margin
        self._by_family = by_family
        self._space = space
        self._knobs = knobs
        self._recipes = recipes
        self._graphs_of = graphs_of
        self._earlier = before_retraining
        self._searches: list[LayerSearch] = []
        self._screen: Screen | None = None
        self._adjusted = False
        self.default_route = space.fixed
        self.baseline = space.baseline

    def plan(self) -> tuple[list[Route], list[str]]:
        note = "the automatic search starts with these; the rest depends on what it measures"
        return [self.default_route, *self._whole_graph_routes({})], [note]  # A plan must export no module.

    def run(self, evaluator: Evaluator, pinned_route: Route | None) -> None:
        pinned = self._space.pinned_if_allowed(pinned_route)
        evaluator.measure([self.default_route, *pinned])
        if pinned and self._earlier and self._earlier.graph == self._graph_digest():
            self._adjusted = warm_start.adjust(evaluator, pinned[0], self._earlier.dearest_first)
            if self._adjusted:
                self._try_7_bits(evaluator)
                return
        cures = self._advised_cures(evaluator)
        routes = [route | cures for route in self._whole_graph_routes(self._graphs_of(self.default_route))]
        self._refine(evaluator, [route for route in routes if self._is_half(route)])
        rest = self._half_for_the_rest(evaluator)
        self._refine(evaluator, [route | rest for route in routes if not self._is_half(route)])
        self._try_knobs(evaluator)
        self._try_7_bits(evaluator)

    def reasons(self, route: Route) -> list[str]:
        """Why each layer that this route keeps in a wider type is there, and what the runtime's own knobs did."""
        reasons = self._layer_reasons(route)
        lines = []
        if self._adjusted:
            lines.append("the graph is the pinned one, so the search only adjusted its mix")
        for name, value in route.items():
            if layers.PREFIX in name:
                why = reasons.get((name, value), "the pinned route has it so, and no other was clearly faster")
                lines.append(f"{self._layer_label(name, route)} stays in {value}: {why}")
        if self._screen:
            lines += self._screen.reasons(route)
        return lines

    def layer_losses(self, route: Route) -> LayerLosses | None:
        """What each layer lost by itself under this route's recipe. The pin keeps that for the next retraining."""
        if self._adjusted:
            return self._earlier
        if not self._precisions(route) or not self._has_layers(route):
            return None
        for search in reversed(self._searches):
            if search.led_to(route):
                return LayerLosses(self._graph_digest(), search.losses())
        return LayerLosses(self._graph_digest(), [])

    def _layer_reasons(self, route: KnobValues) -> dict[tuple[str, str], str]:
        """Why to keep a layer, by its knob and the type that it is kept in."""
        reasons: dict[tuple[str, str], str] = {}
        # The searches that led to this route go last, so that their reasons replace the others'.
        for search in sorted(self._searches, key=lambda search: search.led_to(route)):
            reasons |= search.reasons()
        if self._earlier and self._adjusted:
            for layer in self._earlier.dearest_first:
                kept_in = route.get(layer.knob, "")
                reasons[layer.knob, kept_in] = f"with earlier weights it took {layer.share:.0%} of the tolerance"
        return reasons

    def _layer_label(self, name: str, route: KnobValues) -> str:
        """What to call the layer that a knob sets. A family of layers gets its size too."""
        part, knob = split(name)
        label = of_part(part, knob.removeprefix(layers.PREFIX))
        if "#" not in knob:
            return label
        size = sum(layers.covers(knob, layer) for layer in self._layers_of(route).get(part, ()))
        return f"{label} ({counted(size, 'layer')})"

    def _layers_of(self, route: KnobValues) -> dict[str, list[str]]:
        return {part: graph.layers if graph else [] for part, graph in self._graphs_of(route).items()}

    def _graph_digest(self) -> str:
        """A digest of the layers' names, which a retraining leaves as it is."""
        return digest(self._layers_of(self.default_route))[:16]

    def _has_layers(self, route: KnobValues) -> bool:
        return any(self._layers_of(route).values())

    def _precisions(self, route: KnobValues) -> dict[str, str]:
        """The precision that a route gives to the whole of each searched part, where it gives one."""
        knobs = {part: of_part(part, "-precision") for part in self._space.auto}
        return {part: route[knob] for part, knob in knobs.items() if knob in route}

    def _whole_graph_routes(self, graphs: Mapping[str, Graph | None]) -> list[Route]:
        """All parts under their first recipe, then all under their second, and so on."""
        fixed = self._space.fixed
        by_part = [self._recipes_of(part, graphs.get(part)) for part in self._space.auto]
        routes = []
        for index in range(max(map(len, by_part), default=0)):
            route = fixed
            for own in by_part:
                if own:
                    route |= own[min(index, len(own) - 1)]  # A part that has run out keeps its last recipe.
            routes.append(route | fixed)  # What the user fixed overrules a recipe.
        return list(dict.fromkeys(routes))

    def _recipes_of(self, part: str, graph: Graph | None) -> list[KnobValues]:
        """The backend's recipes, for one part. If the expression lists precisions, only the recipes for those."""
        knob = of_part(part, "-precision")
        listed = next((term.values for term in self._space.terms if term.knob == knob), None)
        recipes = for_graph(self._recipes, graph.operators if graph else None)
        if not listed:
            return [for_parts([part], recipe) for recipe in recipes]
        chosen: list[KnobValues] = []
        for precision in listed:
            if precision != self._knobs[knob].default:
                known = [recipe for recipe in recipes if recipe.get("-precision") == precision]
                chosen += known or [{"-precision": precision}]
        return [for_parts([part], recipe) for recipe in chosen]

    def _advised_cures(self, evaluator: Evaluator) -> KnobValues:
        """Changes that the default engine's notes name, and that gain. What they cure would slow every recipe."""
        default, cures = evaluator.default, {}
        for name, value in self._options(default.route, lambda knob: knob.promising):
            if default.ratio and any(f"{split(name)[1]}={value}" in note for note in default.notes):
                (row,) = evaluator.measure([default.route | {name: value}])
                if evaluator.fits(row) and evaluator.is_faster(row, default):
                    cures[name] = value
        return cures

    def _is_half(self, route: KnobValues) -> bool:
        return any(value in _HALVES for value in self._precisions(route).values())

    def _half_for_the_rest(self, evaluator: Evaluator) -> KnobValues:
        """If a 16-bit type beat fp32, knobs that use it for whatever is not quantised.

        Layers that needed fp32 keep it.
        """
        route = self._best_half_route(evaluator)
        knobs: dict[str, str] = {}
        for part, value in self._precisions(route).items():
            if of_part(part, REST) not in self._space.fixed and value in self._allowed_rest(part):
                kept = {knob: own for knob, own in within(part, route).items() if knob.startswith(layers.PREFIX)}
                knobs |= for_parts([part], {REST: value, **kept})
        return knobs

    def _best_half_route(self, evaluator: Evaluator) -> KnobValues:
        """The fastest 16-bit route that beats the default and passes the holdout. It is empty if there is none."""
        for row in evaluator.ranked():
            route = row.route
            if self._is_half(route) and _time(row) * GAIN < 1 and evaluator.admit(row):
                return route
        return {}

    def _allowed_rest(self, part: str) -> Sequence[str]:
        """The types that a part's unquantised rest can have."""
        knob = self._knobs.get(of_part(part, REST))
        # A group shares the knob of the whole graph, so then `rest` is a group that the user named.
        if knob is None or knob is self._knobs[of_part(part, "-precision")]:
            return ()
        return knob.allowed

    def _refine(self, evaluator: Evaluator, routes: Sequence[KnobValues]) -> None:
        """Search the layers under the fastest of these recipes; then under another, if that one lost much speed."""
        evaluator.begin("comparing precisions", len(routes))
        rows = evaluator.measure(routes)
        if len(self._space.auto) == 1 and not (rows and self._has_layers(self.default_route)):
            return
        left = [row for row in rows if row.ratio and row.identity != evaluator.default.identity]
        left = [row for row in left if evaluator.is_deterministic(row)]
        left = [row for row in left if not self._is_hopeless(evaluator, rows, row)]
        most_time = _FIRST_RECIPE_TIME
        for refined in range(len(rows)):
            best = _best(evaluator)
            if best:  # While no route meets the budgets, any recipe may be the one.
                if refined >= _MOST_RECIPES_REFINED:
                    return
                left = [row for row in left if _time(row) <= _time(best) * most_time]
            if not left:
                return
            chosen = recipes.by_races(evaluator, left)
            self._search_layers(evaluator, chosen, best, self._safe_recipe(evaluator, rows, chosen))
            # One that loses as much and is no faster can help only with a budget, by its size.
            left = [
                row for row in left if row != chosen and (recipes.is_more_accurate(row, chosen) or not _best(evaluator))
            ]
            if self._by_family:  # The same families would have to stay under another recipe of the same type.
                left = [row for row in left if self._precisions(row.route) != self._precisions(chosen.route)]
            most_time = _LATER_RECIPE_TIME

    def _is_hopeless(self, evaluator: Evaluator, rows: Sequence[Measurement], row: Measurement) -> bool:
        return recipes.typical_loss(row) > _HOPELESS_SHARE and self._safe_recipe(evaluator, rows, row) is not None

    def _safe_recipe(self, evaluator: Evaluator, rows: Sequence[Measurement], chosen: Measurement) -> str | None:
        """`block8`, if it is accurate and faster than fp32: the type for layers that `chosen` is too narrow for."""
        for row in rows:
            is_block8 = set(self._precisions(row.route).values()) == {_BLOCK8}
            if is_block8 and row != chosen and row.ratio and _time(row) < 1 and evaluator.fits(row):
                return _BLOCK8
        return None

    def _search_layers(
        self, evaluator: Evaluator, recipe: Measurement, best: Measurement | None, wider: str | None
    ) -> None:
        """Make a recipe as accurate as its knobs allow, then look for the layers that must stay wider."""
        remedies = self._remedies(recipe.route)
        evaluator.begin("cutting the loss", sum(map(len, remedies)))
        whole = recipes.remedied(evaluator, recipe, remedies)
        search = LayerSearch(evaluator, whole, self._layers_of(whole.route), self.margin, wider, self._by_family)
        self._searches.append(search)  # Before it runs, so that a search that is cut still gives its reasons.
        to_beat = None
        if best and best.identity != whole.identity:
            to_beat = _time(best)
        search.run(to_beat)

    def _remedies(self, route: KnobValues) -> list[list[KnobValues]]:
        """For each knob that may cut the loss: its values, each set in all parts at once."""
        by_knob: dict[str, dict[str, dict[str, str]]] = {}
        for name, value in self._options(route, lambda knob: knob.remedies):
            if self._knobs[name].remedies:
                _, own = split(name)
                by_value = by_knob.setdefault(own, {})
                by_value.setdefault(value, {})[name] = value
        return [list(by_value.values()) for by_value in by_knob.values()]

    def _options(self, route: KnobValues, usual: Callable[[Knob], Sequence[str]]) -> Iterator[tuple[str, str]]:
        """The changes to a route that can have an effect: those that the expression lists, or else the usual ones."""
        auto = self._space.auto
        values = {name: usual(knob) for name, knob in self._knobs.items() if split(name)[0] in auto}
        for term in self._space.terms:
            values[term.knob] = term.values if term.variable else ()

        graphs, listed = self._graphs_of(route), {term.knob for term in self._space.terms}
        for name, options in values.items():
            part, own = split(name)
            knob = self._knobs[name]
            if own == "-precision" and part in auto:  # The recipes have settled it.
                continue
            if any(
                self._value(route, of_part(part, other)) not in needed.split("|") for other, needed in knob.only_with
            ):
                continue
            if name not in listed and not _acts_on(knob, graphs.get(part)):
                continue
            for value in options:
                if knob.meaning(value) != self._value(route, name):
                    yield name, value

    def _value(self, route: KnobValues, name: str) -> str | None:
        """The value that a knob has under a route, or None if the backend has no such knob."""
        knob = self._knobs.get(name)
        if knob is None:
            return None
        return knob.meaning(route.get(name, knob.default))

    def _try_knobs(self, evaluator: Evaluator) -> None:
        """Change one knob at a time, and keep what is faster in a race. The runtime's own are many, so screen them."""
        best = _best(evaluator)
        if best is None:
            return
        native = []
        changes: dict[tuple[str, str], dict[str, str]] = {}
        for name, value in self._options(best.route, lambda knob: knob.promising):
            if self._knobs[name].native:
                native.append((name, value))
            elif self._by_family:  # In all parts at once.
                changes.setdefault((split(name)[1], value), {})[name] = value
            else:
                changes[name, value] = {name: value}
        evaluator.begin("trying other knobs", len(changes) + len(native))
        for change in changes.values():
            (row,) = evaluator.measure([{**best.route, **change}])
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
        route = best.route
        options = self._options(route, lambda knob: knob.remedies)
        changes = {name: value for name, value in options if split(name)[1] == _SEVEN_BITS}
        evaluator.measure([route | changes])


def _acts_on(knob: Knob, graph: Graph | None) -> bool:
    if not knob.operators or graph is None or graph.operators is None:
        return True
    return not set(knob.operators).isdisjoint(graph.operators)


def _best(evaluator: Evaluator) -> Measurement | None:
    """The most accurate of the fastest routes that pass the holdout."""
    lead = _first_admitted(evaluator, evaluator.ranked())
    if lead is None:
        return None
    as_fast = [row for row in evaluator.ranked() if _time(lead) <= _time(row) <= _time(lead) * GAIN]
    return _first_admitted(evaluator, sorted(as_fast, key=lambda row: row.share or 0))


def _first_admitted(evaluator: Evaluator, rows: Sequence[Measurement]) -> Measurement | None:
    for row in rows:
        if evaluator.admit(row):
            return row
    return None


def _time(row: Measurement) -> float:
    """A route's time over the default route's."""
    return row.timed.value
