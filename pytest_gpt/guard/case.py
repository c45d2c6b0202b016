"""A declaration, read and checked in full before anything is built."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pytest_gpt.backends import registry
from pytest_gpt.backends.runtime import BackendInfo
from pytest_gpt.core import files, routes
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.identity import digest
from pytest_gpt.core.problem import Problem, nearest
from pytest_gpt.core.routes import SUPPLIED_ROUTE, Knob, KnobValues, for_parts, of_part, within
from pytest_gpt.core.trials import LayerLosses
from pytest_gpt.data.paths import Paths
from pytest_gpt.data.row_calls import RowCalls
from pytest_gpt.guard import expression
from pytest_gpt.guard.declaration import Declaration, Part
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.limits import kinds, latency
from pytest_gpt.limits.accuracy.limit import SAFE_SHARE
from pytest_gpt.limits.latency import LatencyLimit
from pytest_gpt.limits.limit import Scope
from pytest_gpt.limits.resources import ResourceLimit
from pytest_gpt.models import groups as grouping
from pytest_gpt.models import layers
from pytest_gpt.models.onnx import custom_operators
from pytest_gpt.models.onnx.precision.knobs import smallest
from pytest_gpt.models.opaque import NoModel
from pytest_gpt.models.source import Graph, ModelSource
from pytest_gpt.models.variants import load_variants, share_nests
from pytest_gpt.search.auto import AutoSearch
from pytest_gpt.search.choice import strategy_for
from pytest_gpt.search.space import SEARCHES, Space
from pytest_gpt.search.strategy import Strategy
from pytest_gpt.store import assets as asset_files
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.blob import blob_of
from pytest_gpt.store.matched import MatchedSet, Source
from pytest_gpt.store.pin import ASSETS, Outline, Pin
from pytest_gpt.store.pins import DamagedBlob, PinStore
from pytest_gpt.worker.client import Worker
from pytest_gpt.workloads import scoring
from pytest_gpt.workloads.reading import ReadWorkload, WorkloadReader
from pytest_gpt.workloads.source_models import SourceModels
from pytest_gpt.workloads.supplied_engine import SuppliedEngine
from pytest_gpt.workloads.workload import PartSource, Workload


@dataclass(frozen=True)
class Case:
    workload: Workload
    worker: Worker
    matched: MatchedSet
    backend: BackendInfo
    knobs: dict[str, Knob]
    space: Space
    max_routes: int
    own_engines: dict[str, SuppliedEngine]
    """By part."""
    with_declared_shapes: set[str]
    """The parts that have `shapes=`."""
    assets: dict[str, Path]
    """By their paths in the folder of assets."""

    @property
    def supplied(self) -> SuppliedEngine | None:
        """The user's own engine, if there is nothing left for us to build."""
        if not self.matched.supplied:
            return None
        return SuppliedEngine.joined(self.own_engines)

    @property
    def max_regression(self) -> float:
        """How much slower than the pinned engine a new one may be, over all calls."""
        return self.matched.limit(LatencyLimit).latency.max_regression

    def has_other_engines_than(self, pinned: Engine) -> bool:
        """Whether an `engine=` gives other bytes than its part of the pinned engine."""
        by_part = {part: engine.identity for part, engine in pinned.split().items()}
        return any(own.engine.identity != by_part.get(part) for part, own in self.own_engines.items())

    def receipt(self, engine: Engine) -> str:
        """Stands for `engine` as the work of today's `engine=` functions, which may build other bytes each time.

        Empty if any `engine=` is only a file.
        """
        builders = [own.builder for own in self.own_engines.values()]
        if builders and all(builders):
            return digest([engine.identity, builders])
        return ""

    def strategy(self, before_retraining: LayerLosses | None = None) -> Strategy:
        """A new one, which has measured nothing."""
        if self.space.auto:
            recipes, generates = self.backend.recipes, bool(self.workload.next_token_logits)
            if generates:
                recipes = self.backend.recipes_for_generation
            if self.backend.by_layer and self.matched.limit(ResourceLimit).limits_bytes:
                recipes = list(map(smallest, recipes))
            # A stated confidence takes the place of a guessed margin.
            margin = 1 if self.workload.states_confidence else SAFE_SHARE
            return AutoSearch(self.space, self.knobs, recipes, self._graphs, margin, before_retraining, generates)
        return strategy_for(self.space, self.matched.search, self.max_routes)

    def check_route(self, route: KnobValues) -> None:
        for part in dict.fromkeys(routes.split(knob)[0] for knob in route):
            if part not in self.workload.parts:
                if part:
                    raise routes.BadRoute(f'there is no part "{part}"')
                raise routes.BadRoute("its knobs belong to no part")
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

    def _graphs(self, route: KnobValues) -> dict[str, Graph | None]:
        """Of each part that is searched automatically. None if the backend has no knobs for layers."""
        if not self.backend.by_layer:
            return dict.fromkeys(self.space.auto)
        parts = self.workload.parts
        return {part: self.workload.graph(part, parts[part].variant(within(part, route))) for part in self.space.auto}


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
    store: PinStore | None = None,
    labelled: bool = False,
) -> Case:
    """What `pin` says of an unchanged model is not worked out again. Samples that are `labelled` may have any key."""
    backend = worker.describe()
    declared_parts = declared.by_part(paths.scratch)
    selections = latency.selections(declared.keywords, declared_parts)
    search = _search(declared["search"])
    kinds.refuse_mistakes(declared.keywords)
    assets = asset_files.declared(declared["assets"], paths)
    if assets and ASSETS in map(str.casefold, declared_parts):
        raise Problem(f'parts: "{ASSETS}" cannot name a part, since the assets have that folder', "Rename the part.")
    supplied = own_engines.keys() == declared_parts.keys()
    parts = {}
    for name, part in declared_parts.items():
        with _naming(name):
            known = _outlines_of(name, pin.outlines if pin else {})
            variants = _variants(part, paths, backend, known, needs_model=declared["run"] is not None)
            own_engine = None if supplied else own_engines.get(name)
            parts[name] = _read_part(part, variants, own_engine, paths, backend)
    plugins = []
    if backend.takes_plugins:
        plugins = _plugins(declared["plugins"], paths, backend.name, is_named=declared["backend"] == backend.name)
    if plugins:  # A library cannot be unloaded, and the next guard must not pass on it.
        stack.callback(worker.close)

    shapes = {name: part.shapes for name, part in declared_parts.items()}
    sources = {name: one.source for name, one in parts.items()}
    share_nests(source.reference for source in sources.values())
    models = SourceModels(worker, runtimes.worker, paths, plugins)
    pinned_calls = partial(_pinned_calls, pin, store)
    reader = WorkloadReader(declared.keywords, shapes, sources, selections, models, pin, stack, pinned_calls, labelled)
    read = reader.read(own_engines.get(""))
    if read.assets:
        assets = asset_files.with_folder(assets, read.assets, paths)
    matched = _matched_set(declared, read, parts, search, backend, supplied, assets)
    knobs: dict[str, Knob] = {}
    for name, one in parts.items():
        knobs |= for_parts([name], one.knobs)
    space = Space.joined({name: one.space for name, one in parts.items()})
    shaped = {name for name, given in shapes.items() if given}
    case = Case(read.workload, worker, matched, backend, knobs, space, max_routes, own_engines, shaped, assets)
    case.strategy()  # It refuses too large a search.
    # For a module the check of its groups waits for a build, which needs the export anyway.
    has_module = any(model.eager for _, model in read.workload.models.values())
    if not has_module and not (pin and _has_the_groups_of(pin.matched, matched)):
        case.check_groups()
    return case


def _pinned_calls(pin: Pin | None, store: PinStore | None, split: str) -> RowCalls | None:
    if pin and store:
        with suppress(DamagedBlob), Archive(store.references(pin)) as references:  # The pin's status will say so.
            return RowCalls.stored(references, split)
    return None


def _matched_set(
    declared: Declaration,
    read: ReadWorkload,
    parts: Mapping[str, _ReadPart],
    search: str,
    backend: BackendInfo,
    supplied: bool,
    assets: Mapping[str, Path],
) -> MatchedSet:
    workload = read.workload
    scope = Scope(
        parts=list(parts),
        rules=[rule.spec() for rule in workload.rules],
        scores=[scoring.spec(score) for score in workload.scores],
        choices=read.choices,
        has_rows=workload.judges_raw_outputs,
    )
    groups: dict[str, list[str]] = {}
    for name, one in parts.items():
        groups |= for_parts([name], one.source.groups)
    return MatchedSet(
        model={name: model.fingerprint for name, (_, model) in workload.models.items()},
        reference=next(iter(workload.models)),
        data=workload.data.source,
        holdout=workload.holdout.source if workload.holdout else None,
        limits=kinds.declared(declared.keywords, scope),
        routes=" ".join(of_part(name, word) for name, one in parts.items() for word in one.words),
        search=search,
        groups=groups,
        shapes=read.shapes,
        platform=backend.device.platform,
        plugins=[Source(workload.paths.shown(path), files.sha256(path)) for path in workload.plugins],
        supplied=supplied,
        run=read.run,
        parts=[name for name in parts if name],
        witnesses=read.spot_checked,
        assets={name: blob_of(path) for name, path in assets.items()},
    )


def _has_the_groups_of(pinned: MatchedSet, today: MatchedSet) -> bool:
    """Whether the check of the groups and layers would come out as it did for the pin."""
    return (pinned.model, pinned.groups, pinned.routes) == (today.model, today.groups, today.routes)


@contextmanager
def _naming(part: str) -> Iterator[None]:
    """Say which part a Problem is about."""
    try:
        yield
    except Problem as problem:
        if not part:
            raise
        raise problem.but(headline=f'part "{part}": {problem.headline}') from None


def _read_part(
    part: Part, variants: dict[str, ModelSource], own: SuppliedEngine | None, paths: Paths, backend: BackendInfo
) -> _ReadPart:
    groups = grouping.declared_groups(part.groups)
    auto, terms = expression.declared_terms(part.routes, backend.name, paths, groups)
    knobs = _knobs(backend, terms, groups, list(variants))
    space = Space.of(terms, knobs, auto)
    if own:
        return _ReadPart(PartSource(variants, groups, own.engine), knobs, space, [SUPPLIED_ROUTE])
    words = [str(term) for term in terms]
    if auto:
        words.insert(0, "auto")
    return _ReadPart(PartSource(variants, groups), knobs, space, words)


def _outlines_of(part: str, outlines: Mapping[str, Outline]) -> Mapping[str, Outline]:
    """By variant."""
    if not part:
        return outlines
    own = {}
    for name, outline in outlines.items():
        owner, _, variant = name.partition(":")
        if owner == part:
            own[variant or "default"] = outline
    return own


def _variants(
    part: Part, paths: Paths, backend: BackendInfo, known: Mapping[str, Outline], needs_model: bool
) -> dict[str, ModelSource]:
    if part.model is None and part.engine is not None:
        if needs_model:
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
            advice = "No node multiplies by weights."
            if known:
                advice = nearest(knob, map(layers.knob, known))
            raise Problem(f"routes: {knob} matches no layer", advice)


def _search(declared: object) -> str:
    search = "mixed" if declared is None else str(declared)
    if search not in SEARCHES:
        raise Problem(f"search: there is no search {search!r}", nearest(search, SEARCHES))
    return search


def _plugins(declared: object, paths: Paths, backend: str, is_named: bool) -> list[Path]:
    if declared is None:
        return []
    listed = [declared] if isinstance(declared, str | os.PathLike) else declared
    if not isinstance(listed, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in listed):
        raise Problem(f"plugins: {declared!r} is not a list of paths", 'Write plugins=["libmy_plugin.so"].')
    resolved = [paths.resolve(os.fspath(path)) for path in listed]
    if backend == registry.REFERENCE:
        # A guard may run on a GPU too, and its plugins for that need not be built on this machine.
        resolved = [path for path in resolved if custom_operators.is_library(path) or (is_named and not path.exists())]
    for path in resolved:
        files.require_file(path, paths.shown(path), "plugins")
    return resolved
