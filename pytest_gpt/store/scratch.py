"""Temporary folders. One that a killed run left behind is removed by the next."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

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
