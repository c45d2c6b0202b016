"""An engine on disk. Its files are kept under their SHA-256, and get their own names back to be loaded or exported."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from pytest_gpt.store import files

PIN_FILE, SUMS_FILE = "pin.json", "SHA256SUMS"
"""What an export holds beside the engine."""
MOST_FILES = 1000


@dataclass(frozen=True)
class Engine:
    files: list[Path]
    """The engine, then its weights or settings."""
    names: list[str] = field(default_factory=list)
    """What each file is called. Empty if they need no names but their hashes."""
    recipe: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def identity(self) -> tuple[str, ...]:
        """Equal for engines of the same bytes, wherever they lie."""
        return (*(path.name for path in self.files), *self.names)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def moved_to(self, folder: Path) -> Engine:
        for path in set(self.files):
            shutil.move(path, folder / path.name)
        return replace(self, files=[folder / path.name for path in self.files])

    def copied_to(self, folder: Path) -> Engine:
        return replace(self, files=[Path(shutil.copyfile(path, folder / path.name)) for path in self.files])

    def unpack(self, folder: Path) -> list[Path]:
        """Copy the files into a folder, under the names that they have in an export."""
        paths = [folder / name for name in exported_names([path.name for path in self.files], self.names)]
        for source, path in zip(self.files, paths, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, path)
        return paths


def exported_names(stored: Sequence[str], names: Sequence[str]) -> list[str]:
    """Without names of their own, the first file is `engine.SUFFIX`, and refers to the others by their hashes."""
    return list(names) or [f"engine{PurePosixPath(stored[0]).suffix}", *stored[1:]]


def stored_name(path: Path) -> str:
    suffix = path.suffix.lower()
    return files.sha256(path) + (suffix if re.fullmatch(r"\.[a-z0-9]{1,16}", suffix) else ".bin")


def check_names(names: Sequence[str]) -> None:
    """Raise ValueError unless files can have these names side by side in an export, on any file system."""
    if len(names) > MOST_FILES:
        raise ValueError(f"the engine is over the limit of {MOST_FILES:,} files")
    taken = {PIN_FILE.casefold(), SUMS_FILE.casefold()}
    for name in names:
        plain = name.isprintable() and "\\" not in name and name == PurePosixPath(name).as_posix() != "."
        if not (plain and files.stays_inside(name)):
            raise ValueError(f"an engine's file cannot be named {name[:80]!r}")
        if name.casefold() in taken:
            raise ValueError(f"the name {name[:80]!r} is taken, by another of the engine's files or by an export's own")
        taken.add(name.casefold())
