"""One loaded engine among a service's threads and forked processes.

A fork copies a runtime's memory but not its threads, so a call or a destructor in the child would wait for them for
ever. The child therefore never touches the runner that it inherits, and loads one of its own when it is first called.
A call also takes locks of the whole runtime, which a new load needs too. So a fork waits for a gap between calls.
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

from pytest_gpt.backends import cpu
from pytest_gpt.backends.runner import Runner

T = TypeVar("T")

_OMP_PAUSE_SOFT = 1
_FORK_WAIT_SECONDS = 5.0
"""How long a fork waits for calls to end. One may itself be waiting for the thread that forks."""
_SPIN_WAIT_SECONDS = 0.5
"""How long it then waits for a runtime's threads to fall asleep. Another library's may never do so."""
_FORKING = threading.Lock()
"""Held during a fork. No call starts meanwhile."""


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
        with _FORKING:
            _LOADED.add(self)

    def call(self, inputs: Mapping[str, Any], resident: Container[str]) -> dict[str, Any]:
        return self._use(self._call, inputs, resident)

    def reset(self) -> None:
        self._use(self._reset)

    def close(self) -> None:
        """Refuse new calls. Those under way finish, and the last frees the engine, so this never waits."""
        self._is_closed = True
        self._free_if_idle()

    def is_in_use_elsewhere(self) -> bool:
        return bool(set(self._users) - {threading.get_ident()})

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
        self._users: list[int] = []
        """The thread of each call under way. A list grows and shrinks atomically, for less than a lock costs."""
        self._loading = threading.Lock()
        self._freeing = threading.Lock()
        self._turn: AbstractContextManager[object] = threading.Lock()
        if self.runner.thread_safe and not self.runner.has_state:
            self._turn = nullcontext()

    def _use(self, work: Callable[..., T], *arguments: object) -> T:
        users, thread = self._users, threading.get_ident()
        users.append(thread)  # Before the checks, so that a fork or `close` either sees this call or is seen by it.
        if _FORKING.locked():
            users.remove(thread)
            with _FORKING:
                users.append(thread)
        try:
            if self._is_closed:
                raise CallFailed(f"{self._name} is closed. Call it inside its with block.")
            with self._turn:
                return work(*arguments)
        finally:
            users.remove(thread)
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
            with self._files:
                self._stack.close()


_LOADED: weakref.WeakSet[SharedRunner] = weakref.WeakSet()


def _before_fork() -> None:
    _FORKING.acquire()
    on_cpu = [shared for shared in _LOADED if shared.runner.clock != "gpu"]
    if not on_cpu:
        return
    cpu.wait_while(lambda: any(shared.is_in_use_elsewhere() for shared in on_cpu), _FORK_WAIT_SECONDS)
    # GNU's OpenMP would wait for this thread's workers in the child. Once paused, it starts new ones when needed.
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause:
        pause(_OMP_PAUSE_SOFT)
    # OpenVINO's workers look for more work for a moment after a call, under locks that the child would find held.
    cpu.wait_while(lambda: cpu.has_thread_in((b"R", b"D"), except_for=threading.enumerate()), _SPIN_WAIT_SECONDS)


def _after_fork_in_child() -> None:
    _FORKING.release()
    for shared in _LOADED:
        shared.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_FORKING.release, after_in_child=_after_fork_in_child)
