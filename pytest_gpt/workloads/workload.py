"""What engines are built from, what they are run on, and by which rules their outputs are judged.

There are three kinds: `OneCall`, where a sample is one call, the `Loop` of a user's `run=`, and the `Generation` of
`Generate`. All that differs between them is a member of `Workload`, so nothing outside this folder asks which it has.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pytest_gpt.core.arrays import Array, Arrays, Span
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.job import Job
from pytest_gpt.core.routes import KnobValues, of_part, within
from pytest_gpt.core.timing import Call
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.data.batches import Batch
from pytest_gpt.data.paths import Paths
from pytest_gpt.data.samples import Sample, Samples, is_repeat
from pytest_gpt.data.signature import Signature
from pytest_gpt.limits.accuracy import judging
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.score import Score
from pytest_gpt.limits.accuracy.summary import AccuracySummary
from pytest_gpt.limits.bench import Timed
from pytest_gpt.limits.latency import Latency
from pytest_gpt.models import groups as grouping
from pytest_gpt.models.source import Graph, ModelSource, ServedModel
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.pin import Pin
from pytest_gpt.worker.client import Loaded, Worker, WorkerError
from pytest_gpt.worker.loads import Placement
from pytest_gpt.workloads.source_models import SourceModels
from pytest_gpt.workloads.timed_calls import ShapeChoice, TimedCalls
from pytest_gpt.workloads.traffic import CallMix, Traffic, WeightedCall

_MOST_REPLAYS = 16
_CALLS_TO_FIND_ROWS = 8
"""Of each batch size."""


class RunFailed(WorkerError):
    """The user's code works with the source models, and not with what these engines gave it."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Verdict.INACCURATE)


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

    def variant(self, route: KnobValues) -> ModelSource:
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


@dataclass(frozen=True)
class PinnedRun:
    """The calls that stood for a whole run when a pin was made, beside today's."""

    label: str
    calls: CallMix
    allowance_ms: float
    """The time that today's added calls may take for their way to the worker alone."""


@dataclass(kw_only=True)
class Workload(ABC):
    paths: Paths
    parts: dict[str, PartSource]
    source_models: SourceModels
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
    estimates_only: bool = False
    """Whether `share=` and `confidence=` are judged by what the samples have, and not by what they show."""
    _exported: set[int] = field(default_factory=set)
    _with_rows: set[str] = field(default_factory=set)

    feeds_outputs_back: ClassVar[bool]
    """Whether an engine's outputs can decide its next inputs."""
    judges_raw_outputs: ClassVar[bool]
    """Whether the rules see an engine's own outputs, so that a row can run alone, or on another machine."""
    chooses_its_batch: ClassVar[bool]
    """Whether calls of a single row are the user's own choice, and no accident of the samples."""
    next_token_logits: ClassVar[str] = ""
    """For a model that generates: the output that is taken along the source's tokens. The others are of a free run."""

    # Samples and models

    @property
    def sets(self) -> list[Samples]:
        return [self.data, self.holdout] if self.holdout else [self.data]

    @property
    def states_confidence(self) -> bool:
        return any(rule.tolerance.share for rule in self.rules) or any(score.confidence for score in self.scores)

    def repeats_in_holdout(self) -> list[Sample]:
        """Its samples that show nothing new, since `data` or an earlier one has their inputs."""
        if self.holdout is None or self.holdout.row_calls:  # `Rows` has left its repeats out.
            return []
        known = {sample.identity for sample in self.data.items}
        return [sample for sample in self.holdout.items if is_repeat(sample.key) or sample.identity in known]

    def set_of(self, sample: Sample) -> Samples:
        return self.holdout if self.holdout and sample.split == "holdout" else self.data

    def each_sample(self) -> Iterator[tuple[Samples, Sample]]:
        return ((samples, sample) for samples in self.sets for sample in samples.items)

    @property
    def models(self) -> dict[str, tuple[str, ModelSource]]:
        """Every variant with its part, by its name in a pin."""
        return {
            stored_name(part, name): (part, model)
            for part, source in self.parts.items()
            for name, model in source.variants.items()
        }

    @abstractmethod
    def inputs(self, sample: Sample) -> dict[str, Any]: ...

    @abstractmethod
    def batch(self, sample: Sample) -> Batch:
        """Where the sample's rows lie."""

    @abstractmethod
    def thin_data(self) -> Iterator[str]:
        """Warnings for samples that say too little about an engine's accuracy."""

    # Building

    @abstractmethod
    def signature(self, part: str) -> Signature: ...

    @abstractmethod
    def usage(self, part: str) -> Usage: ...

    def first_call(self, part: str) -> Arrays:
        with Archive(self.usage(part).archives[0]) as calls:
            return calls[next(iter(calls.entries))]

    def format(self, model: ModelSource) -> str | None:
        """The first of the backend's formats that the model has."""
        return next((name for name in self.formats if name in model.formats), None)

    def graph(self, part: str, model: ModelSource) -> Graph:
        """This exports a PyTorch module, the first time."""
        format, usage = self.format(model), self.usage(part)
        assert format is not None
        is_new_export = model.eager is not None and id(model) not in self._exported
        self._exported.add(id(model))
        say, what = self.source_models.worker.progress.say, of_part(part, model.fingerprint.name)
        if is_new_export:
            say(f"exporting {what}, which is outside the budget")
        graph = model.export(format, usage.example(), usage.spans, list(usage.signature.outputs))
        if is_new_export and graph.is_from_cache:
            say("the export came from the cache")
        return graph

    def get_ready(self, route: KnobValues) -> None:
        """Do what all builds of this route's models share, so that no route's time or timeout pays for it."""
        for part, source in self.parts.items():
            if source.supplied is None:
                self.graph(part, source.variant(within(part, route)))

    def job(self, route: KnobValues, folder: Path, part: str = "") -> Job:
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

    # Running and judging

    @abstractmethod
    def references(self) -> Iterator[tuple[str, Arrays]]:
        """The entries of today's archive of references: first each sample's outputs, by its key."""

    @abstractmethod
    def call(
        self, loaded: Loaded, inputs: Arrays, sample: Sample | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Arrays:
        """One sample's outputs. `sample` is given in a pass over a whole set. `meanwhile` is work for any wait."""

    def judge_against(self, archives: Sequence[Archive]) -> None:
        """Told which references are in use, since what is run may depend on them."""
        self.find_rows(archives)

    def find_rows(self, archives: Sequence[Archive]) -> None:
        """Learn what has a table's rows on its first axis. In one call, another axis may have that length by chance."""
        calls_of_size: Counter[int] = Counter()
        axes: dict[str, set[int]] = {}
        for _, sample in self.each_sample():
            archive = next((archive for archive in archives if sample.key in archive.entries), None)
            if not (sample.rows and archive) or calls_of_size[sample.rows.size] == _CALLS_TO_FIND_ROWS:
                continue
            calls_of_size[sample.rows.size] += 1
            references = archive[sample.key]
            subjects = [references, *(judging.subjects(rule, references, self.inputs(sample)) for rule in self.rules)]
            for name, array in (entry for arrays in subjects for entry in arrays.items()):
                fitting = {axis for axis, size in enumerate(array.shape) if size == sample.rows.size}
                axes[name] = axes.get(name, fitting) & fitting
        self._with_rows = {name for name, fitting in axes.items() if fitting == {0}}

    def judge(
        self, summary: AccuracySummary, sample: Sample, outputs: Arrays, references: Arrays, inputs: Arrays
    ) -> None:
        """Add what the rules find on one sample."""
        findings = judging.judge(self.rules, outputs, references, inputs, self.row_axis(sample))
        summary.add(sample.label, findings, sample.split, sample.row_labels)

    def row_axis(self, sample: Sample) -> judging.RowAxis:
        return judging.RowAxis(sample.rows.size if sample.rows else 1, self._with_rows)

    def challenges(self, loaded: Loaded) -> Iterator[tuple[str, Array, Array]]:
        """Inputs that an engine must take and the samples may lack: a label, its `next_token_logits`, the source's."""
        yield from ()

    @property
    def calls_to_price(self) -> list[WeightedCall]:
        """Those on which a search measures what low precision costs each layer."""
        replays = [mix for mix in self.traffic().every.values() if not any(call.is_held_out for call in mix)]
        return [call for mix in replays[:_MOST_REPLAYS] for call in mix]

    def state_of(self, part: str) -> tuple[str, ...]:
        """The part's outputs that the user's code only hands back to an engine."""
        return ()

    def confirm_calls(self) -> str:
        """Once an engine has run every sample: a digest of the calls that it got, where the samples do not fix them."""
        return ""

    @property
    def has_stepwise_loss(self) -> bool:
        """Whether a small error may leave the loss as it is, or change it a lot."""
        return self.feeds_outputs_back or bool(self.scores)

    def sources_of_variation(self) -> list[str]:
        """What in the model is known to make two calls on one sample differ, in words."""
        return []

    @abstractmethod
    def telling_calls(self, part: str, worst_samples: Sequence[str], most: int) -> tuple[str, list[Arrays]]:
        """The inputs on which to look for the cause of a loss, and what to call them."""

    # Timing

    @abstractmethod
    def traffic(self, selection: str = "") -> Traffic:
        """The calls that may be timed: all, or those of one of the `selections`."""

    def traffic_for(self, timed: Timed) -> Traffic:
        return self.traffic(timed.name if timed.name in self.selections else "")

    @abstractmethod
    def timer(self, worker: Worker, timed: Timed, choice: ShapeChoice) -> TimedCalls: ...

    @abstractmethod
    def placement(self, part: str) -> Placement: ...

    @abstractmethod
    def served_timer(self, loaded: Loaded, sample: Sample) -> Callable[[], Call]:
        """A function that times this sample once, as a service would run it."""

    @abstractmethod
    def served_samples(self, timed_shapes: Collection[str]) -> list[Sample]:
        """Those that the served time is of."""

    @abstractmethod
    def time_modules(self, modules: Mapping[str, ServedModel], others: Loaded | None, sample: Sample) -> Call:
        """Time a sample with modules in the place of engines. `others` has the parts that are no modules."""

    def long_sample(self) -> Sample | None:
        """One to time only, on which an engine that is tuned for short ones may be slower than its source."""
        return None

    def largest_calls(self) -> dict[str, CallMix]:
        """Among them are those that take the most memory."""
        return self.traffic().by_size

    # Against a pin

    @property
    def most_calls(self) -> int:
        """That the user's code made for one sample with the source models. 0 if none of it makes calls."""
        return 0

    def hold_to(self, pin: Pin) -> str | None:
        """Rely on what the pin knows of the calls. Returns why not, if its engines could not take today's."""
        return None

    @abstractmethod
    def changed_since(self, pin: Pin, pinned: Archive, rules_changed: bool) -> str | None:
        """In words, a change of the user's code, which no digest covers and which shows only in what it does."""

    def comparable(self, sample: Sample, today: Arrays, pinned: Arrays) -> Arrays:
        """Today's references of a sample, in the form in which they can be judged against the pin's."""
        return today

    def look_closer(self) -> bool:
        """Make `changed_since` see every sample. Returns False if it always does."""
        return False

    def code_that_moved(self, pin: Pin) -> str | None:
        """If references have moved and the models are the pinned ones: the name of the user's code that moved them."""
        return None

    def pinned_run(self, pin: Pin, pinned: Archive) -> PinnedRun | None:
        """Set if the user's code makes other calls than it did."""
        return None


def stored_name(part: str, variant: str) -> str:
    """A model's name in a pin."""
    if not part:
        return variant
    return part if variant == "default" else f"{part}:{variant}"
