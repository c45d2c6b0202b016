"""What engines are built from, what they are run on, and by which rules their outputs are judged."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pytest_gpt.core.arrays import Arrays, Span
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.job import Job
from pytest_gpt.core.limits import Latency
from pytest_gpt.core.routes import Route
from pytest_gpt.data.batches import Batch
from pytest_gpt.data.paths import Paths
from pytest_gpt.data.samples import Sample, Samples
from pytest_gpt.data.signature import Signature
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.score import Score
from pytest_gpt.models import groups as grouping
from pytest_gpt.models.source import Graph, ModelSource
from pytest_gpt.worker.client import Loaded
from pytest_gpt.workloads.traffic import Replay, Traffic


@dataclass(frozen=True)
class PartSource:
    """What one engine comes from. A lone model is the part without a name."""

    variants: dict[str, ModelSource]
    """The first gives the references."""
    groups: grouping.Groups = field(default_factory=dict)
    supplied: Engine | None = None
    """The user's own engine, where other parts are searched."""

    @property
    def reference(self) -> ModelSource:
        return self.variant({})

    def variant(self, route: Route) -> ModelSource:
        return self.variants[route.get("-model") or next(iter(self.variants))]


@dataclass(frozen=True)
class Usage:
    """How one part is called: all that a build must know of that."""

    signature: Signature
    spans: dict[str, Span]
    archives: list[Path]
    """Of its inputs. Only the first may be calibrated on."""
    example: Callable[[], Arrays]
    """For a tracer."""
    shapes: Mapping[str, Mapping[str, tuple[int, ...]]]
    """Of the samples or the recorded calls, by label."""


@dataclass(kw_only=True)
class Workload(ABC):
    paths: Paths
    parts: dict[str, PartSource]
    formats: Sequence[str]
    """Those that the backend builds from."""
    data: Samples
    holdout: Samples | None
    outputs: list[str]
    rules: list[Rule]
    scores: list[Score]
    selections: Mapping[str, Latency]
    """The latencies that select calls, by name."""
    plugins: list[Path]
    feeds_outputs_back: ClassVar[bool] = False
    """Whether an engine's outputs can decide its next inputs."""

    @abstractmethod
    def signature(self, part: str) -> Signature: ...

    @abstractmethod
    def usage(self, part: str) -> Usage: ...

    @abstractmethod
    def inputs(self, sample: Sample) -> dict[str, Any]: ...

    @abstractmethod
    def call(
        self, loaded: Loaded, inputs: Arrays, sample: Sample | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Arrays:
        """One sample's outputs. `sample` is given in a pass over a whole set. `meanwhile` is work for any wait."""

    @abstractmethod
    def traffic(self, selection: str = "") -> Traffic:
        """The calls that may be timed: all, or those of one of the `selections`."""

    def confirm_calls(self) -> str:
        """Once an engine has run every sample: a digest of the calls that it got, where the samples do not fix them."""
        return ""

    def largest_calls(self) -> dict[str, Replay]:
        """Among them are those that take the most memory."""
        return self.traffic().by_size

    @abstractmethod
    def batch(self, sample: Sample) -> Batch: ...

    @property
    def moves_in_jumps(self) -> bool:
        """Whether a small error may leave the loss as it is, or change it a lot."""
        return bool(self.scores)

    @property
    def sets(self) -> list[Samples]:
        return [self.data, self.holdout] if self.holdout else [self.data]

    def set_of(self, sample: Sample) -> Samples:
        return self.holdout if self.holdout and sample.split == "holdout" else self.data

    def each_sample(self) -> Iterator[tuple[Samples, Sample]]:
        return ((part, sample) for part in self.sets for sample in part.items)

    @property
    def models(self) -> dict[str, tuple[str, ModelSource]]:
        """Every variant with its part, by its name in a pin."""
        return {
            stored_name(part, name): (part, model)
            for part, source in self.parts.items()
            for name, model in source.variants.items()
        }

    def format(self, model: ModelSource) -> str | None:
        """The first of the backend's formats that the model has."""
        return next((name for name in self.formats if name in model.formats), None)

    def graph(self, part: str, model: ModelSource) -> Graph:
        """This exports a PyTorch module, the first time."""
        format, usage = self.format(model), self.usage(part)
        assert format is not None
        return model.export(format, usage.example(), usage.spans, list(usage.signature.outputs))

    def job(self, route: Route, folder: Path, part: str = "") -> Job:
        """`route` is the part's own."""
        source, usage = self.parts[part], self.usage(part)
        graph = self.graph(part, source.variant(route))
        return Job(
            model=graph.path,
            route={knob: value for knob, value in route.items() if knob != "-model"},
            groups=grouping.nodes_by_group(source.groups, graph),
            spans=usage.spans,
            samples=usage.archives,
            folder=folder,
            shared=self.paths.scratch,
            plugins=self.plugins,
        )


def stored_name(part: str, variant: str) -> str:
    return variant if not part else part if variant == "default" else f"{part}:{variant}"
