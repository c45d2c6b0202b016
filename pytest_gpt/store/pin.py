"""The pin's file format."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from pytest_gpt.core.creep import Creep
from pytest_gpt.core.matched import MatchedSet
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.record import Trial
from pytest_gpt.core.schema import from_plain, to_plain

FORMAT = 1

_BLOB_NAME = re.compile(r"[0-9a-f]{64}\.[a-z]+")


@dataclass(frozen=True)
class Blob:
    """A stored file. Its name is its SHA-256 and a suffix."""

    file: str
    bytes: int

    def __post_init__(self) -> None:
        if not _BLOB_NAME.fullmatch(self.file):
            raise ValueError(f"{self.file[:80]!r} is not a SHA-256 and a suffix")


@dataclass(frozen=True)
class Pin:
    test: str
    matched: MatchedSet
    route: str
    recipe: dict[str, str]
    """The quantiser's settings, defaults included, so that a replay does not depend on today's defaults."""
    engine: list[Blob]
    """The engine, then any files that it refers to."""
    references: Blob
    loss: float
    latency_ms: dict[str, float]
    """The median call, by timed shape."""
    speedup: float | None
    trials: list[Trial]
    accepted: list[str] = field(default_factory=list)
    creep: Creep = field(default_factory=Creep)

    def __post_init__(self) -> None:
        if not self.engine:
            raise ValueError('"engine" is empty')


def encode(pin: Pin) -> bytes:
    text = json.dumps({"format": FORMAT, **to_plain(pin)}, indent=2, sort_keys=True, ensure_ascii=False)
    # A shape reads better on one line. No string can match, since JSON escapes the newlines in strings.
    text = re.sub(r"\[\n[\d,\s]+\]", lambda found: json.dumps(json.loads(found[0])), text)
    return (text + "\n").encode(errors="backslashreplace")


def decode(content: bytes, name: str) -> Pin:
    """Read a pin, or raise a Problem that says what is wrong with it."""
    if re.search(rb"^<{7} ", content, re.MULTILINE):
        raise Problem(
            f"{name} has an unresolved merge conflict",
            "Take one side whole (git checkout --ours or --theirs), then run the test again.",
            verdict="broken-pin",
        )
    try:
        data = json.loads(content)
        version = data.get("format") if isinstance(data, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError('it has no "format" number')
        if version > FORMAT:
            raise Problem(
                f"{name} has format {version}, from a newer pytest-gpt; this one reads up to format {FORMAT}",
                "Upgrade pytest-gpt. The pin was left as it is.",
                verdict="broken-pin",
            )
        return from_plain(Pin, data)
    except (ValueError, RecursionError) as error:
        raise Problem(
            f"{name} is not a valid pin: {error}",
            "Restore it from version control, or delete it and pin again with --trt-update.",
            verdict="broken-pin",
        ) from None
