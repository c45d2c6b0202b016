"""The workload in which each sample is one call of the one engine."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import ClassVar

from pytest_gpt.backends import cpu
from pytest_gpt.core.arrays import Array, Arrays, Span
from pytest_gpt.core.identity import arrays_digest, digest
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.core.timing import Call
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.data import shapes
from pytest_gpt.data.batches import Batch
from pytest_gpt.data.samples import Sample
from pytest_gpt.data.signature import Signature
from pytest_gpt.limits.accuracy import judging
from pytest_gpt.limits.accuracy.summary import AccuracySummary
from pytest_gpt.limits.bench import Timed
from pytest_gpt.models.source import ModelSource, ServedModel
from pytest_gpt.store import upgrade
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.pin import Pin
from pytest_gpt.worker.client import Loaded, Worker
from pytest_gpt.worker.loads import CallToTime, Placement
from pytest_gpt.worker.server import Server
from pytest_gpt.workloads import thin_data
from pytest_gpt.workloads.agreement import agree
from pytest_gpt.workloads.source_models import BRING_REFERENCES, RunSource
from pytest_gpt.workloads.timed_calls import ShapeChoice, TimedCalls
from pytest_gpt.workloads.traffic import Traffic, WeightedCall, is_selected, selects_nothing
from pytest_gpt.workloads.workload import Usage, Workload

Eager = Callable[[Arrays], Arrays]


@dataclass(kw_only=True)
class OneCall(Workload):
    stated: Signature
    spans: dict[str, Span]
    _traffic: dict[str, Traffic] = field(default_factory=dict)

    feeds_outputs_back: ClassVar[bool] = False
    judges_raw_outputs: ClassVar[bool] = True
    chooses_its_batch: ClassVar[bool] = False

    @property
    def _model(self) -> ModelSource:
        return self.parts[""].reference

    def inputs(self, sample: Sample) -> dict[str, Array]:
        return self.set_of(sample).inputs(sample)

    def batch(self, sample: Sample) -> Batch:
        return Batch.of_inputs(sample.shapes, self.stated, self.spans)

    def thin_data(self) -> Iterator[str]:
        return thin_data.of_calls(self, self.spans)

    def signature(self, part: str) -> Signature:
        return self.stated

    def usage(self, part: str) -> Usage:
        return self._usage

    @functools.cached_property
    def _usage(self) -> Usage:
        example = functools.partial(self.inputs, max(self.data.items, key=lambda sample: sample.size))
        by_label = {sample.label: sample.shapes for _, sample in self.each_sample()}
        return Usage(self.stated, self.spans, [one.archive.path for one in self.sets], example, by_label)

    def references(self) -> Iterator[tuple[str, Arrays]]:
        with self.source_models.running(self.spans) as run_source:
            yield from self._references_of_samples(run_source)
        yield from self._outputs_of_modules()

    def _references_of_samples(self, run_source: RunSource) -> Iterator[tuple[str, Arrays]]:
        """Those that came with the samples, and the model's outputs for the rest."""
        first: tuple[Sample, Arrays] | None = None
        for samples, sample in self.each_sample():
            outputs: Arrays = samples.supplied(sample)
            lacking = [name for name in self.outputs if name not in outputs]
            if lacking and not self._model.formats:
                raise Problem(
                    f'there is no model=, and {sample.label} brings no reference for the output "{lacking[0]}"',
                    f"Add the model that the engine was built from, or {BRING_REFERENCES}.",
                )
            if lacking:
                computed = run_source(self._model, self.inputs(sample), sample.label)
                outputs = {**computed, **outputs}
                first = first or (sample, computed)
            self._require_usable(sample, outputs)
            yield sample.key, {name: outputs[name] for name in self.outputs}
        if first:
            sample, before = first
            self._require_a_repeat(sample, before, run_source(self._model, self.inputs(sample), sample.label))

    def _require_usable(self, sample: Sample, references: Arrays) -> None:
        for name in self.outputs:
            if name not in references:
                headline = f'{sample.label}: the model gave no output "{name}"'
                raise Problem(headline, "Return the same outputs for every sample.")
            if judging.has_nan(references[name]):
                raise Problem(
                    f'the reference for output "{name}" has NaN at {sample.label}',
                    "Nothing can be judged against NaN. Correct the sample or the model, or remove the sample.",
                )

    def _require_a_repeat(self, sample: Sample, before: Arrays, again: Arrays) -> None:
        """The model's second outputs for its first sample, after all the others, must pass as an engine's would."""
        if arrays_digest(before) == arrays_digest(again) or before.keys() < set(self.outputs):
            return
        summary = AccuracySummary()
        summary.add(sample.label, judging.judge(self.rules, again, before, self.inputs(sample)))
        if not summary.passed:
            raise Problem(
                "the model's own outputs vary from call to call by more than the tolerance, "
                "so no engine can match them",
                "Make the model repeat, or give each sample its references.",
                verdict=Verdict.NONDETERMINISTIC,
                details=[("again", f"{summary.worst}, at {sample.label}")],
            )

    def _outputs_of_modules(self) -> Iterator[tuple[str, Arrays]]:
        """A module is known by its outputs, so a pin keeps them wherever they are not the references themselves."""
        for name, model in self.parts[""].variants.items():
            eager = model.eager
            samples = [one for its_set, one in self.each_sample() if model is not self._model or its_set.supplied(one)]
            if eager is None or not samples:
                continue
            with suppress(Problem):  # A variant that fails costs only its routes.
                inputs = self.inputs(samples[0])
                if agree(eager(inputs), eager(inputs)):
                    for sample in samples:
                        yield _module_key(name, sample), eager(self.inputs(sample))

    def call(
        self, loaded: Loaded, inputs: Arrays, sample: Sample | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Arrays:
        return loaded.worker.ask_meanwhile(meanwhile, Server.run, loaded.handle, inputs)

    def sources_of_variation(self) -> list[str]:
        return self._model.sources_of_variation(self.inputs(self.data.items[0]))

    def telling_calls(self, part: str, worst_samples: Sequence[str], most: int) -> tuple[str, list[Arrays]]:
        by_label = {label: sample for _, sample in self.each_sample() for label in (sample.label, *sample.row_labels)}
        worst = {by_label[label].key: by_label[label] for label in worst_samples if label in by_label}
        samples = (list(worst.values()) or self.data.items)[:most]
        name = samples[0].label
        if len(samples) > 1:
            name += f" and {len(samples) - 1} more"
        return name, [self.inputs(sample) for sample in samples]

    def traffic(self, selection: str = "") -> Traffic:
        if selection not in self._traffic:
            self._traffic[selection] = self._traffic_of(selection)
        return self._traffic[selection]

    def _traffic_of(self, selection: str) -> Traffic:
        chosen = self.selected(selection, (sample for _, sample in self.each_sample()))
        by_shape = shapes.by_shape([sample for sample in chosen if sample.split == "data"])
        if not by_shape:
            items = self.data.items
            known = listing(list(shapes.by_shape(items)))
            raise selects_nothing(selection, self.selections[selection], items[0].label, len(items), known)
        calls = {
            sample.key: (WeightedCall("", functools.partial(self.inputs, sample), is_held_out=sample.split != "data"),)
            for sample in chosen
        }
        counts = Counter(shapes.label(sample) for sample in chosen)
        return Traffic(
            {shape: calls[sample.key] for shape, sample in by_shape.items()},
            {f"{shapes.label(sample)}, {sample.label}": calls[sample.key] for sample in chosen},
            new_shape_share=list(counts.values()).count(1) / len(chosen),
        )

    def selected(self, selection: str, samples: Iterable[Sample]) -> list[Sample]:
        latency = self.selections.get(selection)
        return [one for one in samples if latency is None or is_selected(latency, "", self.inputs(one), one.label)]

    def timer(self, worker: Worker, timed: Timed, choice: ShapeChoice) -> TimedCalls:
        return TimedCalls(worker, self, timed, choice)

    def placement(self, part: str) -> Placement:
        return Placement(self.data.items[0].on_device)

    def served_timer(self, loaded: Loaded, sample: Sample) -> Callable[[], Call]:
        call = CallToTime("", self.inputs(sample), 1, Placement(sample.on_device))
        loaded.worker.ask(Server.prepare, loaded.handle, sample.key, [call], True)
        # A process that has just woken is cold, so the timed call follows an untimed one.
        return lambda: loaded.worker.ask(Server.time, sample.key, [loaded.handle] * 2)[1]

    def served_samples(self, timed_shapes: Collection[str]) -> list[Sample]:
        by_shape = shapes.by_shape(self.data.items)
        return [by_shape[shape] for shape in timed_shapes]

    def time_modules(self, modules: Mapping[str, ServedModel], others: Loaded | None, sample: Sample) -> Call:
        inputs, waited_before = self.inputs(sample), cpu.queue_wait_ms()
        _, call = modules[""](inputs, sample.on_device, ())
        return replace(call, waited=min(call.ms, cpu.queue_wait_ms() - waited_before))

    def changed_since(self, pin: Pin, pinned: Archive, rules_changed: bool) -> str | None:
        for name, model in self.parts[""].variants.items():
            if model.eager and self._module_moved(name, model.eager, pin, pinned, rules_changed):
                return f"{model.fingerprint.name} gives other outputs"
        return None

    def _module_moved(self, variant: str, eager: Eager, pin: Pin, pinned: Archive, rules_changed: bool) -> bool:
        """Whether its outputs differ from the pinned ones by more than rounding, or by more than the tolerance."""
        summary, gives_references = AccuracySummary(), self.parts[""].variants[variant] is self._model
        for samples, sample in self.each_sample():
            key = _module_key(variant, sample)
            if key not in pinned.entries and gives_references:
                key = sample.key
            if key not in pinned.entries:
                continue
            inputs, before = samples.inputs(sample), pinned[key]
            today = eager(inputs)
            if key == sample.key:  # References that came with the sample say nothing about the module.
                today = {**today, **{output: before[output] for output in samples.supplied(sample)}}
            if upgrade.knows_module_outputs(pin) and not agree(today, before):
                return True
            if not rules_changed and before.keys() == set(self.outputs):
                self.judge(summary, sample, today, before, inputs)
        return summary.seen > 0 and not summary.passed


def _module_key(variant: str, sample: Sample) -> str:
    return f"module/{digest(variant)[:8]}/{sample.key}"
