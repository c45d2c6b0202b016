"""A pin: an engine, all that it was checked against, and what was measured. `pin_json.py` reads and writes it."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_gpt.core.creep import Creep, Drift
from pytest_gpt.core.engine import MOST_FILES, Engine, check_names
from pytest_gpt.core.race import Ratio
from pytest_gpt.core.routes import PART_NAME, BadRoute, Route
from pytest_gpt.core.schema import UNLESS_EMPTY
from pytest_gpt.core.trials import LayerLosses, Trial
from pytest_gpt.limits.accuracy.findings import ScoreResult
from pytest_gpt.limits.figures import Versus
from pytest_gpt.store.blob import Blob
from pytest_gpt.store.matched import MatchedSet
from pytest_gpt.store.names import check_target

ENGINES, REFERENCES, ASSETS = "engines", "references", "assets"
"""The folders beside the pins, and in a store. An export has `ASSETS` too."""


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
    state: list[str] = field(default_factory=list, metadata=UNLESS_EMPTY)
    """The outputs that `run` only hands back to an engine."""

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
    engine_names: list[str] = field(default_factory=list)
    """What each file of `engine` is called. Empty if they need no names but their hashes."""
    spread: float | None = None
    """How far the engine's outputs varied from call to call, if at all."""
    drift: Drift = field(default_factory=Drift)
    first_seal: str = ""
    """Of the earliest pin that this one follows by updates alone. Empty if that is itself."""
    engine_parts: list[str] = field(default_factory=list, metadata=UNLESS_EMPTY)
    """The part that each file of `engine` belongs to."""
    most_calls: int = field(default=0, metadata=UNLESS_EMPTY)
    """The most calls that `run` made of the source models for one sample."""
    engine_calls: str = field(default="", metadata=UNLESS_EMPTY)
    """A digest of the calls that `run` made of this engine. While they stay, a plain check needs no source pass."""
    scores: list[ScoreResult] = field(default_factory=list, metadata=UNLESS_EMPTY)
    named_ms: dict[str, dict[str, float]] = field(default_factory=dict, metadata=UNLESS_EMPTY)
    """As `latency_ms`, for each further thing that is timed, by its name."""
    served_ms: float | None = field(default=None, metadata=UNLESS_EMPTY)
    """The wall time of one sample through the code that `load()` runs."""
    versus: Versus | None = field(default=None, metadata=UNLESS_EMPTY)
    joined_rows: int | None = field(default=None, metadata=UNLESS_EMPTY)
    """As `Figures.joined_rows`. It says that a server may join requests along the first axis."""
    race: PinRace | None = field(default=None, metadata=UNLESS_EMPTY)
    layer_losses: LayerLosses | None = field(default=None, metadata=UNLESS_EMPTY)
    document: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    """The JSON that it was read from. Empty for a new pin, and for any copy that `replace` makes."""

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
        if len({part.casefold() for part in self.engine_parts}) < len(set(self.engine_parts)):
            raise ValueError("the names of two parts differ only in letter case")
        for own in self.engine_in(Path()).split().values():
            check_names(own.names)
        if not {name.partition(":")[0] for name in self.matched.model} >= set(self.engine_parts):
            raise ValueError('"engine_parts" has a part that has no model')
        if self.matched.reference not in self.matched.model:
            raise ValueError('"matched.reference" is none of the models')
        if any(ms <= 0 for ms in [ms for times in (self.latency_ms, *self.named_ms.values()) for ms in times.values()]):
            raise ValueError('"latency_ms" has a time that is not above 0')
        check_target(self.target)

    def stored_as(self, document: dict[str, Any]) -> Pin:
        pin = replace(self)
        object.__setattr__(pin, "document", document)
        return pin

    def renamed(self, test: str) -> Pin:
        return self._patched(test=test)

    def placed(self, in_store: bool) -> Pin:
        return self._patched(in_store=in_store)

    def _patched(self, **keys: Any) -> Pin:
        """Change keys that no seal covers, and leave the rest of the stored JSON as it is."""
        pin = replace(self, **keys)
        return pin.stored_as({**self.document, **keys}) if self.document else pin

    def times(self, name: str) -> dict[str, float]:
        """The recorded median by shape: of all calls, or of what was timed under a name."""
        return self.named_ms.get(name, {}) if name else self.latency_ms

    @property
    def engine_digest(self) -> str:
        return hashlib.sha256(" ".join(blob.file for blob in self.engine).encode()).hexdigest()[:16]

    @property
    def models_digest(self) -> str:
        """The same for the exports of one model, or of one set of parts."""
        return " ".join(sorted(model.identity or model.sha256 for model in self.matched.model.values()))

    @property
    def target(self) -> str:
        return self.matched.platform.target

    @property
    def exported(self) -> dict[str, Blob]:
        """The engine's files, by their names in an export."""
        return dict(zip(self.engine_in(Path()).exported_names(), self.engine, strict=True))

    @property
    def exported_assets(self) -> dict[str, Blob]:
        """By their names in an export."""
        return {f"{ASSETS}/{name}": blob for name, blob in self.matched.assets.items()}

    def engine_in(self, folder: Path) -> Engine:
        """The pinned engine, if its files lie in this folder."""
        paths = [folder / blob.file for blob in self.engine]
        return replace(Engine.of(paths, self.engine_names, self.engine_parts), recipe=self.recipe)

    def of_part(self, part: str) -> Pin:
        """For the part's own folder in an export."""
        blobs = [blob for blob, owner in zip(self.engine, self.engine_parts, strict=True) if owner == part]
        names = self.engine_in(Path()).split()[part].names
        reference = next(name for name in self.matched.model if name.partition(":")[0] == part)
        matched = replace(self.matched, reference=reference)
        return replace(self, matched=matched, engine=blobs, engine_names=names, engine_parts=[])

    @property
    def built_route(self) -> Route | None:
        """None if the user built the engine, or if an edit has left no route to read."""
        if self.matched.supplied:
            return None
        try:
            return Route.parse(self.route)
        except BadRoute:
            return None

    @property
    def blobs(self) -> list[tuple[str, Blob]]:
        """Each file with the name of its folder: the engine's, the references, and the assets."""
        engine = [(ENGINES, blob) for blob in self.engine]
        assets = [(ASSETS, blob) for blob in self.matched.assets.values()]
        return [*engine, (REFERENCES, self.references), *assets]
