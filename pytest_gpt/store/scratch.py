"""Temporary folders. One that a killed run left behind is removed by the next."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

_PREFIX = "pytest-gpt-"
_LOCK = ".owner"
_LOCKED = ".owned"
"""This file is made once `_LOCK` is held. A folder without it is too new to judge, or is not ours."""


class Scratch:
    """A temporary folder, which holds a lock for as long as its process lives."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._owner = os.getpid()
        self._lock = FileLock(self.path / _LOCK, thread_local=False)
        self._lock.acquire()
        (self.path / _LOCKED).touch()

    def close(self) -> None:
        if os.getpid() == self._owner:  # Not when a forked child ends.
            self._lock.release()
            shutil.rmtree(self.path, ignore_errors=True)


class InheritedScratch:
    """A temporary folder that forked children hold too. The last process to close it removes it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._lock = _locked(self.path)
        (self.path / _LOCKED).touch()

    def close(self) -> None:
        # Closed and not unlocked: the lock then lasts while any process has its copy of the descriptor.
        self._lock.close()
        with suppress(OSError), _locked(self.path):
            shutil.rmtree(self.path, ignore_errors=True)


def shared_with_forks() -> Scratch | InheritedScratch:
    if hasattr(os, "fork"):
        return InheritedScratch()
    return Scratch()


def _locked(folder: Path) -> BinaryIO:
    """The folder's lock file, locked as `FileLock` does it. Raises OSError if it is held."""
    import fcntl

    with ExitStack() as stack:
        file = stack.enter_context((folder / _LOCK).open("ab"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        stack.pop_all()
    return file


def remove_abandoned() -> None:
    """Remove this user's scratch folders whose process has ended."""
    for mark in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCKED}"):
        folder = mark.parent
        with suppress(OSError, Timeout):
            if folder.is_symlink() or _is_another_users(folder):
                continue
            with FileLock(folder / _LOCK).acquire(timeout=0):  # It times out while the owner lives.
                pass
            shutil.rmtree(folder, ignore_errors=True)


def _is_another_users(folder: Path) -> bool:
    return hasattr(os, "getuid") and folder.stat().st_uid != os.getuid()
