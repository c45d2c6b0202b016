"""`pytest-gpt show`: one pin, or a tuning cache."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from pytest_gpt.cli import output
from pytest_gpt.cli.project import Project
from pytest_gpt.core.schema import to_plain
from pytest_gpt.report import listings
from pytest_gpt.store import answers, documents, pin_json, tuning_cache
from pytest_gpt.store.pins import PIN_NAME


def run(arguments: Namespace) -> int:
    name, path = arguments.pin, Path(arguments.pin)
    if not os.path.isfile(name):
        stored = Project.of(arguments).choose(name, arguments.target)
    else:
        content = documents.start_of(path, name)  # A tuning cache may be larger than any pin.
        letters = content.replace(b"\0", b"")  # Enough to find an ASCII key in UTF-16.
        if b'"tuning_expr"' in letters or not (b'"format"' in letters or PIN_NAME.fullmatch(path.name)):
            return _cache(arguments, tuning_cache.read(path, name))
        if answers.looks_like(content):
            pinned = answers.decode(content, name)
            return output.result(arguments, {"topk": pinned}, listings.answers(pinned))
        stored = pin_json.decode(content, name)
    return output.result(arguments, {"pin": stored}, listings.pin(stored))


def _cache(arguments: Namespace, cache: tuning_cache.TuningCache) -> int:
    winner = cache.winner
    rows = [{**to_plain(row), "status": row.status, "winner": row is winner} for row in cache.rows]
    return output.result(arguments, {"tuning_cache": {**to_plain(cache), "rows": rows}}, listings.tuning_cache(cache))
