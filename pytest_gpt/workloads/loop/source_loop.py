"""The user's `run` with the source models in it. That gives the references, and all that a build must know."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.identity import arrays_digest, digest
from pytest_gpt.core.problem import Problem, counted, listing
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.data import shapes
from pytest_gpt.data.samples import Sample
from pytest_gpt.data.signature import Signature
from pytest_gpt.limits.accuracy import broken_outputs, judging
from pytest_gpt.limits.latency import Latency
from pytest_gpt.limits.limit import Choice
from pytest_gpt.store.arrays import Archive, write_archive
from pytest_gpt.workloads import find_signature, scoring
from pytest_gpt.workloads.agreement import agree
from pytest_gpt.workloads.judge import Judge
from pytest_gpt.workloads.loop import recorded_usage
from pytest_gpt.workloads.loop.call_tally import CallCounter, Tally
from pytest_gpt.workloads.loop.loop import Loop, SourcePass, SpotChecks
from pytest_gpt.workloads.loop.recording import Recording
from pytest_gpt.workloads.loop.run_thread import Driver
from pytest_gpt.workloads.loop.state import Output, StateTrial, output_of
from pytest_gpt.workloads.loop.with_engines import allowed_calls
from pytest_gpt.workloads.references import References
from pytest_gpt.workloads.source_models import RunSource, SourceModels
from pytest_gpt.workloads.traffic import BadSelection, is_selected
from pytest_gpt.workloads.workload import PartSource, Usage

_REMEMBERING: list[object] = []
"""The functions that were refused for a cache. Once that is full, nothing in their runs would show it again."""

OnCall = Callable[[str, Arrays, Arrays], Arrays | None]
"""Sees a part's inputs and outputs, and may return other outputs."""


@dataclass
class SourceLoop:
    driver: Driver
    parts: dict[str, PartSource]
    declared_shapes: Mapping[str, object]
    """By part."""
    models: SourceModels
    stack: ExitStack
    forms: dict[str, list[Signature]] = field(default_factory=dict)
    """The ways in which each part has been called."""
    _lent: weakref.WeakValueDictionary[int, Array] = field(default_factory=weakref.WeakValueDictionary)
    """The outputs that `run` was given in the spot checks and still has, by their `id`."""
    _lent_as: dict[int, Output] = field(default_factory=dict)
    _handed_back: set[Output] = field(default_factory=set)
    _spoiled: bool = False

    def spot_check(
        self, samples: Sequence[tuple[Sample, dict[str, Any]]], selections: Mapping[str, Latency]
    ) -> tuple[SpotChecks, dict[str, list[Choice]]]:
        """Run a few samples. Also returns what each latency that selects calls says of the calls of its part."""
        if self.driver.run in _REMEMBERING:
            raise self._remembers("it did so earlier in this process")
        choices: dict[str, list[Choice]] = {name: [] for name in selections}

        def note(label: str, part: str, inputs: Arrays, outputs: Arrays) -> Arrays:
            for name, latency in selections.items():
                if latency.part in (None, part):
                    shape = [part, sorted((name, array.shape) for name, array in inputs.items())]
                    chosen = is_selected(latency, part, inputs, label)
                    choices[name].append(Choice(digest(shape), arrays_digest(inputs), chosen))
            self._handed_back.update(self._lent_as[id(one)] for one in inputs.values() if id(one) in self._lent)
            return self._lend(part, outputs)

        results, tallies = {}, {}
        with self.models.running() as run_source:
            for sample, values in samples:
                on_call = functools.partial(note, sample.label)
                results[sample.key], tallies[sample.key] = self._run(sample, values, run_source, on_call)
        self._spoil_what_was_kept()
        return SpotChecks(results, tallies, {part: list(forms) for part, forms in self.forms.items()}), choices

    def repeat(self, loop: Loop, samples: Sequence[Sample]) -> None:
        with self.models.running() as run_source:
            for sample in samples:
                self._run_again(loop, sample, run_source, lambda part, inputs, outputs: None)

    def take_pass(self, loop: Loop) -> SourcePass:
        recorder, path = loop.recorder(), loop.paths.scratch / "results.zip"
        tallies: dict[str, Tally] = {}

        def results(run_source: RunSource) -> Iterator[tuple[str, Arrays]]:
            for _, sample in loop.each_sample():

                def note(part: str, inputs: Arrays, outputs: Arrays, sample: Sample = sample) -> None:
                    recorder.add(sample, part, inputs)

                outputs, tallies[sample.key] = self._run_again(loop, sample, run_source, note)
                self._check_results(loop, sample, outputs)
                yield sample.key, {name: outputs[name] for name in loop.outputs}

        with self.models.running() as run_source:
            write_archive(path, results(run_source))
            archive = self.stack.enter_context(Archive(path))
            recorder.require_every_call(self.driver.name, loop.data.items[0], len(loop.data.items))
            usages = {part: self._usage(part, own, run_source) for part, own in recorder.recordings.items()}
            most_calls = max(tally.count for tally in tallies.values())
            self._refuse_unchecked_parts(loop, archive, most_calls, run_source)
            state = self._find_state(loop, archive, run_source)
        return SourcePass(archive, recorder, usages, tallies, state)

    def _find_state(self, loop: Loop, results: Archive, run_source: RunSource) -> set[Output]:
        """Of the outputs that `run` handed back in the spot checks, those that it looks at on no sample."""

        def unread(sample: Sample, candidates: set[Output]) -> set[Output] | None:
            """None if `run` needs a true array for one of them, as `torch.from_numpy` does."""
            trial = StateTrial(candidates)
            try:
                outputs, _ = self._run(sample, loop.inputs(sample), run_source, trial.given, None, trial.taken_back)
            except Problem:
                return None
            return trial.unread if agree(outputs, results[sample.key], strict=True) else None

        state = self._handed_back
        for _, sample in loop.each_sample():
            if not state:
                break
            together = unread(sample, state)
            if together is None:
                together = {output for output in state if unread(sample, {output})}
            state = together
        return state

    def _refuse_unchecked_parts(self, loop: Loop, results: Archive, most_calls: int, run_source: RunSource) -> None:
        def passes_nonsense(part: str, declared_only: bool) -> bool:
            return self._passes_nonsense(part, loop, results, most_calls, run_source, declared_only)

        tried = [("tried", f"{loop.data.items[0].label} and {len(loop.data.items) - 1:,} more")]
        unchecked = [part for part in self.parts if passes_nonsense(part, declared_only=True)]
        if len(unchecked) == len(self.parts):
            raise Problem(
                f"what {self.driver.name} returns would pass whatever its engines give, even nonsense",
                "Judge what it computes from their outputs, within a tighter limit.",
                *(["If a score is an error or a loss, add lower_is_better=True."] if loop.scores else []),
                details=tried,
            )
        for part in unchecked:
            if passes_nonsense(part, declared_only=False):
                raise Problem(
                    f'nonsense from the part "{part}" would pass, so nothing would check it',
                    f"Have {self.driver.name} return something that depends on it, and judge that.",
                    details=tried,
                )

    def _run(
        self,
        sample: Sample,
        values: dict[str, Any],
        run_source: RunSource,
        on_call: OnCall,
        most: int | None = None,
        prepared: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict,
    ) -> tuple[Arrays, Tally]:
        counter = CallCounter()

        def serve(part: str, arguments: Mapping[str, Any]) -> Arrays:
            where = f"a call of {part or 'the engine'}"
            arguments = prepared(arguments)
            signature = self._signature(part, arguments)
            inputs = signature.bind(signature.flat(arguments, where), where)
            model = self.parts[part].reference
            outputs = run_source(model, inputs, where)
            counter.add(part, inputs)
            replaced = on_call(part, inputs, outputs)
            if replaced:
                return replaced
            return outputs if model.eager else {name: array.copy() for name, array in outputs.items()}

        try:
            return self.driver(values, serve, most).outputs, counter.tally()
        except BadSelection:
            raise
        except Problem as problem:
            raise problem.but(headline=f"at {sample.label}: {problem.headline}") from None

    def _run_again(self, loop: Loop, sample: Sample, run_source: RunSource, on_call: OnCall) -> tuple[Arrays, Tally]:
        """A run that must go as any earlier one of this sample did, with the source models."""
        before, expected = loop.source_tally(sample), loop.source_result(sample)
        if before is None or expected is None:
            return self._run(sample, loop.inputs(sample), run_source, on_call)
        try:
            outputs, tally = self._run(sample, loop.inputs(sample), run_source, on_call)
        except Problem as problem:
            if self._spoiled:
                raise self._remembers(f"the second time, {problem.headline}") from None
            raise
        if not agree(outputs, expected, strict=True):
            if self._spoiled:
                raise self._remembers(f"at {sample.label}, it used outputs that it had kept")
            raise Problem(
                f"at {sample.label}: {self.driver.name} returns something else each time, with the source models",
                "Make it repeat: seed any sampling inside it, for each sample, and return no times or counters.",
                verdict=Verdict.NONDETERMINISTIC,
            )
        if tally != before:
            again = "calls of other shapes" if tally.count == before.count else counted(tally.count, "call")
            raise self._remembers(f"at {sample.label}, it made {counted(before.count, 'call')} at first, then {again}")
        return outputs, tally

    def _remembers(self, sign: str) -> Problem:
        _REMEMBERING.append(self.driver.run)
        return Problem(
            f"{self.driver.name} remembers an earlier run, so the engine would not be what is judged: {sign}",
            "Keep its cache within one run, or turn the cache off for the guard.",
        )

    def _lend(self, part: str, outputs: Arrays) -> Arrays:
        """Copies, which can be found again if `run` keeps them."""
        copies = {name: array.copy() for name, array in outputs.items()}
        for name, copy in copies.items():
            self._lent[id(copy)] = copy
            self._lent_as[id(copy)] = output_of(part, name)
        return copies

    def _spoil_what_was_kept(self) -> None:
        """A `run` may make all its calls and still use earlier outputs. Now that will show in its next results."""
        for kept in list(self._lent.values()):
            if kept.flags.writeable:
                kept[...] = broken_outputs.like({"": kept}, np.random.default_rng(0))[""]
                self._spoiled = True
        self._lent.clear()

    def _signature(self, part: str, arguments: Mapping[str, Any]) -> Signature:
        model, forms, models = self.parts[part].reference, self.forms.setdefault(part, []), self.models
        signature = model.signature_of_call(arguments) or next(iter(forms), None)
        signature = signature or find_signature.signature(
            model, None, arguments, models.worker, models.plugins, models.paths
        )
        if not any(signature is form for form in forms):
            forms.append(signature)
        return signature

    def _check_results(self, loop: Loop, sample: Sample, outputs: Arrays) -> None:
        if outputs.keys() != set(loop.outputs):
            raise Problem(
                f"at {sample.label}: {self.driver.name} returned {listing(list(outputs))}, "
                f"and for another sample {listing(loop.outputs)}",
                "Return the same keys for every sample.",
            )
        if spoiled := [name for name, array in outputs.items() if judging.has_nan(array)]:
            raise Problem(
                f'at {sample.label}: {self.driver.name} returned NaN in "{spoiled[0]}", with the source models',
                "Nothing can be judged against NaN. Correct the sample or the function, or remove the sample.",
            )

    def _usage(self, part: str, recording: Recording, run_source: RunSource) -> Usage:
        what, model = f'the part "{part}"' if part else "the model", self.parts[part].reference
        signature = recorded_usage.one_signature(self.forms[part], recording, what)
        shortened = {
            frozenset(call.shapes): call for call in recording.kept() if len(call.shapes) < len(signature.inputs)
        }
        for call in shortened.values():
            inputs = call.inputs()
            expected = run_source(model, inputs, call.label)
            try:
                found = run_source(model, signature.completed(inputs), call.label)
            except Problem:
                found = {}
            if len(found) != len(expected) or not agree(dict(zip(expected, found.values(), strict=True)), expected):
                left_out = listing([name for name in signature.inputs if name not in inputs], 2)
                raise Problem(
                    f"{call.label} gives {what} no {left_out}, and zeros or empty arrays there change its outputs",
                    f"Pass them in every call. Or: {recorded_usage.OWN_PART}",
                )
        declared = shapes.declared_spans(self.declared_shapes[part], signature)
        return recorded_usage.usage_of(signature, recording, declared, self.models.paths.scratch / f"calls-{part}.zip")

    def _passes_nonsense(
        self, part: str, loop: Loop, results: Archive, most_calls: int, run_source: RunSource, declared_only: bool
    ) -> bool:
        """Whether `data` passes with nonsense from this part."""

        def run_with_nonsense(sample: Sample, rng: np.random.Generator) -> Arrays | None:
            def spoil(called: str, inputs: Arrays, outputs: Arrays) -> Arrays | None:
                return broken_outputs.like(outputs, rng) if called == part else None

            try:
                with np.errstate(all="ignore"):
                    return self._run(sample, loop.inputs(sample), run_source, spoil, allowed_calls(most_calls))[0]
            except Problem:
                return None

        new_judge = functools.partial(Judge, loop, declared_only)
        return scoring.passes_nonsense(loop, References([results]), run_with_nonsense, new_judge)
