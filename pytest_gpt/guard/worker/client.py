"""pytest's side of a worker: it starts one on demand, times it out, and replaces it after any fault."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pytest_gpt
from pytest_gpt.backends.protocol import Device
from pytest_gpt.core.routes import Knob
from pytest_gpt.core.text import printable
from pytest_gpt.guard.worker import wire

_START_SECONDS = 300
_LOG_CHARACTERS = 20_000
_KEPT = 2
"""A sweep's latest engine, and the one that it is timed against."""
_REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
"""By default glibc maps each copy of a model anew, and the page faults can be half of a build's time."""

# The package is loaded by its path, so the worker runs this very code even in an environment that lacks it.
_BOOTSTRAP = """
import sys
sys.path[:] = sys.argv[2:] or filter(None, sys.path)
import importlib.util
spec = importlib.util.spec_from_file_location("pytest_gpt", sys.argv[1])
sys.modules["pytest_gpt"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["pytest_gpt"])
from pytest_gpt.guard.worker.server import main
main()
"""


class Fault(Exception):
    """A request failed. `status` is `crashed` or `timeout`."""

    def __init__(self, message: str, status: str = "crashed") -> None:
        super().__init__(printable(message))
        self.status = status


@dataclass(frozen=True)
class Loaded:
    """An engine in a worker."""

    worker: Worker
    handle: int
    clock: str
    single_threaded: bool


class Worker:
    def __init__(self, backend: str, timeout: float, python: str = sys.executable, untimed: bool = False) -> None:
        """An `untimed` worker measures neither time nor memory, so it may allocate as a server would not."""
        self._backend = backend
        self._variables = _REUSE_MEMORY if untimed else {}
        self._timeout = timeout
        self._python = python
        self._process: _Process | None = None
        self._description: tuple[Device, dict[str, Knob]] | None = None
        self._seconds_left: float | None = None
        self._log = ""
        self._busy = threading.Lock()
        self._retired = False
        self._kept: dict[tuple[str, ...], Loaded] = {}
        self.load_seconds = 0.0
        """Of the latest load."""

    def twin(self, untimed: bool = False) -> Worker:
        """Another worker of this kind. The caller closes it."""
        return Worker(self._backend, self._timeout, self._python, untimed)

    def describe(self) -> tuple[Device, dict[str, Knob]]:
        """The backend's device and knobs. A Fault here means that it cannot run on this machine."""
        if self._description is None:
            self._running()
        assert self._description is not None
        return self._description

    def ask(self, method: str, *arguments: object, meanwhile: Callable[[], None] | None = None) -> Any:
        """`meanwhile` runs here while the worker is at it. Its time does not count toward the timeout."""
        with self._busy:
            process = self._running()
            if self._retired:
                raise Fault("the sweep has ended")
            with self._closed_on_error():
                process.send((method, arguments))
                if meanwhile:
                    meanwhile()
            start = time.monotonic()
            try:
                return self._answer(
                    process, method, self._timeout if self._seconds_left is None else self._seconds_left
                )
            finally:
                if self._seconds_left is not None:
                    self._seconds_left -= time.monotonic() - start

    @contextlib.contextmanager
    def one_timeout(self) -> Iterator[None]:
        """Share one timeout among the requests within. Waiting for a lock or for a new worker does not count."""
        self._seconds_left = self._timeout
        try:
            yield
        finally:
            self._seconds_left = None

    @contextlib.contextmanager
    def load(self, engine: list[Path], plugins: Sequence[Path] = (), fresh: bool = True) -> Iterator[Loaded]:
        """Unless it must be `fresh`, the load may be an earlier one, and stays for the next use."""
        if not fresh:
            key = tuple(path.name for path in engine)
            known = self._kept.pop(key, None)
            self.release(_KEPT - 1)
            self._kept[key] = known if known and self._is_alive() else self._load(engine, plugins)
            yield self._kept[key]
            return
        self.release()
        loaded = self._load(engine, plugins)
        process = self._process
        try:
            yield loaded
        finally:
            if self._process is process:
                self.ask("unload", loaded.handle)

    def release(self, keep: int = 0) -> None:
        """Unload the engines that stayed, oldest first."""
        while len(self._kept) > keep and self._is_alive():
            self.ask("unload", self._kept.pop(next(iter(self._kept))).handle)

    def take_log(self) -> str:
        """What the runtime has printed since the last call, also in a process that has since died."""
        text, self._log = self._log + (self._process.new_output() if self._process else ""), ""
        return printable(text[-_LOG_CHARACTERS:]).strip()

    def close(self) -> None:
        self._kept.clear()
        if self._process is not None:
            self._log += self._process.kill()
            self._process = None

    def retire(self) -> None:
        """Close for good, although another thread may be in a request."""
        self._retired = True
        process = self._process
        if process is not None:
            process.stop()
        with self._busy:
            self.close()

    def _load(self, engine: list[Path], plugins: Sequence[Path]) -> Loaded:
        self._running()
        start = time.monotonic()
        loaded = Loaded(self, *self.ask("load", engine, plugins))
        self.load_seconds = time.monotonic() - start
        return loaded

    def _is_alive(self) -> bool:
        return self._process is not None and not self._process.ended()

    def _running(self) -> _Process:
        if self._process is None or not self._is_alive():
            self.close()
            try:
                self._process = _Process(self._python, self._variables)
            except OSError as error:
                raise Fault(f"{self._python} cannot be started: {error.strerror}") from None
            with self._closed_on_error():
                self._process.send(("start", (self._backend,)))
            self._description = self._answer(self._process, "start", _START_SECONDS)
        return self._process

    def _answer(self, process: _Process, method: str, seconds: float) -> Any:
        with self._closed_on_error():
            try:
                reply = process.receive(seconds)
            except queue.Empty:
                limit = _START_SECONDS if method == "start" else self._timeout
                raise Fault(f"timed out after {limit:g} s (--trt-timeout)", "timeout") from None
            if reply is None:
                raise Fault(process.obituary())
            succeeded, value = reply
            if not succeeded:
                raise Fault(value)
        return value

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        """A CUDA error lasts as long as its process, and an unread reply would answer the next request."""
        try:
            yield
        except BaseException:
            self.close()
            raise


class _Process:
    def __init__(self, python: str, variables: dict[str, str]) -> None:
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - lives as long as the process
        self._read_to = 0
        command = [python, "-c", _BOOTSTRAP, pytest_gpt.__file__]
        if python == sys.executable:  # Build tools and conftest files extend the path in this process only.
            command += map(str, filter(None, sys.path))
        try:
            self._popen = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**variables, **os.environ},
            )
        except OSError:
            self._log.close()
            raise
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self._popen.stdout,), daemon=True).start()

    def send(self, request: object) -> None:
        assert self._popen.stdin is not None
        with contextlib.suppress(OSError):
            wire.send(self._popen.stdin, request)

    def receive(self, seconds: float) -> Any:
        """The reply, or None if the process died."""
        return self._replies.get(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX))

    def ended(self) -> bool:
        return self._popen.poll() is not None

    def obituary(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(10)
        code = self._popen.returncode
        if code is None:
            cause = "sent a reply that cannot be read"
        elif code >= 0:
            cause = f"exited with status {code}"
        else:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            cause = f"was killed by {name}" + (", most likely for lack of memory" if name == "SIGKILL" else "")
        self._log.seek(max(0, self._log.seek(0, 2) - 2000))
        last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return f"the worker {cause}" + (f"; its last words: {last[0][-300:]}" if last else "")

    def new_output(self) -> str:
        end = self._log.seek(0, 2)
        self._log.seek(max(self._read_to, end - _LOG_CHARACTERS))
        text = self._log.read().decode(errors="replace")
        self._read_to = self._log.tell()
        return text

    def stop(self) -> None:
        self._popen.kill()

    def kill(self) -> str:
        """Returns the output that had not been read."""
        self._popen.kill()
        self._popen.wait()
        with contextlib.suppress(OSError):
            assert self._popen.stdin is not None
            self._popen.stdin.close()
        with self._log:
            return self.new_output()

    def _listen(self, pipe: IO[bytes]) -> None:
        try:
            with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
                wire.await_greeting(pipe)
                while True:
                    self._replies.put(wire.receive(pipe))
        finally:
            self._replies.put(None)
