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
        """`variables` are defaults for its environment."""
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - lives as long as the process
        self._read_to = 0
        # A process that is killed deletes nothing, so its temporary files go in a folder of ours.
        self._temporary = Scratch()
        command = [python, "-c", _BOOTSTRAP, pytest_gpt.__file__]
        if python == sys.executable:  # Build tools and conftest files extend the path in this process only.
            command += map(str, filter(None, sys.path))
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
        with contextlib.suppress(OSError):
            wire.send(self._popen.stdin, request)

    def receive(self, seconds: float) -> Any:
        """The reply, or None if the process died."""
        return self._replies.get(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX))

    def ended(self) -> bool:
        return self._popen.poll() is not None

    def exit_reason(self) -> str:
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
        self._log.seek(max(self._read_to, end - LOG_CHARACTERS))
        text = self._log.read().decode(errors="replace")
        self._read_to = self._log.tell()
        return text

    def stop(self) -> None:
        self._popen.kill()

    def kill(self) -> str:
        """Returns the output that had not been read."""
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
