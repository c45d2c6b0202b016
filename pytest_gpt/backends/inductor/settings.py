"""What a package was built for, and how it is run. The package itself stays as PyTorch wrote it."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

from pytest_gpt.core.arrays import Span
from pytest_gpt.core.schema import from_plain, to_plain

FORMAT = 1


@dataclass(frozen=True)
class Settings:
    """A package that the user built has these defaults."""

    dtypes: dict[str, str] = field(default_factory=dict)
    spans: dict[str, Span] = field(default_factory=dict)
    cuda_graph: bool = False
    only_read: list[str] = field(default_factory=list)
    """The inputs that it is known not to write to. On a GPU these are not copied."""


def beside(package: Path) -> Path:
    return package.with_name(f"{package.name}.json")


def write(package: Path, settings: Settings) -> Path:
    # No newline, so that a Windows checkout cannot change the hash.
    beside(package).write_text(json.dumps({"format": FORMAT, **to_plain(settings)}, sort_keys=True))
    return beside(package)


def read(package: Path) -> Settings:
    if not beside(package).is_file():
        return Settings()
    stored = json.loads(beside(package).read_bytes())
    if stored["format"] > FORMAT:
        raise ValueError("the engine is from a newer pytest-gpt")
    return from_plain(Settings, stored)
