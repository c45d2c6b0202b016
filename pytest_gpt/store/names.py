"""The names of a test's files."""

from __future__ import annotations

import hashlib
import re
import unicodedata

from pytest_gpt.core import files


def composed(test: str) -> str:
    """A test's id in Unicode's composed form, since macOS may spell a letter and its accent as two characters."""
    return unicodedata.normalize("NFC", test)


def stem(test: str) -> str:
    """The readable end of a test's id, and a digest of all of it, since ids can differ in case or punctuation alone."""
    whole = composed(test).encode(errors="backslashreplace")
    return f"{files.slug(test.partition('::')[2]) or 'test'}-{hashlib.sha256(whole).hexdigest()[:10]}"


def folder_name(test: str, target: str) -> str:
    """A name for the files that a guard keeps elsewhere, which matches its pin's."""
    return f"{stem(test)}.{target}"


def check_target(target: str) -> None:
    """A target becomes a part of a file's name."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,120}", target):
        raise ValueError(f"{target[:80]!r} is not the name of a target")
