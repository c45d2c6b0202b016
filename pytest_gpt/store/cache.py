"""Folders that are dear to make and safe to lose, kept for the user between runs and projects."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from pytest_gpt.core import files

VARIABLE = "PYTEST_GPT_CACHE"
_MOST_BYTES = 10 << 30
"""Of one kind. The newest entry stays whatever its size."""
_SUMS = "sums.json"


def folder_of(kind: str) -> Path:
    chosen = os.environ.get(VARIABLE)
    if chosen:
        return Path(chosen, kind)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pytest-gpt", kind)


def fetch(kind: str, key: str, folder: Path) -> bool:
    """Copy an entry's files into `folder`. Returns False if there is no such entry, or it is damaged."""
    entry = folder_of(kind) / key
    try:
        shutil.copytree(entry, folder, dirs_exist_ok=True)
        if json.loads((folder / _SUMS).read_bytes()) == _sums(folder):
            entry.touch()
            return True
    except (OSError, ValueError):
        pass
    shutil.rmtree(entry, ignore_errors=True)
    return False


def keep(kind: str, key: str, folder: Path) -> None:
    """Make an entry of the files in `folder`. A cache that cannot be written costs only time, so it raises nothing."""
    home = folder_of(kind)
    with suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)  # An entry may hold a private model.
        with tempfile.TemporaryDirectory(dir=home) as draft:
            entry = Path(shutil.copytree(folder, Path(draft, key)))
            (entry / _SUMS).write_text(json.dumps(_sums(entry)))
            entry.rename(home / key)
        _make_room(home)


def _sums(folder: Path) -> dict[str, str]:
    return {path.name: files.sha256(path) for path in folder.iterdir() if path.name != _SUMS}


def _make_room(home: Path) -> None:
    """Delete the entries that were used longest ago."""
    total = 0
    for place, entry in enumerate(sorted(home.iterdir(), key=os.path.getmtime, reverse=True)):
        total += sum(path.stat().st_size for path in entry.rglob("*"))
        if place and total > _MOST_BYTES:
            shutil.rmtree(entry, ignore_errors=True)
