"""A kernel in a process of its own, which is replaced when the kernel crashes, hangs or ruins the GPU."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import cloudpickle

from pytest_gpt.core.problem import reason
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness import saved
from pytest_gpt.topk.harness.kernel import Kernel
from pytest_gpt.topk.harness.runner import Job, Outcome, Runner
from pytest_gpt.topk.oracle.rules import WrongAnswer

_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from pytest_gpt.topk.harness.worker import main; main()"
_ADVICE = "Define it at the top level of a module other than __main__, which that process then imports."


def runner_for(kernel: Kernel, suite: Suite) -> Runner:
    return Runner(kernel) if suite.timeout is None else Isolated(kernel, suite)


class Isolated(Runner):
    def __init__(self, kernel: Kernel, suite: Suite) -> None:
        if not hasattr(os, "fork"):
            raise ValueError("isolate= and timeout= need Linux or macOS. Leave them out, or use WSL.")
        self._timeout = suite.timeout
        self._worker: Connection | None = None
        self._loaded: bytes | None = None
        self._running: Path | None = None
        self.use(kernel)
        self._control, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *map(os.path.abspath, sys.path)]
            self._parent = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        preloaded = ["torch"] * (suite.device is not None) + ["pytest"] * ("pytest" in sys.modules)
        self._control.send(preloaded)

    def use(self, kernel: Kernel) -> None:
        try:
            self._pickled: bytes = cloudpickle.dumps(kernel.function)
        except Exception as error:
            raise TypeError(f"{kernel.name} cannot be sent to another process: {reason(error)}. {_ADVICE}") from None
        self.kernel = kernel

    def can_go_on(self, suite: Suite) -> bool:
        return True

    def perform(self, job: Job) -> Outcome:
        self._save(job)
        self._load()
        reply = self._ask(job)
        if isinstance(reply, Exception):
            raise reply
        outcome = reply or Outcome(self._death())
        if outcome.wrong and outcome.wrong.fatal:
            self._end_worker()
        return outcome

    def close(self) -> None:
        with suppress(EOFError, OSError):
            self._end_worker()
        self._control.close()
        self._parent.kill()
        self._parent.wait()
        if self._running:
            self._running.unlink(missing_ok=True)

    def _save(self, job: Job) -> None:
        """So that the case is known even if it takes the whole machine down."""
        if job.suite.save_to is not None and job.inputs is None:
            with suppress(OSError):  # A failure's report says so.
                self._running = saved.write_running(Path(job.suite.save_to).absolute(), job.case, job.suite)

    def _load(self) -> None:
        if self._worker is None:
            self._worker, theirs = Pipe()
            with theirs:
                send_handle(self._control, theirs.fileno(), self._parent.pid)
        if self._loaded != self._pickled:
            reply = self._ask((self._pickled, self._timeout, _module_files()))
            if reply is not True:
                why = reply or self._death()
                raise ValueError(f"{self.kernel.name} could not be loaded in another process: {why}. {_ADVICE}")
            self._loaded = self._pickled

    def _ask(self, request: object) -> Any:
        """None if the worker died."""
        assert self._worker is not None
        with suppress(EOFError, OSError):
            self._worker.send(request)
            return self._worker.recv()
        return None

    def _end_worker(self) -> int:
        """Its exit code."""
        if self._worker is None:
            return 0
        self._control.send(None)
        code: int = self._control.recv()
        self._worker.close()
        self._worker = self._loaded = None
        return code

    def _death(self) -> WrongAnswer:
        code = self._end_worker()
        if code == -signal.SIGALRM:
            return WrongAnswer(f"hang: a launch did not end within timeout={self._timeout:g} seconds", "hang")
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        how = f"exited with status {code}" if code >= 0 else f"was killed by {name}"
        return WrongAnswer(f"crash: the kernel's process {how}", "crash")


def _module_files() -> dict[str, str | None]:
    """Test runners load modules that no search of sys.path finds, in packages that have no file."""
    specs = {name: getattr(module, "__dict__", {}).get("__spec__") for name, module in list(sys.modules.items())}
    return {name: spec.origin if spec and spec.has_location else None for name, spec in specs.items()}
