"""--trt-json: the records as a file."""

from __future__ import annotations

import json

from pytest_gpt import __version__
from pytest_gpt.core.schema import to_plain
from pytest_gpt.guard.record import Record
from pytest_gpt.report.run import Run

FORMAT = 1


def entry(record: Record) -> dict[str, object]:
    derived = {name: getattr(record, name) for name in ("backend", "ratio", "versus_ms", "versus_speedup")}
    return {**to_plain(record), **derived}


def document(run: Run) -> str:
    content = {
        "format": FORMAT,
        "pytest_gpt": __version__,
        "guards": [entry(record) for record in run.records],
        "orphans": to_plain(run.orphans),
    }
    return json.dumps(content, indent=2, sort_keys=True) + "\n"
