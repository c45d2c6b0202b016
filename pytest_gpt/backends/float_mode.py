"""A thread's floating-point mode: how it rounds, and whether it takes denormal numbers for zero.

Runtimes and compiled libraries change it for the thread that loads them, and never change it back. So each engine
gets a mode of its own, which is in force only while it is at work.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Collection, Container, Mapping
from typing import Any, TypeVar

from pytest_gpt.backends.runner import Runner
from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.timing import Call
from pytest_gpt.data.device import DeviceArray
from pytest_gpt.data.signature import Signature

T = TypeVar("T")

_Environment = ctypes.c_uint64 * 16
"""Room for C's `fenv_t` on any system."""


@functools.cache
def _c_library() -> Any:
    """A PyDLL keeps the interpreter's lock, which would take longer to get back than these calls take."""
    return ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)


def _standard() -> Any:
    """C's `FE_DFL_ENV`, in which a worker starts. It is a macro, so on other systems the caller's mode stands in."""
    if sys.platform == "linux":
        return ctypes.c_void_p(-1)
    if sys.platform == "darwin":
        return ctypes.byref(ctypes.c_char.in_dll(_c_library(), "_FE_DFL_ENV"))
    callers = _Environment()
    _c_library().fegetenv(callers)
    return callers


class FloatMode:
    """A floating-point mode that functions can be run in. A new one is the standard mode."""

    def __init__(self) -> None:
        self._get = _c_library().fegetenv
        self._set = _c_library().fesetenv
        self._own = _standard()

    def run(self, work: Callable[..., T], *arguments: object) -> T:
        """Call a function in this mode, and give the thread its own back."""
        callers = _Environment()
        self._get(callers)
        try:
            self._set(self._own)
            return work(*arguments)
        finally:
            self._set(callers)

    def set_by(self, work: Callable[[], T]) -> T:
        """Call a function as `run` does, and adopt whatever mode it leaves behind."""

        def work_and_keep() -> T:
            result = work()
            left = _Environment()
            self._get(left)
            self._own = left
            return result

        return self.run(work_and_keep)


class InOwnMode(Runner):
    """A runner that works in the mode that its load left behind, on whichever thread it is called."""

    def __init__(self, runner: Runner, mode: FloatMode) -> None:
        self.inner = runner
        self._in_mode = mode.run
        self.clock = runner.clock
        self.single_threaded = runner.single_threaded
        self.thread_safe = runner.thread_safe
        self.takes_device_arrays = runner.takes_device_arrays
        self.keeps_caches = runner.keeps_caches
        self.has_state = runner.has_state

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        return self._in_mode(self.inner, inputs)

    def call(self, inputs: Mapping[str, Any], resident: Container[str] = (), poison: bool = False) -> dict[str, Any]:
        return self._in_mode(self.inner.call, inputs, resident, poison)

    def upload(self, array: Array) -> Array | DeviceArray:
        return self.inner.upload(array)

    def placed(self, inputs: Arrays, names: Collection[str]) -> dict[str, Any]:
        return self.inner.placed(inputs, names)

    def wait(self) -> None:
        self.inner.wait()

    def reset(self) -> None:
        self._in_mode(self.inner.reset)

    def signature(self) -> Signature | None:
        return self.inner.signature()

    def description(self) -> Signature | None:
        return self.inner.description()

    def bare_call(self, inputs: Arrays) -> Callable[[], object]:
        return self.inner.bare_call(inputs)

    def timer(self, inputs: Arrays) -> Callable[[], Call]:
        time_one_call = self._in_mode(self.inner.timer, inputs)
        return functools.partial(self._in_mode, time_one_call)

    def served_timer(self, inputs: Arrays, call: Callable[[], object]) -> Callable[[], Call]:
        return self.inner.served_timer(inputs, call)

    def time_once(self, inputs: Arrays) -> Call:
        return self._in_mode(self.inner.time_once, inputs)

    def device_memory(self) -> int | None:
        return self.inner.device_memory()

    def close(self) -> None:
        self._in_mode(self.inner.close)
