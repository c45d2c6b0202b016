"""The other end of `isolation.py`.

One process imports the libraries and never touches the GPU. It forks each worker, so a restart costs no imports.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from pytest_gpt.core.problem import reason
from pytest_gpt.topk.harness.kernel import Kernel
from pytest_gpt.topk.harness.runner import Job, Runner
from pytest_gpt.topk.harness.snapshot import Copy, Reach
from pytest_gpt.topk.harness.switches import Switches

_LOAD_SECONDS = 900
_SLOW_TO_IMPORT = {"torch"}


@dataclass(frozen=True)
class Import:
    """The first request. Its reply has the digests of a fresh import, and the libraries that are worth preloading."""

    reach: Reach
    files: dict[str, str | None]


@dataclass(frozen=True)
class Patch:
    """The second request. Its reply has the digests of the kernel that will be checked."""

    pickled: bytes
    switches: Switches
    timeout: float | None


def main() -> None:
    import resource  # Windows has none, and imports this module too.

    control = Connection(int(sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError, OSError):
        while True:
            for name in control.recv():
                importlib.import_module(name)
            _supervise(control, Connection(recv_handle(control)))
    os._exit(0)  # Unloading PyTorch takes a second.


def _supervise(control: Connection, connection: Connection) -> None:
    """Run one worker until the checker says to end it, or is gone."""
    worker = os.fork()
    if not worker:
        try:
            os.setpgid(0, 0)
            control.close()
            os.set_inheritable(connection.fileno(), False)
            _serve(connection)
        except SystemExit as ending:
            os._exit(ending.code if isinstance(ending.code, int) else 1)
        finally:
            os._exit(1)
    connection.close()
    try:
        control.recv()
    finally:
        os.kill(worker, signal.SIGKILL)
        with suppress(OSError):  # With whatever it started, such as a compiler.
            os.killpg(worker, signal.SIGKILL)
        status = os.waitpid(worker, 0)[1]
    control.send(os.waitstatus_to_exitcode(status))


def _serve(connection: Connection) -> None:
    finder = _KnownModules()
    sys.meta_path.append(finder)
    runner = copy = None
    while True:
        request = connection.recv()
        reply: Any
        try:
            if isinstance(request, Job):
                assert runner is not None
                reply = runner.perform(request)
            elif isinstance(request, Import):
                signal.alarm(_LOAD_SECONDS)
                finder.files = request.files
                copy = Copy(request.reach)
                reply = copy.digests(), _SLOW_TO_IMPORT & sys.modules.keys()
            else:
                assert copy is not None
                signal.alarm(_LOAD_SECONDS)
                copy.apply(request.pickled)
                request.switches.apply()
                runner = Runner(Kernel(copy.kernel, timeout=request.timeout))
                reply = copy.digests()
        except Exception as error:
            reply = RuntimeError(reason(error))
        signal.alarm(0)
        sys.stdout.flush()
        connection.send(reply)


class _KnownModules:
    """The last finder: it loads a module from the file that the checker's process has it from."""

    def __init__(self) -> None:
        self.files: dict[str, str | None] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if file := self.files.get(name):
            return importlib.util.spec_from_file_location(name, file)
        is_package = any(other.startswith(f"{name}.") for other in self.files)
        return ModuleSpec(name, None, is_package=True) if is_package else None
