"""A pin as a file: sorted JSON with a seal. `upgrade.py` knows how earlier formats differ."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from pytest_gpt.core.problem import Problem
from pytest_gpt.core.schema import from_plain, to_plain, unknown_keys
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.store import documents, upgrade
from pytest_gpt.store.pin import Pin

FORMAT = 2
"""Of a new pin."""

_SEALED = ("matched", "route", "recipe", "engine", "engine_names", "references")
_SEALED_IF_THERE = ("engine_parts", "most_calls")


def load(path: Path, name: str) -> Pin:
    return decode(documents.content_of(path, name), name)


def decode(content: bytes, name: str) -> Pin:
    """Read a pin of any format, or raise a Problem that says what is wrong with it."""
    pin = documents.decode(lambda document: from_plain(Pin, document).stored_as(document), FORMAT, content, name)
    document = pin.document
    if not upgrade.predates_seals(pin):
        unknown = next(unknown_keys(document["matched"], to_plain(pin.matched), "matched"), None)
        if unknown:
            raise Problem(
                f"{name} has {unknown[:80]!r}, which this pytest-gpt does not know and so cannot check",
                "Upgrade pytest-gpt. The pin was left as it is.",
                verdict=Verdict.BROKEN_PIN,
            )
    needs_seal = "seal" in document or not upgrade.predates_seals(pin)
    if needs_seal and document.get("seal") != _seal(document):
        raise Problem(
            f"{name} is not whole: its parts do not match its seal, as after an edit or a merge of two branches' lines",
            "Take one side's file whole, with git checkout BRANCH -- FILE, and update. Or delete it and pin again.",
            "To have git refuse such merges, run:  pytest-gpt doctor",
            verdict=Verdict.BROKEN_PIN,
        )
    return pin


def encode(pin: Pin) -> bytes:
    text = json.dumps(_document(pin), indent=2, sort_keys=True, ensure_ascii=False)
    # A shape reads better on one line. No string can match, since JSON escapes the newlines in strings.
    text = re.sub(r"\[\n[\d,\s]+\]", lambda found: json.dumps(json.loads(found[0])), text)
    return (text + "\n").encode(errors="backslashreplace")


def lineage(pin: Pin) -> str:
    """The same for pins of which each was held to the one before."""
    return pin.first_seal or _seal(_document(pin))[:16]


def _document(pin: Pin) -> dict[str, Any]:
    """A pin that was read goes back as it came, in its own format and with a later release's notes."""
    if pin.document:
        return pin.document
    document = {**to_plain(pin), "format": FORMAT}
    return {**document, "seal": _seal(document)}


def _seal(document: dict[str, Any]) -> str:
    """Of what is stored, so that a later release's new fields do not break it. A tool may rewrite 50.0 as 50."""
    keys = [*_SEALED, *(key for key in _SEALED_IF_THERE if key in document)]
    parts = json.loads(json.dumps([document.get(key) for key in keys]), parse_int=float)
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
