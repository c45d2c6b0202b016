"""Temporary folders. One that a killed run left behind is removed by the next."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = "pytest-gpt-"
_LOCK, _LOCKED = ".owner", ".owned"
"""The second file is made once the first is locked. A folder without it is too new to judge, or is not ours."""


class Scratch:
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
    for mark in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCKED}"):
        folder = mark.parent
        with suppress(OSError, Timeout):
            if not folder.is_symlink() and (not hasattr(os, "getuid") or folder.stat().st_uid == os.getuid()):
                with FileLock(folder / _LOCK).acquire(timeout=0):
                    pass
                shutil.rmtree(folder, ignore_errors=True)
