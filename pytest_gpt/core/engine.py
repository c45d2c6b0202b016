"""An engine on disk. Its files are kept under their SHA-256, and get their own names back to be loaded or exported."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path, PurePosixPath

from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.routes import for_parts, within

PIN_FILE, SUMS_FILE = "pin.json", "SHA256SUMS"
"""What an export holds beside the engine."""
MOST_FILES = 1000


@dataclass(frozen=True)
class EngineFile:
    path: Path
    name: str = ""
    """What it is called in an export. Empty if the files of its part need no names but their hashes."""
    part: str = ""

    @property
    def is_cache(self) -> bool:
        """Whether it is there for the next build, as TensorRT's timing cache is. No load reads it."""
        return PurePosixPath(self.name).match("timing-*.cache")


@dataclass(frozen=True)
class Engine:
    files: list[EngineFile]
    """For each part: the engine, then its weights or settings."""
    recipe: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, paths: Sequence[Path], names: Sequence[str] = (), parts: Sequence[str] = ()) -> Engine:
        """From the three lists that pins and journals store. `names` and `parts` may be empty."""
        return cls([EngineFile(*entry) for entry in zip(paths, names or repeat(""), parts or repeat(""), strict=False)])

    @classmethod
    def joined(cls, parts: Mapping[str, Engine]) -> Engine:
        if "" in parts:
            return parts[""]
        joined = cls([])
        for part, own in parts.items():
            joined.files.extend(replace(file, part=part) for file in own.files)
            joined.recipe.update(for_parts([part], own.recipe))
            joined.notes.extend(f"{part}: {note}" for note in own.notes)
        return joined

    def split(self) -> dict[str, Engine]:
        """By part. A lone model is the part without a name."""
        engines: dict[str, Engine] = {}
        for file in self.files:
            if file.part not in engines:
                engines[file.part] = Engine([], within(file.part, self.recipe))
            engines[file.part].files.append(replace(file, part=""))
        return engines

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files]

    @property
    def names(self) -> list[str]:
        """As a pin stores them: empty for a lone engine whose files need none."""
        if any(file.name or file.part for file in self.files):
            return [file.name for file in self.files]
        return []

    @property
    def parts(self) -> list[str]:
        """As a pin stores them: the part of each file, or empty for a lone engine."""
        return [file.part for file in self.files if file.part]

    @property
    def identity(self) -> tuple[str, ...]:
        """Equal for engines of the same bytes, wherever they lie."""
        return (*(path.name for path in self.paths), *self.names, *self.parts)

    @property
    def size(self) -> int:
        """The bytes that a service needs. A cache holds what other routes compiled too, so it does not count."""
        return sum(file.path.stat().st_size for file in self.files if not file.is_cache)

    def exported_names(self) -> list[str]:
        """Without names of their own, a part's first file is `engine.SUFFIX`, and the others go by their hashes."""
        if SUMS_FILE in self.parts:  # A pin may have such a part, although no declaration can.
            refuse_reserved(self.parts)
        names, seen = [], set()
        for file in self.files:
            name = file.name or file.path.name
            if not file.name and file.part not in seen:
                name = f"engine{file.path.suffix}"
            seen.add(file.part)
            names.append(f"{file.part}/{name}" if file.part else name)
        return names

    def moved_to(self, folder: Path) -> Engine:
        for path in set(self.paths):
            shutil.move(path, folder / path.name)
        return self._in(folder)

    def copied_to(self, folder: Path) -> Engine:
        for path in self.paths:
            shutil.copyfile(path, folder / path.name)
        return self._in(folder)

    def linked_to(self, folder: Path) -> Engine:
        """As `copied_to`, for files that nothing will write to."""
        for path in self.paths:
            if not (folder / path.name).exists():
                try:
                    os.link(path, folder / path.name)
                except OSError:
                    shutil.copyfile(path, folder / path.name)
        return self._in(folder)

    def _in(self, folder: Path) -> Engine:
        return replace(self, files=[replace(file, path=folder / file.path.name) for file in self.files])

    def share_caches(self, folder: Path) -> None:
        """Put its caches where the next build looks for them."""
        for file in self.files:
            if file.is_cache:
                shutil.copyfile(file.path, folder / PurePosixPath(file.name).name)

    def unpack(self, folder: Path) -> list[Path]:
        """Copy the files into a folder, under the names that they have in an export."""
        copies = [folder / name for name in self.exported_names()]
        for source, copy in zip(self.paths, copies, strict=True):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
        return copies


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


def is_plain_name(name: str) -> bool:
    """Whether it is a relative path in its simplest spelling, which stays inside its folder."""
    is_simplest = name == PurePosixPath(name).as_posix() != "."
    return name.isprintable() and "\\" not in name and is_simplest and files.stays_inside(name)


def check_names(names: Sequence[str]) -> None:
    """Raise ValueError unless files can have these names side by side in an export, on any file system."""
    if len(names) > MOST_FILES:
        raise ValueError(f"the engine is over the limit of {MOST_FILES:,} files")
    taken = {PIN_FILE.casefold(), SUMS_FILE.casefold()}
    for name in names:
        if not is_plain_name(name):
            raise ValueError(f"an engine's file cannot be named {name[:80]!r}")
        if name.casefold() in taken:
            raise ValueError(f"the name {name[:80]!r} is taken, by another of the engine's files or by an export's own")
        taken.add(name.casefold())
