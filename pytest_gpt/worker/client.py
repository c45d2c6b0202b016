"""The guard's side of a worker: it starts one on demand, times it out, and replaces it after any fault."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from pytest_gpt.backends.registry import NO_TELEMETRY, Entry
from pytest_gpt.backends.runtime import BackendInfo
from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.progress import Progress
from pytest_gpt.core.text import printable
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.worker.process import LOG_CHARACTERS, Process, surroundings
from pytest_gpt.worker.server import Server

P = ParamSpec("P")
R = TypeVar("R")

_START_SECONDS = 300
_KEPT = 2
"""A sweep's latest engine, and the one that it is timed against."""
_REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
"""By default glibc maps each copy of a model anew, and the page faults can be half of a build's time."""


class WorkerError(Exception):
    """A request failed. `status` is `CRASHED` or `TIMEOUT`; `SKIPPED` if the backend said that it cannot run here."""

    def __init__(self, message: str, status: Verdict = Verdict.CRASHED) -> None:
        super().__init__(printable(message))
        self.status = status

    def problem(self, headline: str, advice: str) -> Problem:
        """A timeout shows no fault in the user's files, so it gets other advice."""
        if self.status is Verdict.TIMEOUT:
            return Problem(
                f"{headline}: {self}", f"Give it more time, with {Placeholder.TIMEOUT}.", verdict=self.status
            )
        return Problem(headline, advice, details=[("reason", str(self))])


@dataclass(frozen=True)
class Loaded:
    """An engine in a worker."""

    worker: Worker
    handle: int
    clock: str
    single_threaded: bool


class Worker:
    def __init__(self, backend: Entry, timeout: float, python: str = sys.executable, untimed: bool = False) -> None:
        """An `untimed` worker measures neither time nor memory, so it may allocate as a server would not."""
        self.backend = backend
        self._variables = {**NO_TELEMETRY, **(_REUSE_MEMORY if untimed else {})}
        self.timeout = timeout
        self._python = python
        self._process: Process | None = None
        self._description: BackendInfo | None = None
        self._started_in: Hashable = None
        self._has_plugins = False
        self._seconds_left: float | None = None
        self._log = ""
        self._busy = threading.Lock()
        self._retired = self._starting = False
        self._kept: dict[tuple[str, ...], Loaded] = {}
        self.progress = Progress()
        """Of the guard that is using it."""
        self.lists_knobs = True
        """Unset it to learn only whether and where the backend runs."""
        self.load_seconds = 0.0
        """Of the latest load."""

    def twin(self, untimed: bool = False) -> Worker:
        """Another worker of this kind. The caller closes it."""
        return Worker(self.backend, self.timeout, self._python, untimed)

    def start_afresh_if_needed(self) -> None:
        """Between guards: end a process that is not as a new one would be. The next request starts another.

        A runtime reads its environment once, and a plugin library cannot be unloaded.
        """
        if self._has_plugins or self._started_in != surroundings():
            self.close()
            self._description = None

    def launch(self) -> None:
        """Start its process, if that is not running, and do not wait for it."""
        if self._is_alive():
            return
        self.close()
        self._started_in, self._has_plugins = surroundings(), False
        try:
            self._process = Process(self._python, self._variables)
        except OSError as error:
            raise WorkerError(f"{self._python} cannot be started: {error.strerror}") from None
        with self._closed_on_error():
            self._process.send((Server.start.__name__, (self.backend, self.lists_knobs), {}))
        self._starting = True

    def describe(self) -> BackendInfo:
        """A WorkerError here means that the backend cannot run on this machine."""
        if self._description is None:
            self._running()
        assert self._description is not None
        return self._description

    def ask(self, request: Callable[Concatenate[Server, P], R], /, *arguments: P.args, **keywords: P.kwargs) -> R:
        """Call a method of the `Server` in the worker's process, as in `ask(Server.build, job)`."""
        return self.ask_meanwhile(None, request, *arguments, **keywords)

    def ask_meanwhile(
        self,
        meanwhile: Callable[[], None] | None,
        request: Callable[Concatenate[Server, P], R],
        /,
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> R:
        """As `ask`. `meanwhile` runs here while the worker is at it, and does not count toward the timeout."""
        with self._busy:
            if self._seconds_left is not None and self._seconds_left <= 0:
                self.close()
                raise WorkerError(f"timed out after {self.timeout:g} s", Verdict.TIMEOUT)
            process = self._running()
            if self._retired:
                raise WorkerError("the sweep has ended")
            with self._closed_on_error():
                process.send((request.__name__, arguments, keywords))
                if meanwhile:
                    meanwhile()
            start = time.monotonic()
            seconds = self.timeout if self._seconds_left is None else self._seconds_left
            try:
                return cast(R, self._answer(process, seconds, self.timeout))
            finally:
                if self._seconds_left is not None:
                    self._seconds_left -= time.monotonic() - start

    @contextlib.contextmanager
    def one_timeout(self) -> Iterator[None]:
        """Share one timeout among the requests within. Waiting for a lock or for a new worker does not count."""
        self._seconds_left = self.timeout
        try:
            yield
        finally:
            self._seconds_left = None

    @contextlib.contextmanager
    def load(self, engine: Engine, plugins: Sequence[Path] = (), fresh: bool = True) -> Iterator[Loaded]:
        """Unless it must be `fresh`, the load may be an earlier one, and stays for the next use."""
        if not fresh:
            key = engine.identity
            known = self._kept.pop(key, None)
            self.release(_KEPT - 1)
            if known is None or not self._is_alive():
                known = self._load(engine, plugins)
            self._kept[key] = known
            yield known
            return
        self.release()
        loaded = self._load(engine, plugins)
        process = self._process
        try:
            yield loaded
        finally:
            if self._process is process:
                self.ask(Server.unload, loaded.handle)

    def release(self, keep: int = 0) -> None:
        """Unload the engines that stayed, oldest first."""
        while len(self._kept) > keep and self._is_alive():
            oldest = self._kept.pop(next(iter(self._kept)))
            self.ask(Server.unload, oldest.handle)

    @contextlib.contextmanager
    def released_after(self) -> Iterator[None]:
        """No engine stays loaded beyond the block."""
        try:
            yield
        finally:
            self.release()

    def take_log(self) -> str:
        """What the runtime has printed since the last call, also in a process that has since died."""
        text, self._log = self._log, ""
        if self._process:
            text += self._process.new_output()
        return printable(text[-LOG_CHARACTERS:]).strip()

    def close(self) -> None:
        self._kept.clear()
        self._starting = False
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

    def _load(self, engine: Engine, plugins: Sequence[Path]) -> Loaded:
        self._running()
        if plugins:
            self._has_plugins = True
        start = time.monotonic()
        loaded = Loaded(self, *self.ask(Server.load, engine, plugins))
        self.load_seconds = time.monotonic() - start
        return loaded

    def _is_alive(self) -> bool:
        return self._process is not None and not self._process.ended()

    def _running(self) -> Process:
        if not self._starting:
            self.launch()
        assert self._process is not None
        if self._starting:
            self._starting = False
            self._description = self._answer(self._process, _START_SECONDS, _START_SECONDS)
        return self._process

    def _answer(self, process: Process, seconds: float, limit: float) -> Any:
        """Wait for the reply for `seconds`, which is what is left of `limit`."""
        with self._closed_on_error():
            try:
                reply = process.receive(seconds)
            except queue.Empty:
                raise WorkerError(f"timed out after {limit:g} s", Verdict.TIMEOUT) from None
            if reply is None:
                raise WorkerError(process.exit_reason())
            succeeded, value = reply
            if not succeeded:
                raise WorkerError(*value)
        return value

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        """A CUDA error lasts as long as its process, and an unread reply would answer the next request."""
        try:
            yield
        except BaseException:
            self.close()
            raise
