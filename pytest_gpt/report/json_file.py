"""--trt-json: the records as a file."""

from __future__ import annotations

import json
from collections.abc import Sequence

from pytest_gpt import __version__
from pytest_gpt.core.record import Record
from pytest_gpt.core.schema import to_plain

FORMAT = 1


def entry(record: Record) -> dict[str, object]:
    return {**to_plain(record), "backend": record.backend, "ratio": record.ratio}


def document(records: Sequence[Record]) -> str:
    guards = list(map(entry, records))
    return json.dumps({"format": FORMAT, "pytest_gpt": __version__, "guards": guards}, indent=2, sort_keys=True) + "\n"
