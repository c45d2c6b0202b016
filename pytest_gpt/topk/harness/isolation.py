"""A kernel in a process of its own, which is replaced when the kernel crashes, hangs or ruins the GPU."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from pytest_gpt.core.problem import listing, reason
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness import saved
from pytest_gpt.topk.harness.kernel import Kernel
from pytest_gpt.topk.harness.runner import Job, Outcome, Runner
from pytest_gpt.topk.harness.snapshot import KERNEL, Snapshot, Unsendable, spelled
from pytest_gpt.topk.harness.switches import Switches
from pytest_gpt.topk.harness.worker import Import, Patch
from pytest_gpt.topk.oracle.rules import WrongAnswer

_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from pytest_gpt.topk.harness.worker import main; main()"
_ADVICE = "Define it at the top level of a module other than __main__, which that process then imports."
_SET_UP = "Set that up inside the function that you check, or in a function under functools.cache that it calls."
_OR_HERE = "Without isolate= and timeout=, the kernel is checked in this process."


@dataclass(frozen=True)
class _Surroundings:
    """What a process inherits when it starts."""

    environment: dict[str, str]
    folder: str
    path: list[str]

    @classmethod
    def current(cls) -> _Surroundings:
        environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        return cls(environment, os.getcwd(), list(sys.path))


def runner_for(kernel: Kernel, suite: Suite) -> Runner:
    return Runner(kernel) if suite.timeout is None else Isolated(kernel, suite)


class Isolated(Runner):
    def __init__(self, kernel: Kernel, suite: Suite) -> None:
        if not hasattr(os, "fork"):
            raise ValueError("isolate= and timeout= need Linux or macOS. Leave them out, or use WSL.")
        self._timeout, self._has_tensors = suite.timeout, suite.device is not None
        self._worker: Connection | None = None
        self._parent: subprocess.Popen[bytes] | None = None
        self._started_in: _Surroundings | None = None
        self._running: Path | None = None
        self._preloaded = {"pytest"} & sys.modules.keys()
        if self._has_tensors:
            self._preloaded.add("torch")
        self.use(kernel)

    def use(self, kernel: Kernel) -> None:
        """Take the kernel as it is now. It gets a new process, so that nothing is left of an earlier check."""
        self._end_worker()
        self.kernel = kernel
        try:
            self._snapshot = Snapshot(kernel.function)
        except Exception as error:  # It reads the user's objects, which can raise anything.
            raise TypeError(f"{kernel.name} cannot be sent to another process: {reason(error)}. {_OR_HERE}") from None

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
        self._end_parent()
        if self._running:
            self._running.unlink(missing_ok=True)

    def _save(self, job: Job) -> None:
        """So that the case is known even if it takes the whole machine down."""
        if job.suite.save_to is not None and job.inputs is None:
            with suppress(OSError):  # A failure's report says so.
                self._running = saved.write_running(Path(job.suite.save_to).absolute(), job.case, job.suite)

    def _load(self) -> None:
        if self._worker is not None:
            return
        if self._started_in != _Surroundings.current():
            self._start_parent()
        assert self._parent is not None
        self._worker, theirs = Pipe()
        with theirs:
            self._control.send(self._preloaded)
            send_handle(self._control, theirs.fileno(), self._parent.pid)
        try:
            self._copy_kernel()
        except BaseException:
            self._end_worker()
            raise

    def _copy_kernel(self) -> None:
        name, snapshot = self.kernel.name, self._snapshot
        fresh, imported = self._prepare(Import(snapshot.reach, _module_files()))
        self._preloaded |= imported
        try:
            patch = snapshot.patch(fresh)
        except Unsendable as error:
            if error.slot == KERNEL:
                raise TypeError(f"{name} cannot be sent to another process: {error}. {_ADVICE}") from None
            raise TypeError(
                f"{name} cannot be sent to another process: {spelled(error.slot)} has changed since its import, and "
                f"cannot be pickled: {error}. {_SET_UP} {_OR_HERE}"
            ) from None
        switches = Switches.current("torch" in self._preloaded and "torch" in sys.modules)
        differing = snapshot.differences(self._prepare(Patch(patch, switches, self._timeout)))
        if differing:
            raise TypeError(
                f"{name} would be another kernel in another process: {listing(list(map(spelled, differing)))} did not "
                f"arrive there unchanged. {_SET_UP} {_OR_HERE}"
            )

    def _prepare(self, request: Import | Patch) -> Any:
        reply = self._ask(request)
        if reply is None or isinstance(reply, Exception):
            why = reply or self._death()
            raise ValueError(f"{self.kernel.name} could not be loaded in another process: {why}. {_ADVICE}")
        return reply

    def _start_parent(self) -> None:
        """It forks the workers. Libraries read the environment as they load, so it serves one environment only."""
        self._end_parent()
        self._control, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *map(os.path.abspath, sys.path)]
            self._parent = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._started_in = _Surroundings.current()

    def _end_parent(self) -> None:
        if self._parent is None:
            return
        with suppress(EOFError, OSError):
            self._end_worker()
        self._control.close()
        self._parent.kill()
        self._parent.wait()
        self._parent = self._worker = self._started_in = None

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
        self._worker = None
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
