"""--trt-json: the records as a file."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from pytest_gpt import __version__
from pytest_gpt.core.record import Record
from pytest_gpt.core.schema import to_plain
from pytest_gpt.store import files

FORMAT = 1


def write(path: Path, records: Sequence[Record]) -> None:
    guards = [{**to_plain(record), "backend": record.backend, "ratio": record.ratio} for record in records]
    document = {"format": FORMAT, "pytest_gpt": __version__, "guards": guards}
    with files.atomic(path) as file:
        file.write(json.dumps(document, indent=2, sort_keys=True).encode() + b"\n")
