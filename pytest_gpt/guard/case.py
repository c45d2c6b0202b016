"""A declaration, read and checked in full before anything is built."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from pytest_gpt.backends.runtime import Description
from pytest_gpt.core import routes
from pytest_gpt.core.limits import Latency
from pytest_gpt.core.matched import DETERMINISM, Footprint, LatencySpec, MatchedSet, Source
from pytest_gpt.core.problem import Problem, nearest, undeclared
from pytest_gpt.core.routes import Knob, Route
from pytest_gpt.core.rules import rules_for
from pytest_gpt.core.search import SEARCHES, Space
from pytest_gpt.data import samples, shapes
from pytest_gpt.data.paths import Paths
from pytest_gpt.data.sources import SampleSource
from pytest_gpt.guard import expression, probing
from pytest_gpt.guard.declaration import Declaration
from pytest_gpt.guard.supplied import SuppliedEngine
from pytest_gpt.measure.worker.client import Worker
from pytest_gpt.measure.workload import Workload
from pytest_gpt.models import groups as grouping
from pytest_gpt.models import layers
from pytest_gpt.models.opaque import NoModel
from pytest_gpt.models.source import ModelSource
from pytest_gpt.models.variants import load_variants
from pytest_gpt.search.auto import AutoSearch
from pytest_gpt.search.listed import ListedSearch
from pytest_gpt.search.strategy import Strategy
from pytest_gpt.store import files
from pytest_gpt.store.pin import Outline, Pin


@dataclass(frozen=True)
class Case:
    workload: Workload
    matched: MatchedSet
    backend: Description
    knobs: dict[str, Knob]
    space: Space
    max_routes: int
    supplied: SuppliedEngine | None

    def strategy(self) -> Strategy:
        """A new one, which has measured nothing."""
        if self.space.auto:
            return AutoSearch(self.space, self.knobs, self.backend.recipes, self._layers)
        return ListedSearch(self.space, self.matched.search, self.max_routes)

    def check_route(self, route: Route) -> None:
        expression.check_terms(routes.fixed_terms(route), self.knobs, self.matched.platform, self.backend.by_layer)

    def check_groups(self) -> None:
        """This exports a PyTorch module, if the declaration names any of its nodes."""
        named = [term.knob for term in self.space.terms if term.knob.startswith(layers.PREFIX)]
        if not (self.backend.by_layer and (named or self.matched.groups)) or self.supplied:
            return
        graphs = list(map(self.workload.graph, self.workload.variants.values()))
        known = [layer for graph in graphs for layer in graph.layers]
        for knob in named:
            if not any(layers.covers(knob, layer) for layer in known):
                advice = nearest(knob, map(layers.knob, known)) if known else "No node multiplies by weights."
                raise Problem(f"routes: {knob} matches no layer", advice)
        grouping.check_groups(self.matched.groups, [graph.node_names for graph in graphs])

    def _layers(self, route: Route) -> list[str]:
        return self.workload.graph(self.workload.variant(route)).layers if self.backend.by_layer else []


def prepare(
    declared: Declaration,
    paths: Paths,
    worker: Worker,
    supplied: SuppliedEngine | None,
    pin: Pin | None,
    max_routes: int,
    stack: ExitStack,
) -> Case:
    """What `pin` says of an unchanged model is not worked out again."""
    backend = worker.describe()
    latency, search = _latency(declared.latency), _search(declared.search)
    determinism = _determinism(declared.determinism)
    footprint = Footprint(
        _megabytes("max_engine_mb", declared.max_engine_mb), _megabytes("max_memory_mb", declared.max_memory_mb)
    )
    groups = grouping.declared_groups(declared.groups)
    auto, terms = expression.declared_terms(declared.routes, backend.name, paths)
    variants = _variants(declared, paths, backend, pin.outlines if pin else {})
    knobs = _knobs(backend, terms, groups, list(variants))
    plugins = _plugins(declared.plugins, paths) if backend.takes_plugins else []
    if plugins:  # A library cannot be unloaded, and the next guard must not pass on it.
        stack.callback(worker.close)

    if declared.data is None:
        raise undeclared("no data is declared, so there are no samples", "data", '"samples/*.npz"')
    source = SampleSource("data", declared.data, paths)
    found = iter(source)
    head = next(found)
    reference = next(iter(variants.values()))
    signature = reference.signature(head[1]) or probing.signature(reference, supplied, head[1], worker, plugins, paths)
    rules = rules_for(declared.tolerance, list(signature.outputs))
    spans = shapes.declared_spans(declared.shapes, signature)
    data = samples.spool(source, itertools.chain([head], found), signature, spans, paths.scratch, stack)
    holdout = None
    if declared.holdout is not None:
        source = SampleSource("holdout", declared.holdout, paths)
        holdout = samples.spool(source, source, signature, spans, paths.scratch, stack)
    spans = shapes.spans_for(
        [*data.items, *(holdout.items if holdout else ())], spans, pin.matched.shapes if pin else {}
    )

    matched = MatchedSet(
        model={name: model.fingerprint for name, model in variants.items()},
        reference=next(iter(variants)),
        data=data.source,
        holdout=holdout.source if holdout else None,
        tolerance=[rule.spec() for rule in rules],
        latency=latency,
        routes=" ".join([*(["auto"] if auto else []), *map(str, terms)]),
        search=search,
        groups=groups,
        shapes=spans,
        platform=backend.device.platform,
        plugins=[Source(paths.shown(path), files.sha256(path)) for path in plugins],
        footprint=footprint,
        supplied=supplied is not None,
        determinism=determinism,
    )
    workload = Workload(paths, variants, backend.formats, signature, data, holdout, rules, spans, groups, plugins)
    case = Case(workload, matched, backend, knobs, Space.of(terms, knobs, auto), max_routes, supplied)
    case.strategy()  # It refuses too large a search.
    checked = pin and all(
        getattr(pin.matched, part) == getattr(matched, part) for part in ("model", "groups", "routes")
    )
    # For a module it waits for a build, which needs the export anyway.
    if not checked and not any(model.eager for model in variants.values()):
        case.check_groups()
    return case


def _variants(
    declared: Declaration, paths: Paths, backend: Description, known: Mapping[str, Outline]
) -> dict[str, ModelSource]:
    if declared.model is None and declared.engine is not None:
        return {"default": NoModel()}
    variants = load_variants(declared.model, paths, known, backend.formats)
    for model in variants.values():
        if declared.engine is None and set(backend.formats).isdisjoint(model.formats):
            raise Problem(
                f"model: {backend.name} cannot build from {model.fingerprint.name}",
                f"Give a .{backend.formats[0]} file, or choose another backend.",
            )
    return variants


def _knobs(
    backend: Description, terms: list[routes.Term], groups: grouping.Groups, variants: list[str]
) -> dict[str, Knob]:
    """The backend's and the declaration's own, once the terms have been checked against them."""
    knobs = dict(backend.knobs)
    if backend.by_layer:
        knobs |= {f"-precision:{name}": knobs["-precision"] for name in groups}
        knobs = expression.with_layers(terms, knobs)
    knobs["-model"] = Knob(variants[0], tuple(variants))
    expression.check_terms(terms, knobs, backend.device.platform, backend.by_layer)
    return knobs


def _latency(declared: object) -> LatencySpec:
    latency = Latency() if declared is None else declared
    if not isinstance(latency, Latency):
        raise Problem(
            f"latency: {latency!r} is not a Latency", "Write latency=Latency(max_regression=0.05, budget_ms=80)."
        )
    return LatencySpec(latency.max_regression, latency.budget_ms, latency.percentile)


def _determinism(declared: object) -> str | None:
    if declared is None or (isinstance(declared, str) and declared in DETERMINISM):
        return declared
    raise Problem(f"determinism: there is no level {declared!r}", nearest(str(declared), filter(None, DETERMINISM)))


def _search(declared: object) -> str:
    search = "mixed" if declared is None else str(declared)
    if search not in SEARCHES:
        raise Problem(f"search: there is no search {search!r}", nearest(search, SEARCHES))
    return search


def _megabytes(keyword: str, declared: object) -> float | None:
    if declared is None:
        return None
    if isinstance(declared, bool) or not isinstance(declared, Real) or not 0 < float(declared) < math.inf:
        raise Problem(f"{keyword}: {declared!r} is not a number above 0", f"Give megabytes, as in {keyword}=200.")
    return float(declared)


def _plugins(declared: object, paths: Paths) -> list[Path]:
    listed = [] if declared is None else [declared] if isinstance(declared, str | os.PathLike) else declared
    if not isinstance(listed, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in listed):
        raise Problem(f"plugins: {declared!r} is not a list of paths", 'Write plugins=["libmy_plugin.so"].')
    resolved = [paths.resolve(os.fspath(path)) for path in listed]
    for path in resolved:
        files.require_file(path, paths.shown(path), "plugins")
    return resolved
