"""The workload in which each sample goes through the user's `run`, which calls the engines as often as it likes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.identity import digest
from pytest_gpt.core.limits import Latency
from pytest_gpt.core.problem import Problem, counted, listing
from pytest_gpt.core.timing import Call, weighted_sum
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.data.batches import Batch
from pytest_gpt.data.samples import Sample
from pytest_gpt.data.signature import Signature
from pytest_gpt.models import outline
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.pin import Pin
from pytest_gpt.worker.client import Loaded, WorkerError
from pytest_gpt.workloads.loop.call_tally import CallCounter, Tally
from pytest_gpt.workloads.loop.recording import KeptCall, Kind, Recording
from pytest_gpt.workloads.loop.run_thread import MOST_CALLS, Driver
from pytest_gpt.workloads.traffic import Replay, Step, Traffic, is_selected, selects_nothing
from pytest_gpt.workloads.workload import Usage, Workload, stored_name

WHOLE_RUN = "a whole run"

_LONGER, _MORE_CALLS = 4, 16
"""Engines may take a loop this many times as far as the source models ever did, and this many calls more."""
_COMMON_SHARE = 0.25


def allowed_calls(most_by_the_source: int) -> int:
    return min(MOST_CALLS, _LONGER * most_by_the_source) + _MORE_CALLS


class RunFailed(WorkerError):
    """`run` works with the source models, and not with what these engines gave it."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Verdict.INACCURATE)


class Recorder:
    """The calls of one pass over all samples."""

    def __init__(self, recordings: dict[str, Recording], selections: Mapping[str, Latency]) -> None:
        self.recordings = recordings
        self._selections = selections
        self._numbers: dict[str, int] = {}
        self._sample: Sample | None = None
        self.samples = 0

    def add(self, sample: Sample, part: str, inputs: Arrays) -> None:
        if sample is not self._sample:
            self._sample, self._numbers = sample, {}
            self.samples += 1
        number = self._numbers[part] = self._numbers.get(part, -1) + 1
        label = f"call {number} of {sample.label}"
        chosen = (name for name, latency in self._selections.items() if is_selected(latency, part, inputs, label))
        self.recordings[part].add(sample, number, inputs, frozenset(chosen))

    def require_every_call(self, run: str, first: Sample, count: int) -> None:
        for part, recording in self.recordings.items():
            if not recording.kinds:
                raise Problem(
                    f'{run} never calls the part "{part}", from {first.label} on, so nothing would check it',
                    "Add samples that reach it to data=, or remove the part.",
                )
        kinds = [kind for recording in self.recordings.values() for kind in recording.kinds]
        for name, latency in self._selections.items():
            if not any(name in kind.selections for kind in kinds):
                shapes = listing(list(dict.fromkeys(call.shape for kind in kinds for call in kind.ends)))
                raise selects_nothing(name, latency, first.label, count, shapes)


@dataclass(frozen=True)
class SourcePass:
    """What `run` did with the source models."""

    results: Archive
    recorder: Recorder
    usages: dict[str, Usage]
    tallies: dict[str, Tally]
    """By the sample's key."""

    @property
    def most_calls(self) -> int:
        return max(tally.count for tally in self.tallies.values())


@dataclass(frozen=True)
class Pinned:
    """What a pin knows of its source pass."""

    signatures: dict[str, Signature]
    most_calls: int


@dataclass(kw_only=True)
class Loop(Workload):
    """The source pass is taken when it is first needed. A plain check needs none: it records the pinned engines."""

    feeds_outputs_back: ClassVar[bool] = True
    driver: Driver
    take_source_pass: Callable[[Loop], SourcePass]
    repeat_with_sources: Callable[[Loop, Sequence[Sample]], None]
    """Refuses a `run` that does not make the same calls again."""
    witnessed: dict[str, Arrays]
    """What `run` returns today with the source models, for a few samples."""
    witnessed_tallies: dict[str, Tally]
    witnessed_calls: dict[str, list[Signature]]
    """The ways in which it called each part then."""
    pinned: Pinned | None = None
    latest_ms: dict[str, float] = field(default_factory=dict)
    """How long each sample's latest run took, by its key."""
    _latest_tallies: dict[str, Tally] = field(default_factory=dict)
    """Each sample's calls in its latest run with engines."""
    _source_pass: SourcePass | None = None
    _own_pass: Recorder | None = None

    @property
    def source_pass(self) -> SourcePass:
        self._source_pass = self._source_pass or self.take_source_pass(self)
        return self._source_pass

    @property
    def moves_in_jumps(self) -> bool:
        return True

    def source_result(self, sample: Sample) -> Arrays | None:
        """What `run` returns today with the source models, if that is known."""
        return self._source_pass.results[sample.key] if self._source_pass else self.witnessed.get(sample.key)

    def source_tally(self, sample: Sample) -> Tally | None:
        """The calls that `run` makes today with the source models, if that is known."""
        return (self._source_pass.tallies if self._source_pass else self.witnessed_tallies).get(sample.key)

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

    def hold_to(self, pin: Pin) -> None:
        """Take the pin's word for its source pass, if its engines could take today's calls."""
        names = {part: stored_name(part, next(iter(source.variants))) for part, source in self.parts.items()}
        if pin.most_calls and pin.outlines.keys() >= set(names.values()):
            known = {part: outline.signature(pin.outlines[name]) for part, name in names.items()}
            if all(
                known[part].can_stand_in_for(call) for part, calls in self.witnessed_calls.items() for call in calls
            ):
                self.pinned = Pinned(known, pin.most_calls)

    def recorder(self) -> Recorder:
        return Recorder({part: Recording(self.paths.scratch) for part in self.parts}, self.selections)

    def signature(self, part: str) -> Signature:
        return self.pinned.signatures[part] if self.pinned and not self._source_pass else self.usage(part).signature

    def usage(self, part: str) -> Usage:
        return self.source_pass.usages[part]

    def inputs(self, sample: Sample) -> dict[str, Any]:
        return self.set_of(sample).values(sample)

    def batch(self, sample: Sample) -> Batch:
        return Batch(0, {})

    def call(
        self, loaded: Loaded, inputs: Arrays, sample: Sample | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Arrays:
        if meanwhile:
            meanwhile()
        recorder = None
        if sample and self.pinned and not self._source_pass:
            self._own_pass = self._own_pass or self.recorder()
            recorder = self._own_pass if self._own_pass.samples < sum(len(one.items) for one in self.sets) else None
        counter = CallCounter()

        def note(part: str, given: Arrays) -> None:
            counter.add(part, given)
            if recorder and sample:
                recorder.add(sample, part, given)

        outputs, call = self.timed_run(loaded, inputs, note)
        if sample:
            self._latest_tallies[sample.key] = counter.tally()
            self.latest_ms[sample.key] = call.unhindered_ms
        return outputs

    def timed_run(
        self, loaded: Loaded, inputs: Arrays, note: Callable[[str, Arrays], None] | None = None, warm: bool = False
    ) -> tuple[Arrays, Call]:
        """The time is that of the engines and of `run`'s own code, without the way to the worker and back."""
        calls: list[Call] = []
        ours: list[Problem] = []

        def serve(part: str, arguments: Mapping[str, Any]) -> Arrays:
            signature, where = self.signature(part), f"a call of {part or 'the engine'}"
            given = signature.bind(signature.flat(arguments, where), where)
            try:
                if note:
                    note(part, given)
            except Problem as problem:
                ours.append(problem)
                raise
            outputs, call = loaded.worker.ask("serve", loaded.handle, part, signature.completed(given), warm)
            calls.append(call)
            return {name: array.copy() for name, array in outputs.items()}

        most = (self.pinned if self.pinned and not self._source_pass else self.source_pass).most_calls
        try:
            finished = self.driver(copy.deepcopy(dict(inputs)), serve, allowed_calls(most))
        except Problem as problem:
            if problem in ours:
                raise
            if problem.verdict is Verdict.TIMEOUT:
                raise WorkerError(problem.headline, Verdict.TIMEOUT) from None
            raise RunFailed(
                f"{problem.headline}; with the source models it works, in at most {counted(most, 'call')}"
            ) from None
        return finished.outputs, weighted_sum([*calls, finished.own], [1] * (len(calls) + 1))

    def traffic(self, selection: str = "") -> Traffic:
        kinds = self._kinds()
        if not selection:
            calls = sum(kind.count for _, kind in kinds)
            replay = tuple(step for part, kind in kinds for step in self._standing_for(part, kind, kind.count / calls))
            return Traffic({WHOLE_RUN: replay}, {WHOLE_RUN: replay})
        chosen = [(part, call) for part, kind in kinds if selection in kind.selections for call in kind.kept()]
        traffic = Traffic({}, {})
        for part, call in sorted(chosen, key=lambda entry: entry[1].rank()):
            shape = f"{part} {call.shape}".strip()
            replay = traffic.every[f"{shape}, {call.label}"] = (self._step(part, call, 1),)
            traffic.by_shape.setdefault(shape, replay)
        return traffic

    def largest_calls(self) -> dict[str, Replay]:
        return {"the largest": tuple(self._step(part, kind.ends[-1], 1) for part, kind in self._kinds())}

    def _kinds(self) -> list[tuple[str, Kind]]:
        recorder = self._own_pass if self._own_pass and not self._source_pass else self.source_pass.recorder
        recorder.require_every_call(self.driver.name, self.data.items[0], len(self.data.items))
        return [(part, kind) for part, recording in recorder.recordings.items() for kind in recording.kinds]

    def _standing_for(self, part: str, kind: Kind, share: float) -> list[Step]:
        """A common kind whose size varies gets a small, a middling and a large call."""
        drawn = sorted(kind.drawn, key=KeptCall.rank)
        places = (1, 3, 5) if share >= _COMMON_SHARE and drawn[0].bytes != drawn[-1].bytes else (3,)
        weight = kind.count / len(places) / len(self.data.items)
        return [self._step(part, drawn[len(drawn) * place // 6], weight) for place in places]

    def _step(self, part: str, call: KeptCall, weight: float) -> Step:
        return Step(part, lambda: self.signature(part).completed(call.inputs()), weight)
