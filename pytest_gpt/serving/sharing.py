"""One loaded engine among a service's threads and forked processes.

A fork copies a runtime's memory but not its threads, so a call or a destructor in the child would wait for them for
ever. The child therefore never touches the runner that it inherits, and loads one of its own when it is first called.
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

from pytest_gpt.backends.runner import Runner

T = TypeVar("T")

_OMP_PAUSE_SOFT = 1


class CallFailed(ValueError, RuntimeError):
    """A call was refused. This is both kinds of error, since no runtime tells bad input from its own faults."""


class SharedRunner:
    """A runner that any thread may call, reset or close at any time, in this process or in a forked one."""

    def __init__(
        self,
        runner: Runner,
        stack: ExitStack,
        name: str,
        reload: Callable[[ExitStack], Runner] | None,
        files: ExitStack,
    ) -> None:
        """Closing `stack` unloads the runner. `reload` loads another, from files that last until `files` closes."""
        self.runner = runner
        self._stack = stack
        self._name = name
        self._reload = reload
        self._files = files
        self._is_closed = False
        self._is_inherited = False
        self._holds_state = False
        """Whether a call has left something in the engine since it was loaded or reset."""
        self._start_unlocked()
        _OPEN.add(self)

    def call(self, inputs: Mapping[str, Any], resident: Container[str]) -> dict[str, Any]:
        return self._use(self._call, inputs, resident)

    def reset(self) -> None:
        self._use(self._reset)

    def close(self) -> None:
        """Refuse new calls. Those under way finish, and the last frees the engine, so this never waits."""
        self._is_closed = True
        self._free_if_idle()

    def after_fork(self) -> None:
        """In the child: let go of the runner, unless it is sure to work here."""
        # Such a runner has lost no thread, and keeping it shares its weights with the parent.
        is_whole = self.runner.single_threaded and not self._users
        self._start_unlocked()
        if is_whole:
            return
        # A reference that is never given back, so that nothing in it is destroyed, not even as Python exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self.runner, self._stack)))
        self._stack = ExitStack()
        self._is_inherited = True

    def _start_unlocked(self) -> None:
        self._users: list[None] = []
        """An entry for each call under way. A list grows and shrinks atomically, for less than a lock costs."""
        self._loading = threading.Lock()
        self._freeing = threading.Lock()
        self._turn: AbstractContextManager[object] = threading.Lock()
        if self.runner.thread_safe and not self.runner.has_state:
            self._turn = nullcontext()

    def _use(self, work: Callable[..., T], *arguments: object) -> T:
        users = self._users
        users.append(None)  # Before the check, so that `close` either sees this call or is seen by it.
        try:
            if self._is_closed:
                raise CallFailed(f"{self._name} is closed. Call it inside its with block.")
            with self._turn:
                return work(*arguments)
        finally:
            users.pop()
            if self._is_closed:
                self._free_if_idle()

    def _call(self, inputs: Mapping[str, Any], resident: Container[str]) -> dict[str, Any]:
        if self._is_inherited:
            self._load_again()
        self._holds_state = self.runner.has_state
        return self.runner.call(inputs, resident)

    def _reset(self) -> None:
        if not self._is_inherited:
            self.runner.reset()
        self._holds_state = False

    def _load_again(self) -> None:
        if self._reload is None or self.runner.clock == "gpu":
            raise CallFailed(
                f"{self._name} was loaded before this process was forked, and a GPU cannot be used across a fork. "
                'Call load() in each worker and not before the fork, or start workers with the method "spawn".'
            )
        if self._holds_state:
            raise CallFailed(
                f"{self._name} holds state from calls before this process was forked, and that does not survive a "
                "fork. Call its reset() to start afresh."
            )
        with self._loading, ExitStack() as stack:
            if self._is_inherited:  # Another thread may have come first.
                self.runner = self._reload(stack)
                self._stack = stack.pop_all()
                self._is_inherited = False

    def _free_if_idle(self) -> None:
        # The lock is never released, so only one thread frees.
        if not self._users and self._freeing.acquire(blocking=False):
            _OPEN.discard(self)
            with self._files:
                self._stack.close()


_OPEN: weakref.WeakSet[SharedRunner] = weakref.WeakSet()


def _before_fork() -> None:
    """End this thread's OpenMP workers, which start again when needed. GNU's would be waited for in the child."""
    if not _OPEN:
        return
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause:
        pause(_OMP_PAUSE_SOFT)


def _after_fork() -> None:
    for shared in list(_OPEN):
        shared.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
