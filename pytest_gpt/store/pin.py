"""The pin's file format."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_gpt.core import files
from pytest_gpt.core.creep import Creep, Drift
from pytest_gpt.core.engine import MOST_FILES, by_part, check_names, exported_names
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.race import Ratio
from pytest_gpt.core.routes import PART_NAME
from pytest_gpt.core.schema import FORMAT_2, UNLESS_EMPTY, from_plain, overlaid, to_plain, unknown_keys
from pytest_gpt.core.trials import LayerLosses, Trial
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.limits.accuracy.findings import ScoreResult
from pytest_gpt.store import documents
from pytest_gpt.store.matched import MatchedSet

FORMAT = 2
"""Of a new pin. One that was read is written back in its own format."""
ENGINES, REFERENCES = "engines", "references"
MOST_BLOB_BYTES = 10**12

_SEALED = ("matched", "route", "recipe", "engine", "engine_names", "references")
_SEALED_IF_THERE = ("engine_parts", "most_calls")

BLOB_NAME = re.compile(r"[0-9a-f]{64}\.[a-z0-9]{1,16}")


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

    def fault_of(self, path: Path, name: str) -> str | None:
        """Why the file at `path` is not this one."""
        if not path.is_file():
            return "is missing"
        files.refuse_lfs_pointer(path, name)
        size = path.stat().st_size
        if size < self.bytes:
            return f"is truncated: {size:,} of {self.bytes:,} bytes"
        if size > self.bytes or files.sha256(path) != self.sha256:
            return "has changed: its SHA-256 is not the pinned one"
        return None


@dataclass(frozen=True)
class Outline:
    """What a model takes and gives, as in `int64[?,128] input_ids`, and its external files."""

    inputs: list[str]
    outputs: list[str]
    weights: list[str]
    seal: str
    """A digest of the model and of the other fields."""
    constants: dict[str, str] = field(default_factory=dict, metadata=UNLESS_EMPTY)
    optional: dict[str, list[str]] = field(default_factory=dict, metadata=UNLESS_EMPTY)
    conditions: list[str] = field(default_factory=list, metadata=UNLESS_EMPTY)
    """What a call's shapes must meet for the engine to be valid, as in `size('x', 1) <= 16`."""
    conditions_seal: str = field(default="", metadata=UNLESS_EMPTY)
    """A digest of `conditions` and `seal`. Empty where the conditions are not known, as in an earlier release's pin."""

    def __post_init__(self) -> None:
        if (self.conditions or self.conditions_seal) and self.conditions_seal != self._seal_of(self.conditions):
            raise ValueError('the "conditions" of an outline do not match their seal, as after an edit or a merge')

    def with_conditions(self, conditions: list[str]) -> Outline:
        return replace(self, conditions=conditions, conditions_seal=self._seal_of(conditions))

    def _seal_of(self, conditions: list[str]) -> str:
        return hashlib.sha256(json.dumps([self.seal, conditions]).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class PinRace:
    """How the engine raced the one that it replaced."""

    against: str
    """That pin's `engine_digest`."""
    ratio: Ratio

    def __post_init__(self) -> None:
        if self.ratio.value <= 0:
            raise ValueError('"race" has a ratio that is not above 0')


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
    """Why the automatic search kept each layer in a wider type."""
    cut: bool = False
    """Whether the time for the search ran out."""
    engine_names: list[str] = field(default_factory=list, metadata=FORMAT_2)
    """What each file of `engine` is called. Empty if they need no names but their hashes."""
    spread: float | None = field(default=None, metadata=FORMAT_2)
    """How far the engine's outputs varied from call to call, if at all."""
    drift: Drift = field(default_factory=Drift, metadata=FORMAT_2)
    first_seal: str = field(default="", metadata=FORMAT_2)
    """Of the earliest pin that this one follows by updates alone. Empty if that is itself."""
    engine_parts: list[str] = field(default_factory=list, metadata=UNLESS_EMPTY)
    """The part that each file of `engine` belongs to."""
    most_calls: int = field(default=0, metadata=UNLESS_EMPTY)
    """The most calls that `run` made of the source models for one sample."""
    engine_calls: str = field(default="", metadata=UNLESS_EMPTY)
    """A digest of the calls that `run` made of this engine. While they stay, a plain check needs no source pass."""
    scores: list[ScoreResult] = field(default_factory=list, metadata=UNLESS_EMPTY)
    named_ms: dict[str, dict[str, float]] = field(default_factory=dict, metadata=UNLESS_EMPTY)
    """As `latency_ms`, for each further latency and for the throughput."""
    race: PinRace | None = field(default=None, metadata=UNLESS_EMPTY)
    layer_losses: LayerLosses | None = field(default=None, metadata=UNLESS_EMPTY)
    document: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """As it was read, so that a later release's notes are written back."""

    def __post_init__(self) -> None:
        if not self.engine:
            raise ValueError('"engine" is empty')
        if len(self.engine) > MOST_FILES:
            raise ValueError(f'"engine" is over the limit of {MOST_FILES:,} files')
        if len(self.engine_names) not in (0, len(self.engine)):
            raise ValueError('"engine_names" does not name each file of "engine"')
        if self.engine_parts and not len(self.engine_parts) == len(self.engine_names) == len(self.engine):
            raise ValueError('"engine_parts" does not give the part of each file of "engine"')
        if not all(re.fullmatch(PART_NAME, part) for part in self.engine_parts):
            raise ValueError('"engine_parts" has what cannot be the name of a part')
        for part in dict.fromkeys(self.engine_parts) or [""]:
            check_names(self._files_of(part)[1])
        if not {name.partition(":")[0] for name in self.matched.model} >= set(self.engine_parts):
            raise ValueError('"engine_parts" has a part that has no model')
        if self.matched.reference not in self.matched.model:
            raise ValueError('"matched.reference" is none of the models')
        if not (self.matched.tolerance or self.matched.scores):
            raise ValueError('"matched.tolerance" is empty')
        if any(ms <= 0 for ms in [ms for times in (self.latency_ms, *self.named_ms.values()) for ms in times.values()]):
            raise ValueError('"latency_ms" has a time that is not above 0')
        check_target(self.target)

    @property
    def format(self) -> int:
        return int(self.document.get("format", FORMAT))

    @property
    def lineage(self) -> str:
        """The same for pins of which each was held to the one before."""
        return self.first_seal or _seal(to_plain(self, self.format))[:16]

    @property
    def engine_digest(self) -> str:
        return hashlib.sha256(" ".join(blob.file for blob in self.engine).encode()).hexdigest()[:16]

    @property
    def target(self) -> str:
        return self.matched.platform.target

    @property
    def exported(self) -> dict[str, Blob]:
        """The engine's files, by their names in an export."""
        names = exported_names([blob.file for blob in self.engine], self.engine_names, self.engine_parts)
        return dict(zip(names, self.engine, strict=True))

    def of_part(self, part: str) -> Pin:
        """For the part's own folder in an export."""
        blobs, names = self._files_of(part)
        reference = next(name for name in self.matched.model if name.partition(":")[0] == part)
        matched = replace(self.matched, reference=reference)
        return replace(self, matched=matched, engine=blobs, engine_names=names, engine_parts=[], document={})

    def _files_of(self, part: str) -> tuple[list[Blob], list[str]]:
        if not part:
            return self.engine, self.engine_names
        places, names = by_part(len(self.engine), self.engine_names, self.engine_parts)[part]
        return [self.engine[at] for at in places], names

    @property
    def built_route(self) -> str | None:
        """None if the user built the engine."""
        return None if self.matched.supplied else self.route

    @property
    def blobs(self) -> list[tuple[str, Blob]]:
        """Each file with the name of its folder: the engine's, then the references."""
        return [*((ENGINES, blob) for blob in self.engine), (REFERENCES, self.references)]


def encode(pin: Pin) -> bytes:
    document = {**overlaid(pin.document, to_plain(pin, pin.format)), "format": pin.format}
    if pin.format > 1:
        document["seal"] = _seal(document)
    text = json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False)
    # A shape reads better on one line. No string can match, since JSON escapes the newlines in strings.
    text = re.sub(r"\[\n[\d,\s]+\]", lambda found: json.dumps(json.loads(found[0])), text)
    return (text + "\n").encode(errors="backslashreplace")


def decode(content: bytes, name: str) -> Pin:
    """Read a pin, or raise a Problem that says what is wrong with it."""
    pin = documents.decode(lambda data: replace(from_plain(Pin, data), document=data), FORMAT, content, name)
    unknown = next(unknown_keys(pin.document["matched"], to_plain(pin.matched), "matched"), None)
    if unknown and pin.format > 1:
        raise Problem(
            f"{name} has {unknown[:80]!r}, which this pytest-gpt does not know and so cannot check",
            "Upgrade pytest-gpt. The pin was left as it is.",
            verdict=Verdict.BROKEN_PIN,
        )
    if (pin.format > 1 or "seal" in pin.document) and pin.document.get("seal") != _seal(pin.document):
        raise Problem(
            f"{name} is not whole: its parts do not match its seal, as after an edit or a merge of two branches' lines",
            "Take one side's file whole, with git checkout BRANCH -- FILE, and update. Or delete it and pin again.",
            "To have git refuse such merges, run:  pytest-gpt doctor",
            verdict=Verdict.BROKEN_PIN,
        )
    return pin


def _seal(document: dict[str, Any]) -> str:
    """Of what is stored, so that a later release's new fields do not break it. A tool may rewrite 50.0 as 50."""
    keys = [*_SEALED, *(key for key in _SEALED_IF_THERE if key in document)]
    parts = json.loads(json.dumps([document.get(key) for key in keys]), parse_int=float)
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def load(path: Path, name: str) -> Pin:
    return decode(documents.content_of(path, name), name)


def check_target(target: str) -> None:
    """A target becomes a part of a file's name."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,120}", target):
        raise ValueError(f"{target[:80]!r} is not the name of a target")
