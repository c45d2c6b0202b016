"""An engine that is loaded in a worker, with the state and the timers that stay beside it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from pytest_gpt.backends.runner import Runner, wall_timed
from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.timing import Call, weighted_sum
from pytest_gpt.data.device import DeviceArray
from pytest_gpt.data.signature import Signature, Tensor
from pytest_gpt.serving.loaded import LoadedEngine
from pytest_gpt.store.arrays import dtype_named
from pytest_gpt.worker.bursts import Burst


@dataclass(frozen=True)
class Placement:
    """Where a service has the inputs and the outputs of one part's calls."""

    on_device: frozenset[str] = frozenset()
    """The inputs that are on the device already."""
    state: tuple[str, ...] = ()
    """The outputs that stay there."""


@dataclass(frozen=True)
class CallToTime:
    part: str
    inputs: Arrays
    weight: float
    placement: Placement


@dataclass(frozen=True)
class Held:
    """Stands for an output that stays in the worker."""

    number: int
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class LoopCall:
    """One call that the user's `run` makes."""

    part: str
    inputs: Mapping[str, Array | Held]
    state: tuple[str, ...] = ()
    """The outputs that are to stay in the worker."""
    starts_sample: bool = True
    dropped: Sequence[int] = ()
    """The numbers of the state that `run` has let go of."""
    is_timed: bool = False
    """If not, it is for a check of accuracy."""


@dataclass
class Load:
    runners: dict[str, Runner]
    """By part."""
    load_again: Callable[[str], Runner]
    stack: ExitStack
    memory_before: int
    timers: dict[str, Callable[[], Call]] = field(default_factory=dict)
    states: dict[int, Array | DeviceArray] = field(default_factory=dict)
    _copies: dict[str, list[Runner]] = field(default_factory=dict)
    _numbers: itertools.count[int] = field(default_factory=itertools.count)

    def close(self) -> None:
        self.timers.clear()
        self.states.clear()
        self.stack.close()

    def start_sample(self) -> None:
        self.states.clear()
        self._numbers = itertools.count()
        for runner in self.runners.values():
            if runner.has_state:
                runner.reset()

    def serve(self, call: LoopCall) -> tuple[dict[str, Array | Held], Call]:
        """The outputs, and the time that a caller waits for them."""
        if call.starts_sample:
            self.start_sample()
        for number in call.dropped:
            self.states.pop(number, None)
        runner = self.runners[call.part]
        inputs = {name: self._found(value) for name, value in call.inputs.items()}

        def work() -> dict[str, Array]:
            outputs = runner.call(inputs, call.state, poison=not call.is_timed)
            runner.wait()
            return outputs

        outputs, taken = wall_timed(work)
        held = {name: self._hold(outputs[name]) for name in call.state if name in outputs}
        return {**outputs, **held}, taken

    def replay(self, calls: Sequence[LoopCall]) -> Call:
        """Time the calls of one run back to back, through the code that `load()` returns."""
        self.start_sample()
        last_calls = {call.part: call for call in calls}
        engines = {part: _like_loaded(self.runners[part], call.inputs, call.state) for part, call in last_calls.items()}
        inputs = [{name: _writable(value) for name, value in call.inputs.items()} for call in calls]

        def work() -> None:
            states: dict[int, object] = {}
            numbers = itertools.count()  # As `_hold` gave them out.
            for call, given in zip(calls, inputs, strict=True):
                for number in call.dropped:
                    states.pop(number, None)
                found = {name: states[one.number] if isinstance(one, Held) else one for name, one in given.items()}
                outputs = dict(engines[call.part](found))
                states.update((next(numbers), outputs[name]) for name in call.state if name in outputs)
            for runner in self.runners.values():
                runner.wait()

        return wall_timed(work)[1]

    def _found(self, value: Array | Held) -> Array | DeviceArray:
        return self.states[value.number] if isinstance(value, Held) else value

    def _hold(self, value: Array | DeviceArray) -> Held:
        number = next(self._numbers)
        self.states[number] = value
        return Held(number, value.shape, value.dtype.name)

    def prepare(self, key: str, calls: Sequence[CallToTime], served: bool) -> None:
        """Keep a timer for these calls together: as a service makes them, or else by the runner's own clock."""
        if key not in self.timers:
            self.timers[key] = _summed([self._timer(call, served) for call in calls], calls)

    def _timer(self, call: CallToTime, served: bool) -> Callable[[], Call]:
        runner = self.runners[call.part]
        if served:
            timer = runner.served_timer(call.inputs, _as_served(runner, call))
        else:
            timer = runner.timer(call.inputs)
        if not runner.has_state:
            return timer

        def time_afresh() -> Call:
            runner.reset()
            return timer()

        return time_afresh

    def prepare_bursts(
        self, key: str, calls: Sequence[CallToTime], clients: int, lengths: Sequence[int] | None
    ) -> list[int]:
        """Returns the length of each call's burst. `lengths` are those of the other side of a race."""
        threads = self.stack.enter_context(ThreadPoolExecutor(clients))
        bursts = []
        for call, length in itertools.zip_longest(calls, lengths or ()):
            of_clients = [_as_served(runner, call) for runner in self._for_clients(call.part, clients)]
            bursts.append(Burst(of_clients, threads, length))
        self.timers[key] = _summed(bursts, calls)
        return [burst.calls for burst in bursts]

    def _for_clients(self, part: str, clients: int) -> list[Runner]:
        """An engine that cannot be called by two threads at once is loaded for each."""
        if self.runners[part].thread_safe:
            return [self.runners[part]] * clients
        copies = self._copies.setdefault(part, [self.runners[part]])
        copies += [self.load_again(part) for _ in range(clients - len(copies))]
        return copies


def _as_served(runner: Runner, call: CallToTime) -> Callable[[], object]:
    """The call through the very code that `load()` returns, until its outputs are there."""
    engine = _like_loaded(runner, call.inputs, call.placement.state)
    writable = {name: np.require(array, requirements="W") for name, array in call.inputs.items()}
    request = functools.partial(engine, runner.placed(writable, call.placement.on_device))
    if runner.clock == "wall":
        return request

    def request_and_wait() -> None:
        request()
        runner.wait()

    return request_and_wait


def _like_loaded(runner: Runner, inputs: Mapping[str, Array | Held], state: tuple[str, ...]) -> LoadedEngine:
    """The runner as `load()` would return it, for calls with inputs of these types and ranks."""
    tensors = {}
    for name, value in inputs.items():
        dtype = dtype_named(value.dtype) if isinstance(value, Held) else value.dtype
        tensors[name] = Tensor(dtype, (None,) * len(value.shape))
    return LoadedEngine(runner, ExitStack(), Signature(tensors, {}, state=state))


def _writable(value: Array | Held) -> Array | Held:
    """An array arrives read-only, unlike a service's, and a runtime may copy such a one on every call."""
    return value if isinstance(value, Held) else np.require(value, requirements="W")


def _summed(timers: Sequence[Callable[[], Call]], calls: Sequence[CallToTime]) -> Callable[[], Call]:
    weights = [call.weight for call in calls]
    if weights == [1]:
        return timers[0]
    return lambda: weighted_sum([timer() for timer in timers], weights)
