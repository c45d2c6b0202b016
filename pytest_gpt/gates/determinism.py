"""Whether an engine gives the same outputs again: on another call, on another load, and in another batch."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from pytest_gpt.core.advice import Action, Step, Term
from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.identity import arrays_digest
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.core.verdicts import GateName, Origin, Status, Verdict
from pytest_gpt.data.samples import Sample
from pytest_gpt.data.shapes import by_shape, ends_and_middle
from pytest_gpt.gates.accuracy import result_of
from pytest_gpt.gates.gate import Candidate, Incumbent
from pytest_gpt.limits.accuracy import judging, metrics
from pytest_gpt.limits.accuracy.findings import AccuracySummary
from pytest_gpt.limits.figures import Figures, GateResult
from pytest_gpt.measure.bench import Bench
from pytest_gpt.measure.mixed_batches import MixedBatch, mixed_batches
from pytest_gpt.worker.client import WorkerError
from pytest_gpt.workloads.references import References
from pytest_gpt.workloads.workload import Workload

UNSTEADY = "its outputs vary from call to call"

_CALLS = 100
"""An engine that is wrong on one call in twenty gets through these less than once in a hundred times."""
_SECONDS = 3
_KEPT_BYTES = 64 << 20
_FAR = 1e38
"""For a NaN or an infinity, which a pin cannot hold."""
_BATCH_SHARE = 0.01
_LEAST_ROWS = 64
"""However slow the engine, this many rows run alone, and every outlier."""
_ADVICE = Step("Look for a deterministic route:", Action.SEARCH), Step(f"Add {Term.UPDATE} to pin it.", Action.THEN_PIN)

_result = partial(GateResult, GateName.DETERMINISM)


@dataclass(frozen=True)
class _Repeat:
    sample: Sample
    outputs: Arrays
    spread: float | None
    """How far it is from the sample's first outputs; None if these are the first."""


@dataclass
class SteadinessGate:
    """Every repeat must be accurate, since a race in a kernel spoils only some calls. Other bits are a warning."""

    references: References
    _known: dict[tuple[str, ...], GateResult | None] = field(default_factory=dict)

    def check(self, bench: Bench, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        engine = candidate.engine
        if candidate.origin is Origin.PINNED and incumbent:  # A plain check does not pay for repeats.
            self._known[engine.identity] = None if incumbent.pin.spread is None else _varying(incumbent.pin.spread)
        elif engine.identity not in self._known:
            self._known[engine.identity] = self._first_failed_repeat(bench, engine)
        yield from filter(None, [self._known[engine.identity]])

    def varies(self, engine: Engine) -> bool:
        """Of an engine that has been checked."""
        return self._known[engine.identity] is not None

    def _first_failed_repeat(self, bench: Bench, engine: Engine) -> GateResult | None:
        spreads, workload = [], bench.workload
        for repeat in _repeats(bench, engine):
            sample, summary = repeat.sample, AccuracySummary()
            findings = judging.judge(workload.rules, repeat.outputs, self.references[sample], workload.inputs(sample))
            summary.add(sample.label, findings, sample.split)
            if summary.failed:
                result = result_of(summary)
                return replace(result, message=f"{result.message}; it passed before, so {UNSTEADY}")
            spreads += [] if repeat.spread is None else [repeat.spread]
        if spreads and not (summary := bench.accuracy(engine, self.references, workload.sets).summary).passed:
            result = result_of(summary)  # A loss over a whole set has failed.
            return replace(result, message=f"{result.message}; it passed before, so {UNSTEADY}")
        return _varying(max(spreads)) if spreads else None


@dataclass
class DeterminismGate:
    level: str
    _known: dict[tuple[str, ...], GateResult] = field(default_factory=dict)
    _batches: list[MixedBatch] | None = None

    def check(self, bench: Bench, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        if candidate.engine.identity not in self._known:
            self._known[candidate.engine.identity] = self._check(bench, candidate.engine)
        yield self._known[candidate.engine.identity]

    def _check(self, bench: Bench, engine: Engine) -> GateResult:
        failed = partial(_result, Status.FAILED, verdict=Verdict.NONDETERMINISTIC, advice=_ADVICE)
        for repeat in _repeats(bench, engine):
            if repeat.spread is not None:
                message = f"two calls on {repeat.sample.label} gave other bits, up to {repeat.spread:.3g} apart"
                return failed(message, Figures(spread=repeat.spread))
        if self.level != "batch":
            return _result(Status.PASSED, "the same bits on every call and load")
        if self._batches is None:
            self._batches = mixed_batches(bench.workload)
        with bench.running(engine) as run:
            summary, unchecked = _alone_against_batched(bench.workload, self._batches, run)
        assert summary.worst is not None
        message = f"a row alone and in a batch differs by {summary.worst.share:.2%} of the tolerance, limit 1%"
        if summary.worst.share > _BATCH_SHARE:
            return failed(message, details=(("worst", f"{summary.sample}: {summary.worst.element}"),))
        warning = f'determinism="batch" did not check {listing(unchecked)}, since no axis has an entry for each row'
        warnings = (warning,) if unchecked else ()
        return _result(Status.PASSED, f"the same bits on every call and load; {message}", warnings=warnings)


def _varying(spread: float) -> GateResult:
    warning = (
        f'{UNSTEADY}, by up to {spread:.3g}, so this engine may fail now and then; determinism="repeat" forbids that'
    )
    return _result(Status.NO_LIMIT, warning, Figures(spread=spread), warnings=(warning,))


def _repeats(bench: Bench, engine: Engine) -> Iterator[_Repeat]:
    """Call each of some samples several times, on two loads. Yields the first outputs, and any that differ."""
    workload, start = bench.workload, time.monotonic()
    first: dict[str, tuple[Sample, str, Arrays]] = {}

    def again(run: Callable[[Arrays], Arrays]) -> Iterator[_Repeat]:
        for sample, bits, outputs in first.values():
            if arrays_digest(now := run(workload.inputs(sample))) != bits:
                yield _Repeat(sample, now, max(_apart(now.get(name), array) for name, array in outputs.items()))

    with bench.running(engine) as run:
        size = 0
        for sample in itertools.islice(_shapes_first(workload), _CALLS // 3):
            outputs = run(workload.inputs(sample))
            first[sample.key] = sample, arrays_digest(outputs), outputs
            yield _Repeat(sample, outputs, None)
            size += sum(array.nbytes for array in outputs.values())
            if size > _KEPT_BYTES or time.monotonic() > start + _SECONDS / 3:
                break
        for _ in range(max(1, _CALLS // len(first) - 1)):
            yield from again(run)
            if time.monotonic() > start + _SECONDS * 2 / 3:
                break
    with bench.running(engine, fresh=True) as run:
        yield from again(run)


def _shapes_first(workload: Workload) -> Iterator[Sample]:
    """A kernel is chosen by shape, so one sample of each comes before the second of any."""
    every = by_shape(workload.data.items)
    leading = {
        sample.key: sample for sample in (*map(every.__getitem__, ends_and_middle(list(every))), *every.values())
    }
    yield from leading.values()
    yield from (sample for _, sample in workload.each_sample() if sample.key not in leading)


def _apart(one: Array | None, other: Array) -> float:
    """Text, and arrays of two shapes, are 1 apart unless they are equal."""
    if one is None or one.shape != other.shape or metrics.is_exact(one) or metrics.is_exact(other):
        return float(one is None or not np.array_equal(one, other))
    return min(metrics.loss("lInf", one, other), _FAR)


def _alone_against_batched(
    workload: Workload, batches: list[MixedBatch], run: Callable[[Arrays], Arrays]
) -> tuple[AccuracySummary, list[str]]:
    """Rows run alone, and beside other neighbours, judged against the batch; and the outputs that have no rows."""
    summary, checked = AccuracySummary(), set[str]()
    rows, end = 0, time.monotonic() + _SECONDS
    try:
        for mixed in batches:
            if rows >= _LEAST_ROWS and time.monotonic() > end and not mixed.has_outlier:
                continue
            inputs, batch = mixed.inputs(workload), mixed.batch
            together, kept, flipped = run(inputs), range(len(mixed.rows)), range(batch.rows)[::-1]
            rows += len(kept)
            alone = [run(batch.take(inputs, [row])) for row in kept]
            by_row = batch.in_outputs(together, alone[0])
            checked.update(by_row.axes)
            expected, their_inputs = by_row.take(together, kept), batch.take(inputs, kept)
            backwards = by_row.take(run(batch.take(inputs, flipped)), flipped[: len(kept)])
            for other in (by_row.join(alone), backwards) if by_row.axes else ():
                outputs = {**expected, **{name: other[name] for name in by_row.axes}}
                summary.add(mixed.label, judging.judge(workload.rules, outputs, expected, their_inputs))
    except (WorkerError, ValueError) as fault:
        raise Problem(
            'determinism: "batch" cannot be checked, since the engine does not run both one row and a batch',
            "Give the model a free first axis, and let shapes= range from one row to several.",
            details=[("reason", str(fault))],
        ) from None
    if not summary.seen:
        raise Problem(
            'determinism: "batch" cannot be checked, since no two rows make a batch with an output for each',
            "Add a sample of several rows, or two samples of one shape. The first axis must be the batch.",
        )
    return summary, [name for name in workload.outputs if name not in checked]
