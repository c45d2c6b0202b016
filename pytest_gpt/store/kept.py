"""--trt-keep-engines: every engine of a sweep, with an index from route to file."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from pytest_gpt.store import files

FORMAT = 1


class KeptEngines:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = folder / "routes.json"
        try:
            self._routes = dict(json.loads(self._index.read_bytes())["routes"])
        except (OSError, ValueError, LookupError, TypeError):
            self._routes = {}

    def add(self, position: int, route: str, engine: Sequence[Path]) -> None:
        first, *weights = engine
        self._routes[route] = f"{position:03}-{first.stem[:12]}{first.suffix}"
        self._folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(first, self._folder / self._routes[route])
        for path in weights:  # The engine refers to these by name.
            shutil.copyfile(path, self._folder / path.name)
        with files.atomic(self._index) as file:
            file.write(json.dumps({"format": FORMAT, "routes": self._routes}, indent=2).encode() + b"\n")
