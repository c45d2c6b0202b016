"""From `data=`, `tolerance=` and `run=` to a workload."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from pytest_gpt.core.arrays import Span
from pytest_gpt.core.identity import arrays_digest, digest
from pytest_gpt.core.limits import Latency
from pytest_gpt.core.problem import Problem, undeclared
from pytest_gpt.core.routes import for_parts
from pytest_gpt.data import samples, shapes
from pytest_gpt.data.formats import Values
from pytest_gpt.data.samples import Bound, ForModel, ForRun, Sample, Samples
from pytest_gpt.data.signature import Signature
from pytest_gpt.data.sources import Found, SampleSource
from pytest_gpt.guard.budgets import Choice
from pytest_gpt.guard.declaration import Declaration, Part
from pytest_gpt.guard.supplied import SuppliedEngine
from pytest_gpt.limits.accuracy.rules import rules_for, scores_in
from pytest_gpt.store.pin import Pin
from pytest_gpt.workloads import find_signature
from pytest_gpt.workloads.loop.loop import Loop
from pytest_gpt.workloads.loop.run_thread import Driver
from pytest_gpt.workloads.loop.source_loop import SourceLoop
from pytest_gpt.workloads.one_call import OneCall
from pytest_gpt.workloads.source_models import SourceModels
from pytest_gpt.workloads.workload import PartSource, Workload


@dataclass(frozen=True)
class Read:
    """A workload, and what of it goes into the matched set."""

    workload: Workload
    shapes: dict[str, Span]
    witnesses: list[str]
    selected: dict[str, list[Choice]]
    """For each latency that selects calls."""


@dataclass(frozen=True)
class WorkloadReader:
    declared: Declaration
    declared_parts: Mapping[str, Part]
    parts: dict[str, PartSource]
    selections: Mapping[str, Latency]
    models: SourceModels
    pin: Pin | None
    stack: ExitStack

    def read(self, supplied: SuppliedEngine | None) -> Read:
        if self.declared.data is None:
            raise undeclared("no data is declared, so there are no samples", "data", '"samples/*.npz"')
        source = SampleSource("data", self.declared.data, self.models.paths)
        return self._one_call(source, supplied) if self.declared.run is None else self._loop(source)

    def _one_call(self, source: SampleSource, supplied: SuppliedEngine | None) -> Read:
        found = iter(source)
        head = next(found)
        open_ended = any(callable(score.on) for score in scores_in(self.declared.tolerance))
        signature = self._signature(head[1], supplied)
        if open_ended and (notes := self._ignored_text(head[1], signature)):
            signature = self._signature({name: head[1][name] for name in head[1] if name not in notes}, supplied)
        judging = self._judging(list(signature.outputs))
        declared = shapes.declared_spans(self.declared.shapes, signature)
        bind = ForModel(signature, declared, self._truths, open_ended)
        data, holdout = self._sets(source, itertools.chain([head], found), bind)
        pinned = self.pin.matched.shapes if self.pin else {}
        spans = shapes.spans_for([*data.items, *(holdout.items if holdout else ())], declared, pinned)
        workload = OneCall(data=data, holdout=holdout, stated=signature, spans=spans, **judging)
        selected = {}
        for name in self.selections:
            workload.traffic(name)  # It refuses one that selects nothing.
            keys = {sample.key for sample in workload.selected(name, data.items)}
            selected[name] = [Choice(digest(one.shapes), one.identity, one.key in keys) for one in data.items]
        return Read(workload, spans, [], selected)

    def _signature(self, first: Values, supplied: SuppliedEngine | None) -> Signature:
        """A truth is no input, unless the model cannot do without it."""
        model, models = self.parts[""].reference, self.models

        def of(values: Values) -> Signature:
            found = model.signature(values)
            return found or find_signature.signature(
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
        """A module with `**kwargs` swallows what is meant for a score's `on=`, and would have it as a constant."""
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
                ignored += [name] if arrays_digest(model.eager(inputs)) == expected else []
        model.signature(known)
        return ignored

    def _loop(self, source: SampleSource) -> Read:
        run, models = self.declared.run, self.models
        assert callable(run)
        data, holdout = self._sets(source, source, ForRun(self._truths))
        driver = Driver(run, list(self.parts), models.worker.timeout)
        declared_shapes = {name: part.shapes for name, part in self.declared_parts.items()}
        spans: dict[str, Span] = {}
        for name, own in declared_shapes.items():
            spans |= for_parts([name], shapes.declared_spans(own, None))
        loop = SourceLoop(driver, self.parts, declared_shapes, models, self.stack)
        by_size = sorted(data.items, key=lambda sample: (sample.size, sample.key))
        witnesses = self._witnesses(data, [by_size[0], by_size[-1]])
        witnessed = loop.witness([(sample, data.values(sample)) for sample in witnesses], self.selections)
        workload = Loop(
            data=data,
            holdout=holdout,
            driver=driver,
            take_source_pass=loop.take_pass,
            repeat_with_sources=loop.repeat,
            witnessed_calls={part: list(forms) for part, forms in loop.forms.items()},
            witnessed=witnessed.results,
            witnessed_tallies=witnessed.tallies,
            **self._judging(list(next(iter(witnessed.results.values())))),
        )
        return Read(workload, spans, list(witnessed.results), witnessed.selected)

    def _witnesses(self, data: Samples, otherwise: Sequence[Sample]) -> list[Sample]:
        """The pin's, while they are all there."""
        by_key, pinned = {sample.key: sample for sample in data.items}, self.pin.matched.witnesses if self.pin else []
        keys = pinned if pinned and by_key.keys() >= set(pinned) else dict.fromkeys(one.key for one in otherwise)
        return [by_key[key] for key in keys]

    def _sets(
        self, source: SampleSource, found: Iterable[Found], bind: Callable[[Values, str], Bound]
    ) -> tuple[Samples, Samples | None]:
        paths = self.models.paths
        data = samples.spool(source, found, bind, paths.scratch, self.stack)
        if self.declared.holdout is None:
            return data, None
        source = SampleSource("holdout", self.declared.holdout, paths)
        return data, samples.spool(source, source, bind, paths.scratch, self.stack)

    @property
    def _truths(self) -> set[str]:
        return {score.truth for score in scores_in(self.declared.tolerance) if score.truth is not None}

    def _judging(self, outputs: list[str]) -> dict[str, Any]:
        """The fields that all workloads have, less the samples."""
        return {
            "paths": self.models.paths,
            "parts": self.parts,
            "formats": self.models.worker.describe().formats,
            "outputs": outputs,
            "rules": rules_for(self.declared.tolerance, outputs),
            "scores": scores_in(self.declared.tolerance),
            "selections": self.selections,
            "plugins": self.models.plugins,
        }
