"""Racing an engine, as it is served, against what the team serves today.

The two sides live in different processes, so they take turns. A round is one turn of each on every sample.
"""

from __future__ import annotations

import copy
import inspect
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from pytest_gpt.backends import cpu
from pytest_gpt.core import timing
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.problem import Problem, user_code
from pytest_gpt.core.race import Ratio
from pytest_gpt.core.timing import Call
from pytest_gpt.data.nesting import Named
from pytest_gpt.data.samples import CONSTANTS, Sample
from pytest_gpt.limits.bench import Candidate, ServeToday, VersusRace
from pytest_gpt.measure import served_sources
from pytest_gpt.worker import locks
from pytest_gpt.worker.client import Worker
from pytest_gpt.worker.server import Server
from pytest_gpt.workloads.workload import Workload

Timer = Callable[[], Call]
"""Times one sample."""

_MARGIN = 1.1
"""An engine loses only by more than this. One load of the same bytes can be several percent off."""
_PLAIN_LOSS = 2.0
_FEW_ROUNDS = 3
_ROUNDS_FOR_AN_INTERVAL = timing.calls_needed(0.5)
_MOST_ROUNDS = 15
_OVERTIME_MS = 30_000
_TURN_SECONDS, _TURN_CALLS = 0.02, 5


@dataclass(frozen=True)
class _Effort:
    """A race that the engine is not losing ends once it has had so many rounds and has timed so much."""

    rounds: int
    ms: float


_FOR_A_VERDICT = _Effort(_FEW_ROUNDS, 10_000)
_FOR_A_FIGURE = _Effort(1, 1000)


def try_once(workload: Workload, worker: Worker, given: ServeToday) -> None:
    """Raise a Problem if the user's function fails on the first sample."""
    with locks.untimed_use(worker):
        _time_function(workload, given, workload.data.items[0])


def race(
    workload: Workload, worker: Worker, candidate: Candidate, samples: Sequence[Sample], given: ServeToday | None
) -> VersusRace | None:
    """Against the `given` function, or else the source models. None if there is neither."""
    with ExitStack() as stack:
        if given:
            stack.enter_context(locks.timing(worker))
            name, effort = f"{function_name(given)}()", _FOR_A_VERDICT
            theirs: list[Timer] = [partial(_time_function, workload, given, sample) for sample in samples]
            cold = theirs  # It may compile for each shape.
        else:
            sources = served_sources.prepare(workload, worker, candidate)
            if sources is None:
                return None
            stack.enter_context(locks.timing(worker))
            name, theirs = stack.enter_context(sources.timers(samples))
            if sources.is_the_engine:
                return _against_itself(name, theirs)
            effort, cold = _FOR_A_FIGURE, theirs[:1]
        loaded = stack.enter_context(worker.load(candidate.engine, workload.plugins))
        ours = [workload.served_timer(loaded, sample) for sample in samples]
        for timer in (*cold, *ours):
            timer()
        return _run(name, ours, theirs, effort, worker)


class LongSample:
    """Times engines against the source models on a sample that is far longer than those they were tuned for."""

    def __init__(self, workload: Workload, worker: Worker) -> None:
        self._workload = workload
        self._worker = worker
        self._source_ms: dict[int | None, float] = {}
        """By the count of threads."""

    def loss(self, candidate: Candidate, default: Candidate) -> str | None:
        """In words, if the candidate is clearly slower there, and the default route would do better."""
        sample = self._workload.long_sample()
        sources = served_sources.prepare(self._workload, self._worker, candidate) if sample else None
        if sample is None or sources is None:
            return None
        with locks.timing(self._worker):
            if sources.threads not in self._source_ms:
                with sources.timers([sample]) as (_, (timer,)):
                    self._source_ms[sources.threads] = _fastest_call(timer).ms
            source_ms = self._source_ms[sources.threads]
            ms = self._engine_ms(candidate, sample, source_ms)
            if ms <= source_ms * _MARGIN or ms <= self._engine_ms(default, sample, source_ms) * _MARGIN:
                return None
        return f"{sample.label} takes {ms / source_ms:.2f} times as long as with the source model"

    def _engine_ms(self, candidate: Candidate, sample: Sample, source_ms: float) -> float:
        """Noise only adds time, so one that is behind gets more tries."""
        with self._worker.load(candidate.engine, self._workload.plugins, fresh=False) as loaded:
            timer = self._workload.served_timer(loaded, sample)
            times = [timer().ms]
            while len(times) < _FEW_ROUNDS and min(times) > source_ms:
                times.append(timer().ms)
        return min(times)


def _run(name: str, ours: Sequence[Timer], theirs: Sequence[Timer], effort: _Effort, worker: Worker) -> VersusRace:
    turns: list[Call] = []

    def turn(timer: Timer) -> float:
        cpu.wait_until_idle()
        worker.ask(Server.wait_until_idle)
        turns.append(_fastest_call(timer))
        return turns[-1].ms

    our_ms: list[float] = []
    their_ms: list[float] = []
    is_lost = None
    while is_lost is None:
        our_total = their_total = 0.0
        for our_timer, their_timer in zip(ours, theirs, strict=True):
            # Each side leads every other round, so that going first favours neither.
            if len(our_ms) % 2:
                our_total += turn(our_timer)
                their_total += turn(their_timer)
            else:
                their_total += turn(their_timer)
                our_total += turn(our_timer)
        our_ms.append(our_total)
        their_ms.append(their_total)
        ratios = [our / their for our, their in zip(our_ms, their_ms, strict=True)]
        is_lost = _is_lost(ratios, sum(our_ms) + sum(their_ms), effort)
    ms, served_ms = (statistics.median(totals) / len(ours) for totals in (their_ms, our_ms))
    return VersusRace(
        name, ms, served_ms, _summed_up(ratios), len(ratios), is_lost, timing.contention(turns) > timing.CONTENDED
    )


def _against_itself(name: str, timers: Sequence[Timer]) -> VersusRace:
    """A race of the same bytes would show only noise."""
    timers[0]()
    ms = statistics.fmean(_fastest_call(timer).ms for timer in timers)
    return VersusRace(name, ms, ms, Ratio(1, 1, 1), 1, is_lost=False)


def _fastest_call(timer: Timer) -> Call:
    """Of a few, since the first finds cold caches and sleeping threads."""
    end = time.perf_counter() + _TURN_SECONDS
    calls = [timer()]
    while len(calls) < _TURN_CALLS and time.perf_counter() < end:
        calls.append(timer())
    fastest = min(calls, key=lambda call: call.ms)
    return replace(fastest, ms=max(fastest.ms, timing.FLOOR_MS))


def _is_lost(ratios: Sequence[float], spent_ms: float, effort: _Effort) -> bool | None:
    """Whether the engine is clearly slower, or None for another round. Each ratio is its time over the other's.

    Only a loss needs proof. The other side is then the faster one, so a slow one never gets a long race.
    """
    rounds, found = len(ratios), _summed_up(ratios)
    has_interval = rounds >= _ROUNDS_FOR_AN_INTERVAL
    if found.value <= _MARGIN:
        is_plain = rounds >= _FEW_ROUNDS and found.high <= _MARGIN
        is_out_of_time = rounds >= effort.rounds and spent_ms >= effort.ms
        if is_plain or is_out_of_time or has_interval:
            return False
        return None
    if rounds >= _FEW_ROUNDS and found.low >= _PLAIN_LOSS:
        return True
    if has_interval and found.low > _MARGIN:
        return True
    if rounds >= _MOST_ROUNDS or (has_interval and spent_ms >= _OVERTIME_MS):
        return False
    return None


def _summed_up(ratios: Sequence[float]) -> Ratio:
    """The median and its 98% interval. Of too few for that, the least and the greatest."""
    low, high = timing.bounds(ratios)
    if math.isinf(high):
        low, high = min(ratios), max(ratios)
    return Ratio(statistics.median(ratios), low, high)


def _time_function(workload: Workload, given: ServeToday, sample: Sample) -> Call:
    values = _as_given(workload, sample)
    what = f"versus: at {sample.label}, {function_name(given)}()"
    try:
        with user_code(what):
            _wait_for_the_gpu()
            waited_before, start = cpu.queue_wait_ms(), time.perf_counter()
            answer = given(values)
            if inspect.isgenerator(answer):  # One that streams its answer has done nothing yet.
                list(answer)
            _wait_for_the_gpu()
            ms = (time.perf_counter() - start) * 1e3
    except SystemExit:
        raise Problem(f"{what} called exit()", "Return the answer, or raise an error.") from None
    if inspect.isawaitable(answer) or inspect.isasyncgen(answer):
        raise Problem(f"{what} returned before it had its answer", "Give a function that waits, as asyncio.run() does.")
    return Call(ms, waited=min(ms, cpu.queue_wait_ms() - waited_before))


def _as_given(workload: Workload, sample: Sample) -> Named:
    """A copy, since the function may write to it. What came on the GPU starts there, as it does for the engine."""
    values = Named(copy.deepcopy(workload.set_of(sample).values(sample)))
    values.pop(CONSTANTS, None)
    if _uses_the_gpu():
        from pytest_gpt.models.torch.serving import tensor_of

        for name in sample.on_device.intersection(values):
            values[name] = tensor_of(values[name]).cuda()
    return values


def _uses_the_gpu() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def _wait_for_the_gpu() -> None:
    """PyTorch returns from a call while the GPU is still at it."""
    if _uses_the_gpu():
        sys.modules["torch"].cuda.synchronize()
