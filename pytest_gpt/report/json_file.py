"""--trt-json: the records as a file."""

from __future__ import annotations

import json
from collections.abc import Sequence

from pytest_gpt import __version__
from pytest_gpt.core.record import Record
from pytest_gpt.core.schema import to_plain

FORMAT = 1


def document(records: Sequence[Record]) -> str:
    guards = [{**to_plain(record), "backend": record.backend, "ratio": record.ratio} for record in records]
    return json.dumps({"format": FORMAT, "pytest_gpt": __version__, "guards": guards}, indent=2, sort_keys=True) + "\n"
