"""From `data=`, `tolerance=` and `run=` to a workload."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_gpt.core.arrays import Span
from pytest_gpt.core.identity import arrays_digest, digest, function_name
from pytest_gpt.core.problem import Problem, undeclared
from pytest_gpt.core.routes import for_parts
from pytest_gpt.data import shapes
from pytest_gpt.data.formats import Values
from pytest_gpt.data.row_calls import RowCalls
from pytest_gpt.data.samples import ForModel, ForRun, Sample, Samples
from pytest_gpt.data.signature import Signature
from pytest_gpt.data.spooling import DeclaredSets
from pytest_gpt.limits.accuracy.rules import rules_for, scores_in
from pytest_gpt.limits.latency import Latency
from pytest_gpt.limits.limit import Choice
from pytest_gpt.store.pin import Pin
from pytest_gpt.workloads import find_signature
from pytest_gpt.workloads.generation.generate import Generate
from pytest_gpt.workloads.loop.loop import Loop
from pytest_gpt.workloads.loop.run_thread import Driver
from pytest_gpt.workloads.loop.source_loop import SourceLoop
from pytest_gpt.workloads.one_call import OneCall
from pytest_gpt.workloads.source_models import SourceModels
from pytest_gpt.workloads.supplied_engine import SuppliedEngine
from pytest_gpt.workloads.workload import PartSource, Workload


@dataclass(frozen=True)
class ReadWorkload:
    """A workload, and what of it goes into the matched set."""

    workload: Workload
    shapes: dict[str, Span]
    choices: dict[str, list[Choice]]
    """For each latency that selects calls."""
    run: str = ""
    """The name of the user's loop."""
    spot_checked: list[str] = field(default_factory=list)
    """The keys of the samples that the loop was tried on."""
    assets: Path | None = None
    """A folder that the engine needs beside the user's assets."""


@dataclass(frozen=True)
class WorkloadReader:
    keywords: Mapping[str, object]
    declared_shapes: Mapping[str, object]
    """By part."""
    parts: dict[str, PartSource]
    selections: Mapping[str, Latency]
    models: SourceModels
    pin: Pin | None
    stack: ExitStack
    pinned_calls: Callable[[str], RowCalls | None]
    labelled: bool = False
    """Whether the samples may have keys for a score that is not declared."""

    def read(self, supplied: SuppliedEngine | None) -> ReadWorkload:
        """`supplied` is a lone model's `engine=`, which may be all that knows its inputs."""
        data, run = self.keywords.get("data"), self.keywords.get("run")
        if data is None:
            raise undeclared("no data is declared, so there are no samples", "data", '"samples/*.npz"')
        sets = DeclaredSets(
            data,
            self.keywords.get("holdout"),
            self.models.paths,
            self._truths,
            self._scores_read_any_key,
            self.pinned_calls,
            self.models.worker.progress,
            self.stack,
        )
        if isinstance(run, Generate):
            return self._generation(sets, run)
        for latency in self.selections.values():
            if isinstance(latency.when, str):
                advice = "Give when= a function (inputs) -> bool."
                raise Problem(f'latency: when="{latency.when}" is for a guard with run=Generate(...)', advice)
        if callable(run):
            return self._loop(sets, run)
        return self._one_call(sets, supplied)

    def _one_call(self, sets: DeclaredSets, supplied: SuppliedEngine | None) -> ReadWorkload:
        first = sets.first
        signature = self._signature(first, supplied)
        # A score's own function may read any key of a sample, so keys that the model does not know are no fault.
        open_ended = self.labelled or self._scores_read_any_key
        if open_ended:
            notes = self._ignored_text(first, signature)
            if notes:
                signature = self._signature({name: first[name] for name in first if name not in notes}, supplied)
        common = self._common_fields(list(signature.outputs))
        declared = shapes.declared_spans(self.declared_shapes[""], signature)
        bind = ForModel(signature, declared, self._truths, open_ended)
        data, holdout = sets.spool(bind)
        every = data.items + holdout.items if holdout else data.items
        spans = shapes.spans_for(every, declared, self.pin.matched.shapes if self.pin else {})
        workload = OneCall(data=data, holdout=holdout, stated=signature, spans=spans, **common)
        choices = {}
        for name in self.selections:
            workload.traffic(name)  # It refuses one that selects nothing.
            keys = {sample.key for sample in workload.selected(name, data.items)}
            choices[name] = [Choice(digest(one.shapes), one.identity, one.key in keys) for one in data.items]
        return ReadWorkload(workload, spans, choices)

    def _signature(self, first: Values, supplied: SuppliedEngine | None) -> Signature:
        """A truth is no input, unless the model cannot do without it."""
        model, models = self.parts[""].reference, self.models

        def of(values: Values) -> Signature:
            stated = model.signature(values)
            return stated or find_signature.signature(
                model, supplied, values, models.worker, models.plugins, models.paths
            )

        try:
            return of({name: value for name, value in first.items() if name not in self._truths})
        except Problem as problem:
            if self._truths.isdisjoint(first):
                raise
            try:
                return of(first)
            except Problem:
                raise problem from None

    def _ignored_text(self, first: Values, signature: Signature) -> list[str]:
        """The keys with text that the module gives the same outputs without.

        A module with `**kwargs` swallows what is meant for a score's `on=`, and would have it as a constant. Its
        signature does not tell that from a text that it reads from `kwargs`, so each is left out in turn.
        """
        model = self.parts[""].reference
        texts = [name for name in signature.constants if isinstance(first.get(name), str | list)]
        if not (texts and model.eager):
            return []
        known = {name: first[name] for name in first if name in signature.inputs or name not in self._truths}
        flat = signature.flat(known, "the first sample")
        inputs = signature.bind({name: flat[name] for name in flat if name in signature.inputs}, "the first sample")
        expected, ignored = arrays_digest(model.eager(inputs)), []
        for name in texts:
            with suppress(Problem):
                model.signature({other: value for other, value in known.items() if other != name})
                if arrays_digest(model.eager(inputs)) == expected:
                    ignored.append(name)
        model.signature(known)  # The model keeps the constants of the latest call of this.
        return ignored

    def _loop(self, sets: DeclaredSets, run: Callable[..., object]) -> ReadWorkload:
        data, holdout = sets.spool(ForRun(self._truths))
        driver = Driver(run, list(self.parts), self.models.worker.timeout)
        spans: dict[str, Span] = {}
        for part, declared in self.declared_shapes.items():
            spans |= for_parts([part], shapes.declared_spans(declared, None))
        with_sources = SourceLoop(driver, self.parts, self.declared_shapes, self.models, self.stack)
        few = [(sample, data.values(sample)) for sample in self._samples_to_spot_check(data)]
        spot_checks, choices = with_sources.spot_check(few, self.selections)
        workload = Loop(
            data=data,
            holdout=holdout,
            driver=driver,
            spot_checks=spot_checks,
            take_source_pass=with_sources.take_pass,
            repeat_with_sources=with_sources.repeat,
            **self._common_fields(outputs=list(next(iter(spot_checks.results.values())))),
        )
        return ReadWorkload(workload, spans, choices, function_name(run), list(spot_checks.results))

    def _generation(self, sets: DeclaredSets, generate: Generate) -> ReadWorkload:
        from pytest_gpt.models.generation.source import StepModel
        from pytest_gpt.workloads.generation import reading

        model = next(iter(self.parts.values())).reference
        assert isinstance(model, StepModel)
        declared = shapes.declared_spans(self.keywords.get("shapes"), None)
        workload, folder = reading.read(
            model.whole,
            generate,
            sets.spool(ForRun(self._truths)),
            declared,
            self.models.worker.describe().device.fixes_shapes,
            lambda outputs: self._common_fields(outputs, main=outputs[:1]),
        )
        return ReadWorkload(workload, declared, reading.choices(workload), "Generate", assets=folder)

    def _samples_to_spot_check(self, data: Samples) -> list[Sample]:
        """The pin's, while they are all there. Or else the smallest and the largest."""
        by_key = {sample.key: sample for sample in data.items}
        keys = self.pin.matched.witnesses if self.pin else []
        if not keys or not by_key.keys() >= set(keys):
            by_size = sorted(data.items, key=lambda sample: (sample.size, sample.key))
            keys = list(dict.fromkeys([by_size[0].key, by_size[-1].key]))
        return [by_key[key] for key in keys]

    @property
    def _scores_read_any_key(self) -> bool:
        return any(callable(score.on) for score in scores_in(self._tolerance))

    @property
    def _tolerance(self) -> object:
        return self.keywords.get("tolerance")

    @property
    def _truths(self) -> set[str]:
        return {score.truth for score in scores_in(self._tolerance) if score.truth is not None}

    def _common_fields(self, outputs: list[str], main: Sequence[str] = ()) -> dict[str, Any]:
        """Those that all workloads have, less the samples."""
        return {
            "paths": self.models.paths,
            "parts": self.parts,
            "source_models": self.models,
            "formats": self.models.worker.describe().formats,
            "outputs": outputs,
            "rules": rules_for(self._tolerance, outputs, main),
            "scores": scores_in(self._tolerance),
            "selections": self.selections,
            "plugins": self.models.plugins,
        }
