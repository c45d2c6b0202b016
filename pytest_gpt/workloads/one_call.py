"""The workload in which each sample is one call of the one engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from pytest_gpt.core.arrays import Array, Arrays, Span
from pytest_gpt.core.problem import listing
from pytest_gpt.data import shapes
from pytest_gpt.data.batches import Batch
from pytest_gpt.data.samples import Sample
from pytest_gpt.data.signature import Signature
from pytest_gpt.worker.client import Loaded
from pytest_gpt.workloads.traffic import Step, Traffic, is_selected, selects_nothing
from pytest_gpt.workloads.workload import Usage, Workload


@dataclass(kw_only=True)
class OneCall(Workload):
    stated: Signature
    spans: dict[str, Span]
    _traffic: dict[str, Traffic] = field(default_factory=dict)

    def signature(self, part: str) -> Signature:
        return self.stated

    def usage(self, part: str) -> Usage:
        return self._usage

    @functools.cached_property
    def _usage(self) -> Usage:
        example = functools.partial(self.inputs, max(self.data.items, key=lambda sample: sample.size))
        by_label = {sample.label: sample.shapes for _, sample in self.each_sample()}
        return Usage(self.stated, self.spans, [one.archive.path for one in self.sets], example, by_label)

    def inputs(self, sample: Sample) -> dict[str, Array]:
        return self.set_of(sample).inputs(sample)

    def call(
        self, loaded: Loaded, inputs: Arrays, sample: Sample | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Arrays:
        outputs: Arrays = loaded.worker.ask("run", loaded.handle, inputs, meanwhile=meanwhile)
        return outputs

    def traffic(self, selection: str = "") -> Traffic:
        if selection not in self._traffic:
            chosen = self.selected(selection, (sample for _, sample in self.each_sample()))
            by_shape = shapes.by_shape([sample for sample in chosen if sample.split == "data"])
            if not by_shape:
                items, known = self.data.items, listing(list(shapes.by_shape(self.data.items)))
                raise selects_nothing(selection, self.selections[selection], items[0].label, len(items), known)
            replays = {sample.key: (Step("", functools.partial(self.inputs, sample)),) for sample in chosen}
            self._traffic[selection] = Traffic(
                {shape: replays[sample.key] for shape, sample in by_shape.items()},
                {f"{shapes.label(sample)}, {sample.label}": replays[sample.key] for sample in chosen},
            )
        return self._traffic[selection]

    def selected(self, selection: str, samples: Iterable[Sample]) -> list[Sample]:
        latency = self.selections.get(selection)
        return [one for one in samples if latency is None or is_selected(latency, "", self.inputs(one), one.label)]

    def batch(self, sample: Sample) -> Batch:
        return Batch.of_inputs(sample.shapes, self.stated, self.spans)
