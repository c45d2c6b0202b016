"""A declaration, read and checked in full before anything is built."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from pytest_gpt.backends.protocol import Job
from pytest_gpt.core import routes
from pytest_gpt.core.limits import Latency
from pytest_gpt.core.matched import Footprint, LatencySpec, MatchedSet, Platform, Source
from pytest_gpt.core.problem import Problem, nearest
from pytest_gpt.core.routes import Knob, Route
from pytest_gpt.core.rules import Rule, rules_for
from pytest_gpt.core.search import SEARCHES, Space
from pytest_gpt.guard.runtimes import CHOICES
from pytest_gpt.guard.settings import Declaration
from pytest_gpt.inputs import groups as grouping
from pytest_gpt.inputs import layers, samples, shapes
from pytest_gpt.inputs.model import Graph, Model, Places
from pytest_gpt.inputs.samples import Sample, Samples
from pytest_gpt.inputs.signature import Signature
from pytest_gpt.inputs.sources import SampleSource
from pytest_gpt.inputs.variants import load_variants
from pytest_gpt.store import files
from pytest_gpt.store.pin import Pin

_OWNERS = {"-ort": "onnxruntime", "-builder": "tensorrt", "-cuda": "tensorrt"}


@dataclass(frozen=True)
class Case:
    places: Places
    variants: dict[str, Model]
    signature: Signature
    data: Samples
    holdout: Samples | None
    timed: dict[str, Sample]
    rules: list[Rule]
    knobs: dict[str, Knob]
    space: Space
    matched: MatchedSet
    plugins: list[Path]

    @property
    def sets(self) -> list[Samples]:
        return [self.data, self.holdout] if self.holdout else [self.data]

    @property
    def reference(self) -> Model:
        return self.variants[self.matched.reference]

    @property
    def default_route(self) -> Route:
        return self.space.default(self.matched.search)

    def each_sample(self) -> Iterator[tuple[Samples, Sample]]:
        return ((part, sample) for part in self.sets for sample in part.items)

    def graph(self, variant: str) -> Graph:
        """This exports a PyTorch module, the first time."""
        largest = max(self.data.items, key=lambda sample: sum(map(math.prod, sample.shapes.values())))
        return self.variants[variant].graph(
            self.data.inputs(largest), self.matched.shapes, list(self.signature.outputs)
        )

    def job(self, route: Route, folder: Path) -> Job:
        graph = self.graph(route.get("-model", self.matched.reference))
        return Job(
            model=graph.path,
            route={knob: value for knob, value in route.items() if knob != "-model"},
            groups={name: grouping.members(globs, graph.node_names) for name, globs in self.matched.groups.items()},
            spans=self.matched.shapes,
            samples=[part.archive.path for part in self.sets],
            folder=folder,
            shared=self.places.scratch,
            plugins=self.plugins,
        )

    def check_groups(self) -> None:
        for term in self.space.terms:
            if term.knob.startswith(layers.PREFIX):
                known = [layer for name in self.variants for layer in self.graph(name).layers]
                if not any(layers.covers(term.knob, layer) for layer in known):
                    advice = nearest(term.knob, map(layers.knob, known)) if known else "No node multiplies by weights."
                    raise Problem(f"routes: {term.knob} matches no layer", advice)
        if self.matched.groups:
            grouping.check_groups(self.matched.groups, [self.graph(name).node_names for name in self.variants])


def prepare(
    declared: Declaration,
    places: Places,
    platform: Platform,
    offered: Mapping[str, Knob],
    most: int,
    stack: ExitStack,
    pin: Pin | None = None,
) -> Case:
    """`offered` are the backend's knobs, and `most` is the limit on the routes of a full search.

    What `pin` says of an unchanged model is not worked out again.
    """
    latency = Latency() if declared.latency is None else declared.latency
    if not isinstance(latency, Latency):
        raise Problem(
            f"latency: {latency!r} is not a Latency", "Write latency=Latency(max_regression=0.05, budget_ms=80)."
        )
    search = "mixed" if declared.search is None else str(declared.search)
    if search not in SEARCHES:
        raise Problem(f"search: there is no search {search!r}", nearest(search, SEARCHES))
    footprint = Footprint(
        _megabytes("max_engine_mb", declared.max_engine_mb), _megabytes("max_memory_mb", declared.max_memory_mb)
    )
    groups = grouping.declared_groups(declared.groups)
    auto, terms = _terms(declared.routes, platform.backend, places)
    variants = load_variants(declared.model, places, pin.outlines if pin else {})

    first = next(iter(variants))
    knobs = {**offered, **{f"-precision:{name}": offered["-precision"] for name in groups}}
    knobs["-model"] = Knob(first, tuple(variants))
    knobs = _with_layers(terms, knobs)
    check_terms(terms, knobs, platform)
    plugins = _plugins(declared.plugins, places) if platform.backend == "tensorrt" else []
    space = Space.of(terms, knobs, auto)
    if search == "full" and not auto:
        refuse_too_many(space.size(), most, "a full search")

    if declared.data is None:
        raise Problem(
            "no data is declared, so there are no samples", "Add data= to the marker, or define a trt_data fixture."
        )
    source = SampleSource("data", declared.data, places)
    found = iter(source)
    head = next(found)
    signature = variants[first].signature(lambda: head[1])
    rules = rules_for(declared.tolerance, list(signature.outputs))
    spans = shapes.declared_spans(declared.shapes, signature)
    data = samples.spool(source, itertools.chain([head], found), signature, spans, places.scratch, stack)
    holdout = None
    if declared.holdout is not None:
        source = SampleSource("holdout", declared.holdout, places)
        holdout = samples.spool(source, source, signature, spans, places.scratch, stack)

    matched = MatchedSet(
        model={name: model.source for name, model in variants.items()},
        reference=first,
        data=data.source,
        holdout=holdout.source if holdout else None,
        tolerance=[rule.spec() for rule in rules],
        latency=LatencySpec(latency.max_regression, latency.budget_ms, latency.percentile),
        routes=" ".join(["auto"] * auto + list(map(str, terms))),
        search=search,
        groups=groups,
        shapes=shapes.spans_for([*data.items, *(holdout.items if holdout else ())], spans),
        platform=platform,
        plugins=[Source(places.shown(path), files.sha256(path)) for path in plugins],
        footprint=footprint,
    )
    case = Case(
        places,
        variants,
        signature,
        data,
        holdout,
        shapes.timed_samples(data.items),
        rules,
        knobs,
        space,
        matched,
        plugins,
    )
    checked = pin and all(
        getattr(pin.matched, part) == getattr(matched, part) for part in ("model", "groups", "routes")
    )
    # For a module it waits for a build, which needs the export anyway.
    if not checked and not any(model.eager for model in variants.values()):
        case.check_groups()
    return case


def check_terms(terms: list[routes.Term], knobs: Mapping[str, Knob], platform: Platform) -> None:
    """Refuse a knob that would be ignored, with the most telling cause."""
    knobs = _with_layers(terms, knobs)
    for term in terms:
        family, _, name = term.knob.partition(":")
        if term.knob in knobs:
            continue
        if family == "-precision":
            groups = [knob.partition(":")[2] for knob in knobs if knob.startswith("-precision:")]
            advice = nearest(name, groups) if groups else f'Declare it, as in groups={{"{name}": "*{name}*"}}.'
            raise Problem(f'routes: {term.knob} names the group "{name}", which groups= does not declare', advice)
        if _OWNERS.get(family, platform.backend) != platform.backend:
            raise Problem(
                f"routes: {platform.backend} has no knob {term.knob}; that belongs to {_OWNERS[family]}",
                'Give each backend its own expression, as in routes={"tensorrt": ..., "onnxruntime": ...}.',
            )
        if family not in (*_OWNERS, "-int8") and not any(knob.native for knob in knobs.values()):
            raise Problem(
                f"routes: {platform.runtime} has no knob {term.knob}, and no database of build routes to look it up in",
                "TensorRT's own knobs need TensorRT 11.1 or later on Linux; TensorRT-RTX would ignore them.",
                nearest(term.knob, knobs),
            )
    routes.check(terms, knobs, platform.backend)


def _with_layers(terms: list[routes.Term], knobs: Mapping[str, Knob]) -> dict[str, Knob]:
    return {**knobs, **{term.knob: knobs["-precision"] for term in terms if term.knob.startswith(layers.PREFIX)}}


def _megabytes(keyword: str, declared: object) -> float | None:
    if declared is None:
        return None
    if isinstance(declared, bool) or not isinstance(declared, Real) or not 0 < float(declared) < math.inf:
        raise Problem(f"{keyword}: {declared!r} is not a number above 0", f"Give megabytes, as in {keyword}=200.")
    return float(declared)


def _plugins(declared: object, places: Places) -> list[Path]:
    paths = [] if declared is None else [declared] if isinstance(declared, str | os.PathLike) else declared
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise Problem(f"plugins: {declared!r} is not a list of paths", 'Write plugins=["libmy_plugin.so"].')
    resolved = [places.resolve(os.fspath(path)) for path in paths]
    for path in resolved:
        files.require_file(path, places.shown(path), "plugins")
    return resolved


def refuse_too_many(count: int, most: int, what: str) -> None:
    if count > most:
        raise Problem(
            f"routes: {what} has {count:,} routes, over the limit of {most:,}",
            'List fewer values, use search="fast", or raise the limit with --trt-max-routes.',
        )


def _terms(declared: object, backend: str, places: Places) -> tuple[bool, list[routes.Term]]:
    """Whether the expression starts with `auto`, and its terms."""
    if isinstance(declared, Mapping):
        for name in declared:
            if name not in CHOICES[1:]:
                raise Problem(
                    f"routes: a dict is by backend, and there is no backend {name!r}", nearest(str(name), CHOICES[1:])
                )
        if backend not in declared:
            raise Problem(
                f"routes: the dict has no entry for {backend}",
                f'Add one. With "{backend}": None, the default route alone is guarded there.',
            )
        declared = declared[backend]
    if declared is None:
        return False, []
    names_a_file = (
        isinstance(declared, str)
        and "=" not in declared
        and declared != "auto"
        and os.path.isfile(places.resolve(declared))
    )
    if isinstance(declared, os.PathLike) or names_a_file:
        path = places.resolve(str(declared))
        files.require_file(path, places.shown(path), "routes")
        declared = files.text_of(path)
    if not isinstance(declared, str):
        raise Problem(f"routes: {declared!r} is not an expression", 'Write routes="-precision=[fp32|int8]".')
    first, *rest = declared.split(maxsplit=1) or [""]
    if first != "auto":
        return False, routes.parse(declared)
    terms = routes.parse(rest[0]) if rest else []
    for term in terms:
        if term.knob.startswith("-precision:") or (term.knob, term.variable) in (
            ("-precision", False),
            ("-model", True),
        ):
            raise Problem(
                f"routes: auto cannot be combined with {term}",
                "Remove it. To limit the precisions that auto tries, list them, as in auto -precision=[fp32|fp16].",
            )
    return True, terms
