"""A loaded engine, and how it is timed on a CPU."""

from __future__ import annotations

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from pytest_gpt.backends import cpu
from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.timing import Call
from pytest_gpt.data.device import DeviceArray
from pytest_gpt.data.signature import Signature, Tensor, as_array

T = TypeVar("T")


class Runner(ABC):
    """A loaded engine, which can be called and timed."""

    clock = "wall"
    single_threaded = False
    """Whether it runs on the calling thread alone, so that its CPU time means something."""
    thread_safe = False
    takes_device_arrays = False
    keeps_caches = False
    """Whether it takes and gives caches as `Resident`s of its own, on the CPU."""
    has_state = False
    """Whether a call leaves something in the engine that the next call reads."""

    @abstractmethod
    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        """The outputs, in arrays that the caller owns."""

    def call(self, inputs: Mapping[str, Any], resident: Container[str] = (), poison: bool = False) -> dict[str, Any]:
        """As `__call__`. The outputs that are named `resident` stay on the device, as `DeviceArray`s, if there is one.

        No input is written to. With `poison`, an output that the engine does not write reads as NaN, and not as
        what an earlier call left in its memory. That costs time, so only checks of accuracy ask for it.
        """
        return self(inputs)

    def upload(self, array: Array) -> Array | DeviceArray:
        """The array on this engine's device."""
        return array

    def placed(self, inputs: Arrays, names: Collection[str]) -> dict[str, Any]:
        """The inputs, with the named ones where an earlier call would have left them."""
        return {name: self.upload(array) if name in names else array for name, array in inputs.items()}

    def wait(self) -> None:  # noqa: B027
        """Return once the device has finished the calls so far."""

    def reset(self) -> None:  # noqa: B027
        """Make an engine that `has_state` start afresh."""

    def signature(self) -> Signature | None:
        """What the engine takes and gives, if it can tell."""
        return None

    def description(self) -> Signature | None:
        """As `signature`, but only to be shown: no call is checked against it."""
        return self.signature()

    def bare_call(self, inputs: Arrays) -> Callable[[], object]:
        """One call on these inputs, with nothing of ours around it."""
        return functools.partial(self, inputs)

    def timer(self, inputs: Arrays) -> Callable[[], Call]:
        """A function that times one call by the runner's own `clock`, with the inputs already on the device."""
        return self._wall_timer(self.bare_call(inputs))

    def served_timer(self, inputs: Arrays, call: Callable[[], object]) -> Callable[[], Call]:
        """A function that times `call`, which runs this engine on these inputs as a service would."""
        return self._wall_timer(call)

    def _wall_timer(self, call: Callable[[], object]) -> Callable[[], Call]:
        def time_with_cpu_clock() -> Call:
            cpu_start = time.thread_time()
            start = time.perf_counter()
            call()
            ms = (time.perf_counter() - start) * 1e3
            cpu_ms = (time.thread_time() - cpu_start) * 1e3
            return Call(ms, cpu_ms, max(0.0, ms - cpu_ms))

        if self.single_threaded:
            return time_with_cpu_clock
        return lambda: wall_timed(call)[1]

    def time_once(self, inputs: Arrays) -> Call:
        """Time one call, and keep none of its buffers."""
        return self.timer(inputs)()

    def device_memory(self) -> int | None:
        """The most bytes taken by the load and the timed calls so far. None if they are the process's own memory."""
        return None

    @abstractmethod
    def close(self) -> None: ...


class FunctionRunner(Runner):
    """A runner made of the plain function that a backend's `load` returns."""

    def __init__(self, function: Callable[[dict[str, Any]], Mapping[str, Any]], backend: str) -> None:
        self._function = function
        self._backend = backend
        self.has_state = hasattr(function, "reset")
        self.thread_safe = bool(getattr(function, "thread_safe", False)) and not self.has_state

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        outputs: object = self._function(dict(inputs))
        if not isinstance(outputs, Mapping):
            raise Problem(
                f"an engine of the backend {self._backend} returned a {type(outputs).__name__}",
                "Make it return a dict from output name to array.",
            )
        if self.thread_safe:  # Its arrays are new, or overlapping calls would write into each other's.
            return {str(name): _array(name, value) for name, value in outputs.items()}
        # Copied, since runtimes reuse their buffers.
        return {str(name): _array(name, value).copy() for name, value in outputs.items()}

    def bare_call(self, inputs: Arrays) -> Callable[[], object]:
        return lambda: self._function(dict(inputs))

    def description(self) -> Signature:
        inputs, outputs = (getattr(self._function, side, {}) for side in ("input_types", "output_types"))
        return Signature(_tensors(inputs), _tensors(outputs))

    def reset(self) -> None:
        reset = getattr(self._function, "reset", None)
        if reset:
            reset()

    def close(self) -> None:
        close = getattr(self._function, "close", None)
        if close:
            close()
        del self._function


def wall_timed(work: Callable[[], T]) -> tuple[T, Call]:
    """Call a function. Return its result, and how long it took and waited for a core."""
    waited_before = cpu.queue_wait_ms()
    start = time.perf_counter()
    result = work()
    ms = (time.perf_counter() - start) * 1e3
    return result, Call(ms, waited=min(ms, cpu.queue_wait_ms() - waited_before))


def _tensors(types: Mapping[str, tuple[Any, Sequence[int | None] | None]]) -> dict[str, Tensor]:
    tensors = {}
    for name, (dtype, shape) in types.items():
        tensors[name] = Tensor(np.dtype(dtype), None if shape is None else tuple(shape))
    return tensors


def _array(name: str, value: object) -> Array:
    if type(value) is np.ndarray and value.dtype.kind in "fiub" and value.dtype.isnative:
        return cast(Array, value)
    return as_array(value, f'output "{name}"')
