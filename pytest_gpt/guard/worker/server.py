"""The worker's side: it answers one request at a time until its input closes."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_gpt import backends
from pytest_gpt.backends import cpu
from pytest_gpt.backends.protocol import Device, Engine, Job, Runner, Unavailable
from pytest_gpt.core.metrics import Arrays
from pytest_gpt.core.problem import reason
from pytest_gpt.core.routes import Knob
from pytest_gpt.core.timing import Call
from pytest_gpt.guard.worker import wire

_PR_SET_PDEATHSIG = 1


class Server:
    """Each public method is a request."""

    def __init__(self) -> None:
        self._runners: dict[int, Runner] = {}
        self._timers: dict[int, dict[str, Callable[[], Call]]] = {}
        self._handles = itertools.count()

    def start(self, backend: str) -> tuple[Device, dict[str, Knob]]:
        self._backend = backends.get(backend)
        return self._backend.device(), self._backend.knobs()

    def build(self, job: Job) -> Engine:
        return self._backend.build(job)

    def load(self, engine: list[Path], plugins: list[Path]) -> tuple[int, str, bool]:
        runner, handle = self._backend.load(engine, plugins), next(self._handles)
        self._runners[handle], self._timers[handle] = runner, {}
        return handle, runner.clock, runner.single_threaded

    def precompile(self, engine: list[Path], plugins: list[Path], samples: list[Arrays]) -> bytes:
        """The kernels that the runtime compiles for these samples, for another worker to `adopt`."""
        with contextlib.closing(self._backend.load(engine, plugins)) as runner:
            for inputs in samples:
                runner.run(inputs)
        return self._backend.kernels().get(engine[0].name, b"")

    def adopt(self, engine: list[Path], kernels: bytes) -> None:
        self._backend.kernels()[engine[0].name] = kernels

    def unload(self, handle: int) -> None:
        del self._timers[handle]
        self._runners.pop(handle).close()

    def run(self, handle: int, inputs: Arrays) -> Arrays:
        return self._runners[handle].run(inputs)

    def prepare(self, handle: int, shape: str, inputs: Arrays) -> None:
        if shape not in self._timers[handle]:
            self._timers[handle][shape] = self._runners[handle].timer(inputs)

    def memory(self, handle: int) -> int:
        for timer in self._timers[handle].values():
            for _ in range(3):  # An arena settles after the first calls.
                timer()
        return self._runners[handle].memory_bytes()

    def peak_memory(self) -> int:
        """Beyond the files that it has mapped, which other processes share."""
        return cpu.peak_memory() - cpu.mapped_memory()

    def time(self, shape: str, handles: Sequence[int]) -> list[Call]:
        timers = [self._timers[handle][shape] for handle in handles]
        gc.disable()
        try:
            return [timer() for timer in timers]
        finally:
            gc.enable()


def main() -> None:
    # Runtimes print to standard output, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    wire.greet(replies)
    _follow_parent()
    server = Server()
    while True:
        try:
            method, arguments = wire.receive(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = True, getattr(server, method)(*arguments)
        except Exception as error:
            reply = False, str(error) if isinstance(error, Unavailable) else reason(error)
        wire.send(replies, reply)


def _follow_parent() -> None:
    """Leave Ctrl-C to pytest, end when it ends, and be the first to go when memory runs out."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    else:
        threading.Thread(target=_watch, args=(os.getppid(),), daemon=True).start()


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
