"""The pin's file format."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from pytest_gpt.core.creep import Creep
from pytest_gpt.core.matched import MatchedSet
from pytest_gpt.core.record import Trial
from pytest_gpt.core.schema import to_plain
from pytest_gpt.store import documents

FORMAT = 1
ENGINES, REFERENCES = "engines", "references"
MOST_BLOB_BYTES = 10**12
MOST_ENGINE_FILES = 1000

BLOB_NAME = re.compile(r"[0-9a-f]{64}\.[a-z]{1,16}")


@dataclass(frozen=True)
class Blob:
    """A stored file. Its name is its SHA-256 and a suffix."""

    file: str
    bytes: int

    def __post_init__(self) -> None:
        if not BLOB_NAME.fullmatch(self.file):
            raise ValueError(f"{self.file[:80]!r} is not a SHA-256 and a suffix")
        if not 0 <= self.bytes <= MOST_BLOB_BYTES:
            raise ValueError(f"the size of {self.file} is not between 0 and the limit of 1 TB")

    @property
    def sha256(self) -> str:
        return self.file[:64]


@dataclass(frozen=True)
class Outline:
    """What an ONNX file takes and gives, as in `int64[?,128] input_ids`, and its external files."""

    inputs: list[str]
    outputs: list[str]
    weights: list[str]
    seal: str
    """A digest of the model and of the other fields."""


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
    in_store: bool = False
    """Whether the engine and the references are in a store. Which one is not said, so that it can move."""
    outlines: dict[str, Outline] = field(default_factory=dict)
    """By variant."""
    reasons: list[str] = field(default_factory=list)
    """Why the automatic search kept each layer in fp32."""
    cut: bool = False
    """Whether --trt-budget ended the search early."""

    def __post_init__(self) -> None:
        if not self.engine:
            raise ValueError('"engine" is empty')
        if len(self.engine) > MOST_ENGINE_FILES:
            raise ValueError(f'"engine" is over the limit of {MOST_ENGINE_FILES:,} files')
        if self.matched.reference not in self.matched.model:
            raise ValueError('"matched.reference" is none of the models')
        if not self.matched.tolerance:
            raise ValueError('"matched.tolerance" is empty')
        if any(ms <= 0 for ms in self.latency_ms.values()):
            raise ValueError('"latency_ms" has a time that is not above 0')
        check_target(self.target)

    @property
    def target(self) -> str:
        return self.matched.platform.target

    @property
    def blobs(self) -> list[tuple[str, Blob]]:
        """Each file with the name of its folder: the engine's, then the references."""
        return [*((ENGINES, blob) for blob in self.engine), (REFERENCES, self.references)]


def encode(pin: Pin) -> bytes:
    text = json.dumps({"format": FORMAT, **to_plain(pin)}, indent=2, sort_keys=True, ensure_ascii=False)
    # A shape reads better on one line. No string can match, since JSON escapes the newlines in strings.
    text = re.sub(r"\[\n[\d,\s]+\]", lambda found: json.dumps(json.loads(found[0])), text)
    return (text + "\n").encode(errors="backslashreplace")


def decode(content: bytes, name: str) -> Pin:
    """Read a pin, or raise a Problem that says what is wrong with it."""
    return documents.decode(Pin, FORMAT, content, name)


def load(path: Path, name: str) -> Pin:
    return decode(documents.content_of(path, name), name)


def check_target(target: str) -> None:
    """A target becomes a part of a file's name."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,120}", target):
        raise ValueError(f"{target[:80]!r} is not the name of a target")
