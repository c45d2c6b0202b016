"""Every engine of a sweep, with an index from route to file."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from pytest_gpt.core import files
from pytest_gpt.core.engine import Engine

FORMAT = 1


class KeptEngines:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = folder / "routes.json"
        try:
            self._routes = dict(json.loads(self._index.read_bytes())["routes"])
        except (OSError, ValueError, LookupError, TypeError):
            self._routes = {}

    def add(self, position: int, route: str, engine: Engine) -> None:
        first, *weights = engine.paths
        name = f"{position:03}-{first.stem[:12]}"
        self._folder.mkdir(parents=True, exist_ok=True)
        if engine.names:
            # The index names the folder of an engine with parts, and the main file of any other.
            self._routes[route] = name if engine.parts else f"{name}/{engine.names[0]}"
            engine.unpack(self._folder / name)
        else:
            self._routes[route] = f"{name}{first.suffix}"
            shutil.copyfile(first, self._folder / self._routes[route])
            for path in weights:  # The engine refers to these by name.
                shutil.copyfile(path, self._folder / path.name)
        with files.atomic(self._index) as file:
            file.write(json.dumps({"format": FORMAT, "routes": self._routes}, indent=2).encode() + b"\n")
