"""An engine on disk. Its files are kept under their SHA-256, and get their own names back to be loaded or exported."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.routes import of_part, within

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
    parts: list[str] = field(default_factory=list)
    """The part that each file belongs to, if it has parts. A file that needs no name then has an empty one."""

    @classmethod
    def joined(cls, parts: Mapping[str, Engine]) -> Engine:
        if "" in parts:
            return parts[""]
        return cls(
            [path for own in parts.values() for path in own.files],
            [name for own in parts.values() for name in own.names or [""] * len(own.files)],
            {of_part(part, knob): value for part, own in parts.items() for knob, value in own.recipe.items()},
            [f"{part}: {note}" for part, own in parts.items() for note in own.notes],
            [part for part, own in parts.items() for _ in own.files],
        )

    def split(self) -> dict[str, Engine]:
        """By part. A lone model is the part without a name."""
        return {
            part: Engine([self.files[at] for at in places], names, within(part, self.recipe))
            for part, (places, names) in by_part(len(self.files), self.names, self.parts).items()
        }

    @property
    def identity(self) -> tuple[str, ...]:
        """Equal for engines of the same bytes, wherever they lie."""
        return (*(path.name for path in self.files), *self.names, *self.parts)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def moved_to(self, folder: Path) -> Engine:
        for path in set(self.files):
            shutil.move(path, folder / path.name)
        return replace(self, files=[folder / path.name for path in self.files])

    def copied_to(self, folder: Path) -> Engine:
        return replace(self, files=[Path(shutil.copyfile(path, folder / path.name)) for path in self.files])

    def linked_to(self, folder: Path) -> Engine:
        """As `copied_to`, for files that nothing will write to."""
        for path in self.files:
            if not (folder / path.name).exists():
                try:
                    os.link(path, folder / path.name)
                except OSError:
                    shutil.copyfile(path, folder / path.name)
        return replace(self, files=[folder / path.name for path in self.files])

    def share_caches(self, folder: Path) -> None:
        """Put its files named `*.cache` where the next build looks for them."""
        for path, name in zip(self.files, self.names, strict=False):
            if name.endswith(".cache"):
                shutil.copyfile(path, folder / PurePosixPath(name).name)

    def unpack(self, folder: Path) -> list[Path]:
        """Copy the files into a folder, under the names that they have in an export."""
        stored = [path.name for path in self.files]
        paths = [folder / name for name in exported_names(stored, self.names, self.parts)]
        for source, path in zip(self.files, paths, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, path)
        return paths


def exported_names(stored: Sequence[str], names: Sequence[str], parts: Sequence[str]) -> list[str]:
    """Without names of their own, the first file is `engine.SUFFIX`, and refers to the others by their hashes."""
    if SUMS_FILE in parts:  # Version 0.2.0 pinned such a part, but could not export it.
        refuse_reserved(parts)
    found: dict[int, str] = {}
    for part, (places, own) in by_part(len(stored), names, parts).items():
        own = own or [f"engine{PurePosixPath(stored[places[0]]).suffix}", *(stored[at] for at in places[1:])]
        found |= {at: f"{part}/{name}" if part else name for at, name in zip(places, own, strict=True)}
    return [found[at] for at in range(len(stored))]


def by_part(count: int, names: Sequence[str], parts: Sequence[str]) -> dict[str, tuple[list[int], list[str]]]:
    """Each part's places among the files, and their names if they have any."""
    if len({part.casefold() for part in parts}) < len(set(parts)):
        raise ValueError("the names of two parts differ only in letter case")
    places = {part: [at for at in range(count) if not parts or parts[at] == part] for part in parts or [""]}
    named = {part: [names[at] for at in own if names] for part, own in places.items()}
    return {part: (own, named[part] if any(named[part]) else []) for part, own in places.items()}


def refuse_reserved(parts: Iterable[str]) -> None:
    """Each part is a folder beside an export's own files, and some file systems ignore letter case."""
    for part in parts:
        if part.casefold() in (PIN_FILE.casefold(), SUMS_FILE.casefold()):
            raise Problem(
                f"parts: {part!r} cannot name a part, since an export has a file of that name",
                "Rename the part, and pin again.",
            )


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
