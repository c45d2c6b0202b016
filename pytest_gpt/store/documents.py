"""Small versioned JSON files that live in a repository, read as editors, shells and merges leave them."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pytest_gpt.core import files
from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict

MOST_BYTES = 16_000_000

T = TypeVar("T")

_RESTORE = f"Restore it from version control, or delete it and pin again with {Placeholder.UPDATE}."


def too_large(name: str) -> Problem:
    headline = f"{name} is over the limit of {MOST_BYTES // 1_000_000} MB"
    advice = "No pin is that large, and no list of an export's hashes. Restore the file, or pin or export again."
    return Problem(headline, advice, verdict=Verdict.BROKEN_PIN)


def content_of(path: Path, name: str) -> bytes:
    """The whole file, or a Problem if it is too large."""
    content = start_of(path, name)
    if len(content) > MOST_BYTES:
        raise too_large(name)
    return content


def start_of(path: Path, name: str) -> bytes:
    """The file's bytes, up to one more than `MOST_BYTES`, which is enough to tell that it is too large."""
    if not path.is_file():
        raise Problem(f"{name} is not a file, or is a link that leads nowhere", _RESTORE, verdict=Verdict.BROKEN_PIN)
    try:
        with path.open("rb") as file:
            return file.read(MOST_BYTES + 1)
    except OSError as error:
        raise Problem(
            f"{name} cannot be read: {error.strerror}", "Check its permissions.", verdict=Verdict.ERROR
        ) from None


def decode(read: Callable[[dict[str, Any]], T], newest: int, content: bytes, name: str) -> T:
    """What `read` makes of the document, or a Problem that says what is wrong with the file."""
    files.refuse_lfs_content(content, name)
    if len(content) > MOST_BYTES:
        raise too_large(name)
    try:
        text = content.decode(json.detect_encoding(content))
        if re.search(r"^(<{7}|={7}|>{7})", text, re.MULTILINE):
            raise Problem(
                f"{name} has an unresolved merge conflict",
                "Take one side whole (git checkout --ours or --theirs), then run the test again.",
                verdict=Verdict.BROKEN_PIN,
            )
        data = json.loads(text, object_pairs_hook=_without_repeats)
        version = data.get("format") if isinstance(data, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError('it has no "format" number')
        if version > newest:
            raise Problem(
                f"{name} has format {version}, from a newer pytest-gpt; this one reads up to format {newest}",
                "Upgrade pytest-gpt. The pin was left as it is.",
                verdict=Verdict.BROKEN_PIN,
            )
        return read(data)
    except UnicodeError:
        raise Problem(f"{name} is not UTF-8 text", "Save it as UTF-8.", _RESTORE, verdict=Verdict.BROKEN_PIN) from None
    except (ValueError, RecursionError) as error:
        raise Problem(f"{name} is not a valid pin: {error}", _RESTORE, verdict=Verdict.BROKEN_PIN) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {key[:60]!r} twice, as after a merge that kept both sides")
    return found
