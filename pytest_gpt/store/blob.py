"""A file that a pin names by its content."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from pytest_gpt.core import files

MOST_BLOB_BYTES = 10**12
BLOB_NAME = re.compile(r"[0-9a-f]{64}\.[a-z0-9]{1,16}")


@dataclass(frozen=True)
class Blob:
    """A stored file. Its name is its SHA-256 and a suffix."""

    file: str
    bytes: int

    def __post_init__(self) -> None:
        if not BLOB_NAME.fullmatch(self.file):
            raise ValueError(f"{self.file[:80]!r} is not a SHA-256 and a suffix")
        if not 0 <= self.bytes <= MOST_BLOB_BYTES:
            raise ValueError(f"the size of {self.file} is not between 0 and the limit of 1 TB")

    @property
    def sha256(self) -> str:
        return self.file[:64]

    def fault_of(self, path: Path, name: str) -> str | None:
        """Why the file at `path` is not this one."""
        if not path.is_file():
            return "is missing"
        files.refuse_lfs_pointer(path, name)
        size = path.stat().st_size
        if size < self.bytes:
            return f"is truncated: {size:,} of {self.bytes:,} bytes"
        if size > self.bytes or files.sha256(path) != self.sha256:
            return "has changed: its SHA-256 is not the pinned one"
        return None


def blob_of(path: Path) -> Blob:
    """Of a file that is named by its content already."""
    return Blob(path.name, path.stat().st_size)
