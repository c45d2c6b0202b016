"""How an engine is run, where that is not the default. The plan file stays as TensorRT wrote it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from pytest_gpt.core import files

FORMAT = 1


def write(folder: Path, cuda_graph: bool) -> list[Path]:
    if not cuda_graph:
        return []
    path = folder / "settings.json"
    # No newline, so that a Windows checkout cannot change the hash.
    path.write_bytes(json.dumps({"cuda_graph": True, "format": FORMAT}).encode())
    return [files.name_by_content(path, folder)]


def uses_cuda_graph(engine: Sequence[Path]) -> bool:
    settings = [path for path in engine if path.suffix == ".json"]
    if not settings:
        return False
    stored = json.loads(settings[0].read_bytes())
    if stored["format"] > FORMAT:
        raise ValueError("the engine is from a newer pytest-gpt")
    return bool(stored.get("cuda_graph"))
