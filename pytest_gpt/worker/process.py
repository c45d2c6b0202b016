"""A worker's process, its pipes and what it prints."""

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
from collections.abc import Hashable
from typing import IO, Any

import pytest_gpt
from pytest_gpt.store.scratch import Scratch
from pytest_gpt.worker import wire

LOG_CHARACTERS = 20_000

_PIPE_BYTES = 1 << 18
"""Most replies then fit at once, and the two processes need not take turns."""

# The package is loaded by its path, so the worker runs this very code even in an environment that lacks it.
_BOOTSTRAP = """
import sys
sys.path[:] = sys.argv[2:] or filter(None, sys.path)
import importlib.util
spec = importlib.util.spec_from_file_location("pytest_gpt", sys.argv[1])
sys.modules["pytest_gpt"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["pytest_gpt"])
from pytest_gpt.worker.server import main
main()
"""


_OF_EACH_TEST = ("PYTEST_CURRENT_TEST", "COV_CORE_CONTEXT")
"""pytest and pytest-cov put the running test's name in these."""


def surroundings() -> Hashable:
    """What a process that started now would inherit, and a test can change."""
    variables = frozenset(item for item in os.environ.items() if item[0] not in _OF_EACH_TEST)
    try:
        folder = os.getcwd()
    except OSError:  # It has been deleted.
        folder = ""
    cores = None
    if hasattr(os, "sched_getaffinity"):
        cores = frozenset(os.sched_getaffinity(0))
    return variables, folder, tuple(sys.path), cores


class Process:
    def __init__(self, python: str, variables: dict[str, str]) -> None:
        """Start a worker under this interpreter. `variables` are defaults for its environment."""
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - lives as long as the process
        self._read_to = 0
        # A process that is killed deletes nothing, so its temporary files go in a folder of ours.
        self._temporary = Scratch()
        command = [python, "-c", _BOOTSTRAP, pytest_gpt.__file__]
        if python == sys.executable:  # Build tools and conftest files extend the path in this process only.
            command += [str(folder) for folder in sys.path if folder]
        try:
            self._popen = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pipesize=_PIPE_BYTES,
                env={**variables, **os.environ, wire.FOLDER_VARIABLE: str(self._temporary.path)},
            )
        except OSError:
            self._log.close()
            self._temporary.close()
            raise
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self._popen.stdout,), daemon=True).start()

    def send(self, request: object) -> None:
        assert self._popen.stdin is not None
        with contextlib.suppress(OSError):  # If the process has died, `receive` says so.
            wire.send(self._popen.stdin, request)

    def receive(self, seconds: float) -> Any:
        """The next reply, or None if the process died. Raises `queue.Empty` if none comes in time."""
        return self._replies.get(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX))

    def ended(self) -> bool:
        return self._popen.poll() is not None

    def exit_reason(self) -> str:
        """Why no reply came, with the last line that the process printed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(10)
        reason = f"the worker {_ending(self._popen.returncode)}"
        end = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(0, end - 2000))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        if lines:
            reason += f"; its last words: {lines[-1][-300:]}"
        return reason

    def new_output(self) -> str:
        """What the process has printed since this was last asked, up to LOG_CHARACTERS of its end."""
        end = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(self._read_to, end - LOG_CHARACTERS))
        text = self._log.read().decode(errors="replace")
        self._read_to = self._log.tell()
        return text

    def stop(self) -> None:
        """Kill the process without waiting for it. `kill` must still clean up."""
        self._popen.kill()

    def kill(self) -> str:
        """Kill the process, delete its temporary files, and return the output that had not been read."""
        self._popen.kill()
        self._popen.wait()
        self._temporary.close()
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


def _ending(code: int | None) -> str:
    """What a process's return code says of it. One that has none is still running."""
    if code is None:
        return "sent a reply that cannot be read"
    if code >= 0:
        return f"exited with status {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    if name == "SIGKILL":
        return "was killed by SIGKILL, most likely for lack of memory"
    return f"was killed by {name}"
