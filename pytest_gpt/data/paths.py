"""Where a declaration's paths start."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from pytest_gpt.core import files


@dataclass(frozen=True)
class Paths:
    """`base` is where relative paths start, `root` is where shown ones do, and `scratch` lasts for one guard."""

    base: Path
    root: Path
    scratch: Path

    def resolve(self, path: str | Path) -> Path:
        return self.base / os.path.expanduser(path)

    def shown(self, path: Path) -> str:
        return files.shown(path, self.root)
