"""The files of pinned top-k answers."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_gpt.core import files
from pytest_gpt.core.schema import from_plain, to_plain
from pytest_gpt.store import documents
from pytest_gpt.store.names import check_target

FORMAT = 1
FOLDER = "topk"


@dataclass(frozen=True)
class Answers:
    test: str
    target: str
    cases: dict[str, str]
    """By case: the digest of the inputs, a space, and that of the answer."""

    def __post_init__(self) -> None:
        check_target(self.target)
        if any(len(digests.split()) != 2 for digests in self.cases.values()):
            raise ValueError("an entry is not two digests")

    def renamed(self, test: str) -> Answers:
        return replace(self, test=test)


def paths(pins: Path) -> list[Path]:
    return sorted((pins / FOLDER).glob("[!.]*.json"))


def encode(answers: Answers) -> bytes:
    return json.dumps({"format": FORMAT, **to_plain(answers)}, indent=2, sort_keys=True).encode() + b"\n"


def decode(content: bytes, name: str) -> Answers:
    return documents.decode(lambda data: from_plain(Answers, data), FORMAT, content, name)


def load(path: Path, name: str) -> Answers:
    return decode(documents.content_of(path, name), name)


def looks_like(content: bytes) -> bool:
    """Whether a file holds answers rather than an engine's pin. It is not parsed, since it may be broken."""
    text = files.json_text(content)
    return '"cases"' in text and '"matched"' not in text
