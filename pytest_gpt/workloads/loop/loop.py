"""The workload in which each sample goes through the user's `run`, which calls the engines as often as it likes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.identity import digest
from pytest_gpt.core.timing import Call, weighted_sum
from pytest_gpt.data.batches import Batch
from pytest_gpt.data.samples import Sample
from pytest_gpt.data.signature import Signature
from pytest_gpt.data.state import State
from pytest_gpt.limits.accuracy import judging
from pytest_gpt.limits.bench import Timed
from pytest_gpt.models import outline
from pytest_gpt.models.source import ServedModel
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.pin import Pin
from pytest_gpt.worker.client import Loaded, Worker
from pytest_gpt.worker.loads import Placement
from pytest_gpt.workloads import thin_data
from pytest_gpt.workloads.agreement import agree
from pytest_gpt.workloads.loop import call_tally
from pytest_gpt.workloads.loop.call_tally import CallCounter, Tally
from pytest_gpt.workloads.loop.recording import KeptCall, Kind, Recorder, Recording
from pytest_gpt.workloads.loop.run_thread import WAKING_MS, Driver
from pytest_gpt.workloads.loop.state import Output, RunInWorker, output_of
from pytest_gpt.workloads.loop.timed_runs import WHOLE_RUN, TimedRuns
from pytest_gpt.workloads.loop.with_engines import allowed_calls, run_with_engines
from pytest_gpt.workloads.timed_calls import ShapeChoice, TimedCalls
from pytest_gpt.workloads.traffic import CallMix, Traffic, WeightedCall
from pytest_gpt.workloads.workload import PinnedRun, Usage, Workload, stored_name

_COMMON_SHARE = 0.25


@dataclass(frozen=True)
class SourcePass:
    """What `run` did with the source models."""

    results: Archive
    recorder: Recorder
    usages: dict[str, Usage]
    tallies: dict[str, Tally]
    """By the sample's key."""
    state: set[Output]

    @property
    def most_calls(self) -> int:
        return max(tally.count for tally in self.tallies.values())


@dataclass(frozen=True)
class SpotChecks:
    """What `run` does today with the source models on a few samples, which every check can afford."""

    results: dict[str, Arrays]
    """By the sample's key."""
    tallies: dict[str, Tally]
    signatures: dict[str, list[Signature]]
    """The ways in which it called each part."""


@dataclass(frozen=True)
class _PinnedPass:
    """What a pin knows of its source pass."""

    signatures: dict[str, Signature]
    most_calls: int


@dataclass(kw_only=True)
class Loop(Workload):
    """The source pass is taken when it is first needed. A plain check needs none: it records the pinned engines."""

    driver: Driver
    spot_checks: SpotChecks
    take_source_pass: Callable[[Loop], SourcePass]
    repeat_with_sources: Callable[[Loop, Sequence[Sample]], None]
    """Refuses a `run` that does not make the same calls again."""
    _source_pass: SourcePass | None = None
    _pinned: _PinnedPass | None = None
    _pinned_engines_calls: Recorder | None = None
    _latest_ms: dict[str, float] = field(default_factory=dict)
    """How long each sample's latest run with engines took, by its key."""
    _latest_tallies: dict[str, Tally] = field(default_factory=dict)
    _fed_with_state: dict[str, set[str]] = field(default_factory=dict)
    """By part, the inputs that engines have been given state for."""

    feeds_outputs_back: ClassVar[bool] = True
    judges_raw_outputs: ClassVar[bool] = False
    chooses_its_batch: ClassVar[bool] = True

    # What `run` does with the source models

    @property
    def source_pass(self) -> SourcePass:
        if self._source_pass is None:
            self._source_pass = self.take_source_pass(self)
        return self._source_pass

    @property
    def _stand_in(self) -> _PinnedPass | None:
        """The pin's word for the source pass, for as long as none has been taken."""
        return None if self._source_pass else self._pinned

    def source_result(self, sample: Sample) -> Arrays | None:
        """What `run` returns today with the source models, if that is known."""
        if self._source_pass:
            return self._source_pass.results[sample.key]
        return self.spot_checks.results.get(sample.key)

    def source_tally(self, sample: Sample) -> Tally | None:
        """The calls that `run` makes today with the source models, if that is known."""
        return (self._source_pass or self.spot_checks).tallies.get(sample.key)

    def recorder(self) -> Recorder:
        return Recorder({part: Recording(self.paths.scratch) for part in self.parts}, self.selections)

    def references(self) -> Iterator[tuple[str, Arrays]]:
        results = self.source_pass.results
        for key in results.entries:
            yield key, results[key]
        yield from call_tally.entries(self.source_pass.tallies, self.traffic().by_shape[WHOLE_RUN])

    @property
    def most_calls(self) -> int:
        return (self._stand_in or self.source_pass).most_calls

    def signature(self, part: str) -> Signature:
        return self._stand_in.signatures[part] if self._stand_in else self.usage(part).signature

    def state_of(self, part: str) -> tuple[str, ...]:
        if self._stand_in:
            return self._stand_in.signatures[part].state
        return tuple(name for name in self.signature(part).outputs if output_of(part, name) in self.source_pass.state)

    def usage(self, part: str) -> Usage:
        return self.source_pass.usages[part]

    def inputs(self, sample: Sample) -> dict[str, Any]:
        return self.set_of(sample).values(sample)

    def batch(self, sample: Sample) -> Batch:
        return Batch(0, {})

    def thin_data(self) -> Iterator[str]:
        return thin_data.of_runs(self)

    # With engines

    def call(
        self, loaded: Loaded, inputs: Arrays, sample: Sample | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Arrays:
        if meanwhile:
            meanwhile()
        if sample is None:
            return self._run(loaded, inputs)[0]
        recorder, counter = self._recorder_of_first_pass(), CallCounter()

        def note(part: str, given: Arrays) -> None:
            counter.add(part, given)
            if recorder:
                recorder.add(sample, part, given)

        outputs, call = self._run(loaded, inputs, note)
        self._latest_tallies[sample.key] = counter.tally()
        self._latest_ms[sample.key] = call.unhindered_ms
        return outputs

    def _recorder_of_first_pass(self) -> Recorder | None:
        """Without a source pass, the calls to time are those that the pinned engines get in their first pass."""
        if self._stand_in is None:
            return None
        if self._pinned_engines_calls is None:
            self._pinned_engines_calls = self.recorder()
        is_whole = self._pinned_engines_calls.samples >= sum(len(one.items) for one in self.sets)
        return None if is_whole else self._pinned_engines_calls

    def _run(
        self, loaded: Loaded, inputs: Arrays, note: Callable[[str, Arrays], None] | None = None, is_timed: bool = False
    ) -> tuple[Arrays, Call]:
        def note_state(part: str, given: Arrays) -> None:
            if note:
                note(part, given)
            fed = self._fed_with_state.setdefault(part, set())
            fed.update(name for name, value in given.items() if isinstance(value, State))

        signatures = {part: replace(self.signature(part), state=self.state_of(part)) for part in self.parts}
        most = self.most_calls
        return run_with_engines(
            self.driver, loaded, signatures, inputs, most_by_the_source=most, note=note_state, is_timed=is_timed
        )

    def confirm_calls(self) -> str:
        """An engine may lead `run` to other calls by other outputs. A `run` that skips calls by itself is refused."""
        doubtful = [
            sample
            for _, sample in self.each_sample()
            if self.source_tally(sample) not in (None, self._latest_tallies.get(sample.key))
        ]
        if doubtful:
            self.repeat_with_sources(self, doubtful)
        return digest({key: tally.digest for key, tally in self._latest_tallies.items()})[:16]

    def telling_calls(self, part: str, worst_samples: Sequence[str], most: int) -> tuple[str, list[Arrays]]:
        calls = [call for call in self.traffic().by_shape[WHOLE_RUN] if call.part == part]
        commonest = sorted(calls, key=lambda call: -call.weight)[:most]
        return "recorded calls", [call.inputs() for call in commonest]

    # Timing

    def timer(self, worker: Worker, timed: Timed, choice: ShapeChoice) -> TimedCalls:
        if timed == Timed():
            return TimedRuns(worker, self, choice)
        return TimedCalls(worker, self, timed, choice, brief=True)

    def placement(self, part: str) -> Placement:
        return Placement(frozenset(self._fed_with_state.get(part, ())), self.state_of(part))

    def served_timer(self, loaded: Loaded, sample: Sample) -> Callable[[], Call]:
        return lambda: self._run(loaded, self.inputs(sample), is_timed=True)[1]

    def served_samples(self, timed_shapes: Collection[str]) -> list[Sample]:
        samples = self.samples_by_time()
        return [samples[len(samples) // 2]]

    def time_modules(self, modules: Mapping[str, ServedModel], others: Loaded | None, sample: Sample) -> Call:
        calls: list[Call] = []

        def serve(part: str, arguments: Mapping[str, Any]) -> Arrays:
            signature, where = self.signature(part), f"a call of {part or 'the model'}"
            given = signature.bind(signature.flat(arguments, where), where, keep_state=part in modules)
            if part in modules:
                outputs, taken = modules[part](given, (), self.state_of(part))
            else:
                assert others is not None
                with closing(RunInWorker(others, is_timed=True)) as in_worker:
                    outputs = in_worker.call(part, given, ())
                    taken = in_worker.time_in_engines()
            calls.append(taken)
            return outputs

        finished = self.driver(copy.deepcopy(self.inputs(sample)), serve, allowed_calls(self.most_calls))
        return weighted_sum([*calls, finished.own], [1] * (len(calls) + 1))

    def samples_by_time(self) -> list[Sample]:
        """The quickest first, by their latest runs with engines."""
        samples = [sample for _, sample in self.each_sample()]
        return sorted(samples, key=lambda sample: self._latest_ms.get(sample.key, 0))

    def traffic(self, selection: str = "") -> Traffic:
        kinds = self._kinds()
        if not selection:
            total = sum(kind.count for _, kind in kinds)
            mix = tuple(call for part, kind in kinds for call in self._standing_for(part, kind, kind.count / total))
            return Traffic({WHOLE_RUN: mix}, {WHOLE_RUN: mix})
        chosen = [(part, call) for part, kind in kinds if selection in kind.selections for call in kind.kept()]
        traffic = Traffic({}, {})
        for part, call in sorted(chosen, key=lambda entry: entry[1].rank()):
            shape, alone = f"{part} {call.shape}".strip(), (self._weighted(part, call, 1),)
            traffic.every[f"{shape}, {call.label}"] = alone
            traffic.by_shape.setdefault(shape, alone)
        return traffic

    def largest_calls(self) -> dict[str, CallMix]:
        return {"the largest": tuple(self._weighted(part, kind.ends[-1], 1) for part, kind in self._kinds())}

    def _kinds(self) -> list[tuple[str, Kind]]:
        if self._stand_in and self._pinned_engines_calls:
            recorder = self._pinned_engines_calls
        else:
            recorder = self.source_pass.recorder
        recorder.require_every_call(self.driver.name, self.data.items[0], len(self.data.items))
        return [(part, kind) for part, recording in recorder.recordings.items() for kind in recording.kinds]

    def _standing_for(self, part: str, kind: Kind, share: float) -> list[WeightedCall]:
        """A common kind whose size varies gets a small, a middling and a large call. Any other gets the middling."""
        drawn = sorted(kind.drawn, key=KeptCall.rank)
        sixths = [3]
        if share >= _COMMON_SHARE and drawn[0].bytes != drawn[-1].bytes:
            sixths = [1, 3, 5]
        weight = kind.count / len(sixths) / len(self.data.items)
        return [self._weighted(part, drawn[len(drawn) * sixth // 6], weight) for sixth in sixths]

    def _weighted(self, part: str, call: KeptCall, weight: float) -> WeightedCall:
        return WeightedCall(part, lambda: self.signature(part).completed(call.inputs()), weight)

    # Against a pin

    def hold_to(self, pin: Pin) -> str | None:
        names = {part: stored_name(part, next(iter(source.variants))) for part, source in self.parts.items()}
        if pin.most_calls and pin.outlines.keys() >= set(names.values()):
            known = {part: outline.signature(pin.outlines[name]) for part, name in names.items()}
            today = self.spot_checks.signatures
            if all(known[part].can_stand_in_for(call) for part, calls in today.items() for call in calls):
                self._pinned = _PinnedPass(known, pin.most_calls)
                return None
        return f"{self.driver.name} calls it with other arguments"

    def changed_since(self, pin: Pin, pinned: Archive, rules_changed: bool) -> str | None:
        """At first on the spot checks only. Engines on the other samples are judged against the pin's references."""
        for _, sample in self.each_sample():
            if sample.key in pinned.entries and self._returns_something_else(sample, pinned, rules_changed):
                return f"{self.driver.name} gives other outputs"
        return self._other_calls(pin, pinned) or self._state_looked_at()

    def _state_looked_at(self) -> str | None:
        """The pin's engines would hand `run` as `State` what it now needs as an array."""
        if not (self._pinned and self._source_pass):
            return None
        for part, signature in self._pinned.signatures.items():
            for name in signature.state:
                if name not in self.state_of(part):
                    return f'{self.driver.name} no longer only hands "{name}" back'
        return None

    def _returns_something_else(self, sample: Sample, pinned: Archive, rules_changed: bool) -> bool:
        today = self.source_result(sample)
        if not today:
            return False
        before = pinned[sample.key]
        findings = [] if rules_changed else judging.judge(self.rules, today, before, self.inputs(sample))
        within_the_tolerance = all(one.passed for one in findings if one.rows is None)
        return not (within_the_tolerance and agree(today, before, strict=True))

    def _other_calls(self, pin: Pin, pinned: Archive) -> str | None:
        """In words, how `run` calls the source models otherwise than it did, on the samples where that is known."""
        for _, sample in self.each_sample():
            today, before = self.source_tally(sample), call_tally.pinned_tally(pinned, sample.key)
            if today is None or sample.key not in pinned.entries or today == before:
                continue
            if before and today.count == before.count:
                was = "of other shapes"
            elif before:
                was = f"not {before.count:,}"
            elif today.count > pin.most_calls:  # A pin without tallies knows only its longest run.
                was = f"not {pin.most_calls:,} at most"
            else:
                continue
            return f"{self.driver.name} makes other calls: {today.count:,} for {sample.label}, {was}"
        return None

    def look_closer(self) -> bool:
        return self.source_pass is not None

    def code_that_moved(self, pin: Pin) -> str | None:
        pinned = pin.matched.model
        if all(name in pinned and pinned[name].same_as(model.fingerprint) for name, (_, model) in self.models.items()):
            return self.driver.name
        return None

    def pinned_run(self, pin: Pin, pinned: Archive) -> PinnedRun | None:
        if not self._other_calls(pin, pinned):
            return None
        today = self.traffic().by_shape[WHOLE_RUN]
        before = call_tally.pinned_run(pinned, today)
        if not before:
            return None
        added_calls = sum(call.weight for call in today) - sum(call.weight for call in before)
        return PinnedRun(WHOLE_RUN, before, max(0.0, added_calls) * WAKING_MS)
