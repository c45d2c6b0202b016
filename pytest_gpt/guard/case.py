"""A declaration, read and checked in full before anything is built."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from pytest_gpt.core import routes
from pytest_gpt.core.limits import Latency
from pytest_gpt.core.matched import LatencySpec, MatchedSet, Platform
from pytest_gpt.core.problem import Problem, nearest
from pytest_gpt.core.routes import Knob, Route
from pytest_gpt.core.rules import Rule, rules_for
from pytest_gpt.core.search import SEARCHES, Space
from pytest_gpt.guard.runtimes import CHOICES
from pytest_gpt.guard.settings import Declaration
from pytest_gpt.inputs import groups as grouping
from pytest_gpt.inputs import samples, shapes
from pytest_gpt.inputs.model import Graph, Model, Places
from pytest_gpt.inputs.samples import Sample, Samples
from pytest_gpt.inputs.signature import Signature
from pytest_gpt.inputs.sources import SampleSource
from pytest_gpt.inputs.variants import load_variants
from pytest_gpt.store import files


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

    def check_groups(self) -> None:
        if self.matched.groups:
            grouping.check_groups(self.matched.groups, [self.graph(name).node_names for name in self.variants])


def prepare(
    declared: Declaration, places: Places, platform: Platform, offered: Mapping[str, Knob], most: int, stack: ExitStack
) -> Case:
    """`offered` are the backend's knobs, and `most` is the limit on the routes of a full search."""
    latency = Latency() if declared.latency is None else declared.latency
    if not isinstance(latency, Latency):
        raise Problem(
            f"latency: {latency!r} is not a Latency", "Write latency=Latency(max_regression=0.05, budget_ms=80)."
        )
    search = "mixed" if declared.search is None else str(declared.search)
    if search not in SEARCHES:
        raise Problem(f"search: there is no search {search!r}", nearest(search, SEARCHES))
    groups = grouping.declared_groups(declared.groups)
    terms = _terms(declared.routes, platform.backend, places)
    variants = load_variants(declared.model, places)

    first = next(iter(variants))
    knobs = {**offered, **{f"-precision:{name}": offered["-precision"] for name in groups}}
    knobs["-model"] = Knob(first, tuple(variants))
    for term in terms:
        if term.knob.startswith("-precision:") and term.knob not in knobs:
            name = term.knob.partition(":")[2]
            advice = nearest(name, groups) if groups else f'Declare it, as in groups={{"{name}": "*{name}*"}}.'
            raise Problem(f'routes: {term.knob} names the group "{name}", which groups= does not declare', advice)
    routes.check(terms, knobs, platform.backend)
    space = Space.of(terms, knobs)
    if search == "full":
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
        routes=" ".join(map(str, terms)),
        search=search,
        groups=groups,
        shapes=shapes.spans_for([*data.items, *(holdout.items if holdout else ())], spans),
        platform=platform,
    )
    case = Case(
        places, variants, signature, data, holdout, shapes.timed_samples(data.items), rules, knobs, space, matched
    )
    if not any(model.eager for model in variants.values()):  # Else it waits for a build, which needs the export anyway.
        case.check_groups()
    return case


def refuse_too_many(count: int, most: int, what: str) -> None:
    if count > most:
        raise Problem(
            f"routes: {what} has {count:,} routes, over the limit of {most:,}",
            'List fewer values, use search="fast", or raise the limit with --trt-max-routes.',
        )


def _terms(declared: object, backend: str, places: Places) -> list[routes.Term]:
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
        return []
    if isinstance(declared, os.PathLike):
        path = places.resolve(os.fspath(declared))
        files.require_file(path, places.shown(path), "routes")
        content = path.read_bytes()
        declared = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", errors="replace")
    if not isinstance(declared, str):
        raise Problem(f"routes: {declared!r} is not an expression", 'Write routes="-precision=[fp32|int8]".')
    if declared == "auto":
        raise Problem(
            'routes: this version of pytest-gpt cannot search by itself ("auto")',
            'Name the routes, as in routes="-precision=[fp32|int8]".',
        )
    return routes.parse(declared)
