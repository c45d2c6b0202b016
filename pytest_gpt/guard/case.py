"""A declaration, read and checked in full before anything is built."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pytest_gpt.backends.runtime import BackendInfo
from pytest_gpt.core import files, routes
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.identity import digest, function_name
from pytest_gpt.core.problem import Problem, nearest
from pytest_gpt.core.routes import SUPPLIED_ROUTE, Knob, Route, for_parts, of_part, within
from pytest_gpt.core.trials import LayerLosses
from pytest_gpt.data.paths import Paths
from pytest_gpt.guard import expression
from pytest_gpt.guard.budgets import Budgets
from pytest_gpt.guard.declaration import Declaration, Part
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.guard.supplied import SuppliedEngine
from pytest_gpt.models import groups as grouping
from pytest_gpt.models import layers
from pytest_gpt.models.onnx.precision.knobs import smallest
from pytest_gpt.models.opaque import NoModel
from pytest_gpt.models.source import ModelSource
from pytest_gpt.models.variants import load_variants
from pytest_gpt.search.auto import AutoSearch
from pytest_gpt.search.choice import strategy_for
from pytest_gpt.search.space import SEARCHES, Space
from pytest_gpt.search.strategy import Strategy
from pytest_gpt.store.matched import DETERMINISM, MatchedSet, Source
from pytest_gpt.store.pin import Outline, Pin
from pytest_gpt.worker.client import Worker
from pytest_gpt.workloads import scoring
from pytest_gpt.workloads.reading import WorkloadReader
from pytest_gpt.workloads.source_models import SourceModels
from pytest_gpt.workloads.workload import PartSource, Workload


@dataclass(frozen=True)
class Case:
    workload: Workload
    matched: MatchedSet
    backend: BackendInfo
    knobs: dict[str, Knob]
    space: Space
    max_routes: int
    own_engines: dict[str, SuppliedEngine]
    """By part."""
    source_models: SourceModels
    with_declared_shapes: set[str]
    """The parts that have `shapes=`."""

    @property
    def supplied(self) -> SuppliedEngine | None:
        """The user's own engine, if there is nothing left for us to build."""
        return SuppliedEngine.joined(self.own_engines) if self.matched.supplied else None

    def has_other_engines_than(self, pinned: Engine) -> bool:
        """Whether an `engine=` gives other bytes than its part of the pinned engine."""
        by_part = {part: engine.identity for part, engine in pinned.split().items()}
        return any(own.engine.identity != by_part.get(part) for part, own in self.own_engines.items())

    def receipt(self, engine: Engine) -> str:
        """Stands for `engine` as the work of today's `engine=` functions, which may build other bytes each time.

        Empty if any `engine=` is only a file.
        """
        builders = [own.builder for own in self.own_engines.values()]
        return digest([engine.identity, builders]) if builders and all(builders) else ""

    def strategy(self, before_retraining: LayerLosses | None = None) -> Strategy:
        """A new one, which has measured nothing."""
        if self.space.auto:
            recipes, footprint = self.backend.recipes, self.matched.footprint
            if self.backend.by_layer and (footprint.engine_mb or footprint.memory_mb):
                recipes = list(map(smallest, recipes))
            return AutoSearch(self.space, self.knobs, recipes, self._layers, before_retraining)
        return strategy_for(self.space, self.matched.search, self.max_routes)

    def check_route(self, route: Route) -> None:
        for part in dict.fromkeys(routes.split(knob)[0] for knob in route):
            if part not in self.workload.parts:
                raise routes.BadRoute(f'there is no part "{part}"' if part else "its knobs belong to no part")
            terms = routes.fixed_terms(within(part, route))
            expression.check_terms(terms, within(part, self.knobs), self.matched.platform, self.backend.by_layer)

    def check_groups(self) -> None:
        """This exports a PyTorch module, if the declaration names any of its nodes."""
        for part, source in self.workload.parts.items():
            named = [knob for knob in within(part, self.space.baseline) if knob.startswith(layers.PREFIX)]
            if self.backend.by_layer and (named or source.groups) and part not in self.own_engines:
                with _naming(part):
                    graphs = [self.workload.graph(part, model) for model in source.variants.values()]
                    _check_layers(named, [layer for graph in graphs for layer in graph.layers])
                    grouping.check_groups(source.groups, graphs)

    def _layers(self, route: Route) -> dict[str, list[str]]:
        """Of each part that is searched automatically."""
        workload, by_layer = self.workload, self.backend.by_layer
        return {
            part: workload.graph(part, workload.parts[part].variant(within(part, route))).layers if by_layer else []
            for part in self.space.auto
        }


@dataclass(frozen=True)
class _ReadPart:
    source: PartSource
    knobs: dict[str, Knob]
    space: Space
    words: list[str]
    """Of its routes, as a pin has them."""


def prepare(
    declared: Declaration,
    paths: Paths,
    worker: Worker,
    own_engines: dict[str, SuppliedEngine],
    pin: Pin | None,
    max_routes: int,
    runtimes: Runtimes,
    stack: ExitStack,
) -> Case:
    """What `pin` says of an unchanged model is not worked out again."""
    backend, declared_parts = worker.describe(), declared.by_part()
    budgets, search = Budgets.of(declared, declared_parts), _search(declared.search)
    supplied = own_engines.keys() == declared_parts.keys()
    parts = {}
    for name, part in declared_parts.items():
        with _naming(name):
            known = _outlines_of(name, pin.outlines if pin else {})
            variants = _variants(part, paths, backend, known, declared.run is not None)
            parts[name] = _read_part(part, variants, None if supplied else own_engines.get(name), paths, backend)
    plugins = _plugins(declared.plugins, paths) if backend.takes_plugins else []
    if plugins:  # A library cannot be unloaded, and the next guard must not pass on it.
        stack.callback(worker.close)

    models, sources = SourceModels(worker, runtimes, paths, plugins), {name: one.source for name, one in parts.items()}
    read = WorkloadReader(declared, declared_parts, sources, budgets.selections, models, pin, stack).read(
        own_engines.get("")
    )
    workload = read.workload
    latency, latencies = budgets.specs(read.selected)
    matched = MatchedSet(
        model={name: model.fingerprint for name, (_, model) in workload.models.items()},
        reference=next(iter(workload.models)),
        data=workload.data.source,
        holdout=workload.holdout.source if workload.holdout else None,
        tolerance=[rule.spec() for rule in workload.rules],
        latency=latency,
        routes=" ".join(of_part(name, word) for name, one in parts.items() for word in one.words),
        search=search,
        groups={of_part(name, group): globs for name, one in sources.items() for group, globs in one.groups.items()},
        shapes=read.shapes,
        platform=backend.device.platform,
        plugins=[Source(paths.shown(path), files.sha256(path)) for path in plugins],
        footprint=budgets.footprint,
        supplied=supplied,
        determinism=_determinism(declared, workload),
        scores=list(map(scoring.spec, workload.scores)),
        latencies=latencies,
        throughput=budgets.throughput,
        run=function_name(declared.run) if callable(declared.run) else "",
        parts=list(filter(None, parts)),
        witnesses=read.witnesses,
    )
    knobs = {knob: one for name, part in parts.items() for knob, one in for_parts([name], part.knobs).items()}
    space = Space.joined({name: part.space for name, part in parts.items()})
    shaped = {name for name, part in declared_parts.items() if part.shapes}
    case = Case(workload, matched, backend, knobs, space, max_routes, own_engines, models, shaped)
    case.strategy()  # It refuses too large a search.
    checked = pin and all(
        getattr(pin.matched, part) == getattr(matched, part) for part in ("model", "groups", "routes")
    )
    # For a module it waits for a build, which needs the export anyway.
    if not checked and not any(model.eager for _, model in workload.models.values()):
        case.check_groups()
    return case


@contextmanager
def _naming(part: str) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        problem.headline = f'part "{part}": {problem.headline}' if part else problem.headline
        raise


def _read_part(
    part: Part, variants: dict[str, ModelSource], own: SuppliedEngine | None, paths: Paths, backend: BackendInfo
) -> _ReadPart:
    groups = grouping.declared_groups(part.groups)
    auto, terms = expression.declared_terms(part.routes, backend.name, paths, groups)
    knobs = _knobs(backend, terms, groups, list(variants))
    words = [SUPPLIED_ROUTE] if own else [*(["auto"] if auto else []), *map(str, terms)]
    return _ReadPart(
        PartSource(variants, groups, own.engine if own else None), knobs, Space.of(terms, knobs, auto), words
    )


def _outlines_of(part: str, outlines: Mapping[str, Outline]) -> Mapping[str, Outline]:
    """By variant."""
    own = {name.partition(":")[2] or "default": one for name, one in outlines.items() if name.split(":")[0] == part}
    return own if part else outlines


def _variants(
    part: Part, paths: Paths, backend: BackendInfo, known: Mapping[str, Outline], in_a_loop: bool
) -> dict[str, ModelSource]:
    if part.model is None and part.engine is not None:
        if in_a_loop:
            raise Problem(
                "run= needs the model too, for the references", "Give the one that the engine was built from."
            )
        return {"default": NoModel()}
    variants = load_variants(part.model, paths, known, backend.formats)
    for model in variants.values():
        if part.engine is None and set(backend.formats).isdisjoint(model.formats):
            raise Problem(
                f"model: {backend.name} cannot build from {model.fingerprint.name}",
                f"Give a .{backend.formats[0]} file, or choose another backend.",
            )
    return variants


def _knobs(
    backend: BackendInfo, terms: list[routes.RouteTerm], groups: grouping.Groups, variants: list[str]
) -> dict[str, Knob]:
    """The backend's and the declaration's own, once the terms have been checked against them."""
    knobs = dict(backend.knobs)
    if backend.by_layer:
        knobs |= {f"-precision:{name}": knobs["-precision"] for name in groups}
        knobs = expression.with_layers(terms, knobs)
    knobs["-model"] = Knob(variants[0], tuple(variants))
    expression.check_terms(terms, knobs, backend.device.platform, backend.by_layer)
    return knobs


def _check_layers(knobs: list[str], known: list[str]) -> None:
    for knob in knobs:
        if not any(layers.covers(knob, layer) for layer in known):
            advice = nearest(knob, map(layers.knob, known)) if known else "No node multiplies by weights."
            raise Problem(f"routes: {knob} matches no layer", advice)


def _determinism(declared: Declaration, workload: Workload) -> str | None:
    level = declared.determinism
    if level is not None and not (isinstance(level, str) and level in DETERMINISM):
        raise Problem(f"determinism: there is no level {level!r}", nearest(str(level), filter(None, DETERMINISM)))
    if level == "batch" and (declared.run is not None or not workload.rules):
        raise Problem(
            'determinism: "batch" compares the rows of single calls by a Tolerance, and this guard has no such pair',
            'Use "repeat" here, and "batch" in a guard with a Tolerance and without run=.',
        )
    return level


def _search(declared: object) -> str:
    search = "mixed" if declared is None else str(declared)
    if search not in SEARCHES:
        raise Problem(f"search: there is no search {search!r}", nearest(search, SEARCHES))
    return search


def _plugins(declared: object, paths: Paths) -> list[Path]:
    listed = [] if declared is None else [declared] if isinstance(declared, str | os.PathLike) else declared
    if not isinstance(listed, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in listed):
        raise Problem(f"plugins: {declared!r} is not a list of paths", 'Write plugins=["libmy_plugin.so"].')
    resolved = [paths.resolve(os.fspath(path)) for path in listed]
    for path in resolved:
        files.require_file(path, paths.shown(path), "plugins")
    return resolved
