"""`pytest-gpt show`: one pin, an export, or a tuning cache."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from pytest_gpt.cli import output
from pytest_gpt.cli.project import Project
from pytest_gpt.core import files
from pytest_gpt.core.engine import PIN_FILE
from pytest_gpt.core.schema import to_plain
from pytest_gpt.report import listings
from pytest_gpt.store import answers, documents, export, pin_json, tuning_cache
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import PIN_NAME


def run(arguments: Namespace) -> int:
    name = arguments.pin
    if os.path.isdir(name) and (os.sep in name or os.path.exists(os.path.join(name, PIN_FILE))):
        # Any other folder may only be the namesake of a test.
        return _show_pin(arguments, export.read_pin(Path(name)))
    if not os.path.isfile(name):
        return _show_pin(arguments, Project.of(arguments).choose(name, arguments.target))
    path = Path(name)
    content = documents.start_of(path, name)  # A tuning cache may be larger than any pin.
    if not _is_pin(path, content):
        return _show_cache(arguments, tuning_cache.read(path, name))
    if answers.looks_like(content):
        pinned = answers.decode(content, name)
        return output.result(arguments, {"topk": pinned}, listings.answers(pinned))
    return _show_pin(arguments, pin_json.decode(content, name))


def _is_pin(path: Path, content: bytes) -> bool:
    """Whether a file is a pin rather than a tuning cache. It is not parsed, since either may be broken."""
    text = files.json_text(content)
    if '"tuning_expr"' in text:
        return False
    return '"format"' in text or PIN_NAME.fullmatch(path.name) is not None


def _show_pin(arguments: Namespace, stored: Pin) -> int:
    return output.result(arguments, {"pin": stored}, listings.pin(stored))


def _show_cache(arguments: Namespace, cache: tuning_cache.TuningCache) -> int:
    winner = cache.winner
    rows = [{**to_plain(row), "status": row.status, "winner": row is winner} for row in cache.rows]
    return output.result(arguments, {"tuning_cache": {**to_plain(cache), "rows": rows}}, listings.tuning_cache(cache))
