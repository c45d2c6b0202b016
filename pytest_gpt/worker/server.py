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
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_gpt.backends import cpu
from pytest_gpt.backends.protocol import Profiler, Unavailable
from pytest_gpt.backends.registry import Entry
from pytest_gpt.backends.runner import wall_timed
from pytest_gpt.backends.runtime import BackendInfo, Runtime
from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.explanation import OperatorTime
from pytest_gpt.core.job import Job
from pytest_gpt.core.platform import cpu_architecture
from pytest_gpt.core.problem import Problem, reason
from pytest_gpt.core.timing import Call
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.data.device import on_host
from pytest_gpt.data.signature import Signature
from pytest_gpt.worker import wire
from pytest_gpt.worker.loads import CallToTime, Held, Load, LoopCall

_PR_SET_PDEATHSIG = 1


class Server:
    """Each public method but `answer` is a request."""

    def __init__(self) -> None:
        self._loads: dict[int, Load] = {}
        self._profilers: dict[int, tuple[Profiler, contextlib.ExitStack]] = {}
        self._handles = itertools.count()

    def answer(self, method: str, arguments: Sequence[object], keywords: Mapping[str, object]) -> tuple[bool, object]:
        """Whether it succeeded; and its result, or else the arguments of a WorkerError."""
        try:
            return True, getattr(self, method)(*arguments, **keywords)
        except Unavailable as error:
            return False, (str(error), Verdict.SKIPPED if method == "start" else Verdict.CRASHED)
        except Problem as problem:
            return False, (" ".join([f"{problem.headline}.", *(step.text for step in problem.steps)]), Verdict.CRASHED)
        except Exception as error:
            return False, (reason(error), Verdict.CRASHED)

    def start(self, backend: Entry, knobs: bool) -> BackendInfo:
        self._runtime = Runtime(backend, os.environ.get(wire.FOLDER_VARIABLE))
        return self._runtime.describe(knobs)

    def build(self, job: Job) -> Engine:
        return self._runtime.build(job)

    def copy_in(self, paths: list[Path], folder: Path) -> Engine:
        return self._runtime.copy_in(paths, folder)

    def load(self, engine: Engine, plugins: Sequence[Path]) -> tuple[int, str, bool]:
        """Returns a handle, the clock that times the engine, and whether it runs on one thread."""
        handle, before = next(self._handles), 0
        if sys.platform != "win32":
            before = cpu.peak_memory()
        with contextlib.ExitStack() as stack:
            parts = engine.split()
            runners = {part: self._runtime.load(own, plugins, stack) for part, own in parts.items()}
            kept = stack.pop_all()
        self._loads[handle] = Load(runners, lambda part: self._runtime.load(parts[part], plugins, kept), kept, before)
        return handle, next(iter(runners.values())).clock, all(one.single_threaded for one in runners.values())

    def is_portable(self, engine: Engine, plugins: Sequence[Path]) -> bool:
        """Whether `load()` takes this engine on every CPU of its target, once it has been checked on this one."""
        runtime = self._runtime
        return cpu_architecture() != "x86_64" or runtime.lacks_vnni() or not runtime.needs_vnni(engine, plugins)

    def time_load(self, engine: Engine, plugins: Sequence[Path]) -> float:
        _, call = wall_timed(lambda: self.load(engine, plugins))
        return call.unhindered_ms

    def signature(self, handle: int) -> Signature | None:
        return self._loads[handle].runners[""].signature()

    def precompile(self, engine: Engine, plugins: Sequence[Path], samples: Sequence[Arrays]) -> bytes:
        """The kernels that the runtime compiles for these samples, for another worker to `adopt`."""
        with contextlib.ExitStack() as stack:
            runner = self._runtime.load(engine, plugins, stack)
            for inputs in samples:
                runner(inputs)
        return self._runtime.kernels().get(engine.paths[0].name, b"")

    def adopt(self, engine: Engine, kernels: bytes) -> None:
        self._runtime.kernels()[engine.paths[0].name] = kernels

    def unload(self, handle: int) -> None:
        self._loads.pop(handle).close()

    def run(self, handle: int, inputs: Arrays) -> Arrays:
        """One sample of a lone engine, for a check of its accuracy."""
        load = self._loads[handle]
        load.start_sample()
        return load.runners[""].call(inputs, poison=True)

    def serve(self, handle: int, call: LoopCall) -> tuple[dict[str, Array | Held], Call]:
        return self._loads[handle].serve(call)

    def replay(self, handle: int, calls: Sequence[LoopCall]) -> Call:
        return self._loads[handle].replay(calls)

    def read_state(self, handle: int, number: int) -> Array:
        return on_host(self._loads[handle].states[number])

    def prepare(self, handle: int, key: str, calls: Sequence[CallToTime], served: bool) -> None:
        self._loads[handle].prepare(key, calls, served)

    def prepare_bursts(
        self, handle: int, key: str, calls: Sequence[CallToTime], clients: int, lengths: list[int] | None
    ) -> list[int]:
        return self._loads[handle].prepare_bursts(key, calls, clients, lengths)

    def wait_until_idle(self) -> None:
        cpu.wait_until_idle()

    def time_once(self, handle: int, part: str, inputs: Arrays) -> Call:
        return self._loads[handle].runners[part].time_once(inputs)

    def start_profile(self, engine: Engine, plugins: Sequence[Path], folder: Path) -> int:
        handle = next(self._handles)
        with contextlib.ExitStack() as stack:
            self._profilers[handle] = self._runtime.profile(engine, plugins, folder, stack), stack.pop_all()
        return handle

    def run_profiled(self, handle: int, inputs: Arrays) -> None:
        self._profilers[handle][0].run(dict(inputs))

    def end_profile(self, handle: int) -> list[OperatorTime]:
        profiler, stack = self._profilers.pop(handle)
        with stack:
            return self._runtime.operators(profiler)

    def memory(self, handle: int) -> int:
        """The bytes that the first engine of this process has taken so far, with its prepared calls."""
        load = self._loads[handle]
        for timer in load.timers.values():
            for _ in range(3):  # An arena settles after the first calls.
                timer()
        on_device = [runner.device_memory() for runner in load.runners.values()]
        if None in on_device:
            return cpu.peak_memory() - load.memory_before
        return sum(size for size in on_device if size)

    def peak_memory(self) -> int:
        """The most bytes that this process has had. Mapped files do not count, since other processes share them."""
        return cpu.peak_memory() - cpu.mapped_memory()

    def time(self, shape: str, handles: Sequence[int]) -> list[Call]:
        timers = [self._loads[handle].timers[shape] for handle in handles]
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
            request = wire.receive(sys.stdin.buffer)
        except EOFError:
            return
        wire.send(replies, server.answer(*request))


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, end when it ends, and be the first to go when memory runs out."""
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
