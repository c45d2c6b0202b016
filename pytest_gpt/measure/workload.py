"""What engines are built from, what they are run on, and by which rules their outputs are judged."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pytest_gpt.core.job import Job
from pytest_gpt.core.matched import Span
from pytest_gpt.core.metrics import Array
from pytest_gpt.core.routes import Route
from pytest_gpt.core.rules import Rule
from pytest_gpt.data import shapes
from pytest_gpt.data.batches import Batch
from pytest_gpt.data.paths import Paths
from pytest_gpt.data.samples import Sample, Samples
from pytest_gpt.data.signature import Signature
from pytest_gpt.models import groups as grouping
from pytest_gpt.models.source import Graph, ModelSource


@dataclass(frozen=True)
class Workload:
    paths: Paths
    variants: dict[str, ModelSource]
    """The first gives the references."""
    formats: Sequence[str]
    """Those that the backend builds from."""
    signature: Signature
    data: Samples
    holdout: Samples | None
    rules: list[Rule]
    spans: dict[str, Span]
    groups: grouping.Groups = field(default_factory=dict)
    plugins: list[Path] = field(default_factory=list)

    @property
    def sets(self) -> list[Samples]:
        return [self.data, self.holdout] if self.holdout else [self.data]

    @cached_property
    def by_shape(self) -> dict[str, Sample]:
        return shapes.by_shape(self.data.items)

    @property
    def by_size(self) -> dict[str, Sample]:
        """The smallest, the middle and the largest shape."""
        return {label: self.by_shape[label] for label in shapes.ends_and_middle(list(self.by_shape))}

    def batch(self, sample: Sample) -> Batch:
        return Batch.of_inputs(sample.shapes, self.signature, self.spans)

    def inputs(self, sample: Sample) -> dict[str, Array]:
        return (self.holdout if self.holdout and sample.part == "holdout" else self.data).inputs(sample)

    @property
    def reference(self) -> ModelSource:
        return self.variant({})

    def each_sample(self) -> Iterator[tuple[Samples, Sample]]:
        return ((part, sample) for part in self.sets for sample in part.items)

    def variant(self, route: Route) -> ModelSource:
        return self.variants[route.get("-model") or next(iter(self.variants))]

    def format(self, model: ModelSource) -> str | None:
        """The first of the backend's formats that the model has."""
        return next((name for name in self.formats if name in model.formats), None)

    def graph(self, model: ModelSource, format: str | None = None) -> Graph:
        """This exports a PyTorch module, the first time."""
        format = format or self.format(model)
        assert format is not None
        largest = max(self.data.items, key=lambda sample: sum(map(math.prod, sample.shapes.values())))
        return model.export(format, self.data.inputs(largest), self.spans, list(self.signature.outputs))

    def job(self, route: Route, folder: Path, format: str | None = None) -> Job:
        graph = self.graph(self.variant(route), format)
        return Job(
            model=graph.path,
            route={knob: value for knob, value in route.items() if knob != "-model"},
            groups={name: grouping.members(globs, graph.node_names) for name, globs in self.groups.items()},
            spans=self.spans,
            samples=[part.archive.path for part in self.sets],
            folder=folder,
            shared=self.paths.scratch,
            plugins=self.plugins,
        )
