"""The matched set that a pin holds, and how today's differs from it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pytest_gpt.core.arrays import Span
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.problem import counted, listing
from pytest_gpt.core.schema import UNLESS_EMPTY
from pytest_gpt.core.specs import Footprint, LatencySpec, ThroughputSpec
from pytest_gpt.limits.accuracy.score import ScoreSpec
from pytest_gpt.limits.accuracy.tolerance import RuleSpec

KEYWORDS = ("model", "data", "holdout", "tolerance", "latency", "routes", "search", "groups", "shapes")
PLATFORM_PARTS = ("runtime", "driver", "device")
DETERMINISM = (None, "repeat", "batch")
"""Each asks for all that the one before does."""


@dataclass(frozen=True)
class Source:
    """A model or a set of samples, known by its content. `name` is only there for the reader."""

    name: str
    sha256: str
    count: int = 1
    identity: str = ""
    """A digest without what `sha256` has by accident: the order of samples, or what earlier calls left in a module."""

    def same_as(self, other: Source) -> bool:
        return self.identity == other.identity if self.identity and other.identity else self.sha256 == other.sha256


@dataclass(frozen=True)
class MatchedSet:
    model: dict[str, Source]
    """By variant. A lone model has the name `default`."""
    reference: str
    """The variant that gives the references."""
    data: Source
    holdout: Source | None
    tolerance: list[RuleSpec]
    latency: LatencySpec
    routes: str
    search: str
    groups: dict[str, list[str]]
    shapes: dict[str, Span]
    platform: Platform
    plugins: list[Source] = field(default_factory=list)
    """A runtime's plugin libraries, which count as part of the model."""
    footprint: Footprint = field(default_factory=Footprint)
    """The budgets for size and memory. `trt_stale_on` counts them with that for latency."""
    supplied: bool = False
    """Whether the user builds the engine. `trt_stale_on` counts it with the routes."""
    determinism: str | None = None
    """`trt_stale_on` counts it with the tolerance."""
    probed: list[str] = field(default_factory=list)
    """The keys of the samples that the rules' `probes` are of."""
    scores: list[ScoreSpec] = field(default_factory=list, metadata=UNLESS_EMPTY)
    """`trt_stale_on` counts them with the tolerance."""
    latencies: list[LatencySpec] = field(default_factory=list, metadata=UNLESS_EMPTY)
    """Those beside `latency`, each with a name."""
    throughput: ThroughputSpec | None = field(default=None, metadata=UNLESS_EMPTY)
    run: str = field(default="", metadata=UNLESS_EMPTY)
    """The name of the user's loop, for the reader. The loop is known by what it returns."""
    parts: list[str] = field(default_factory=list, metadata=UNLESS_EMPTY)
    """With these, `model` is by part, and `routes`, `groups` and `shapes` have the part before each name."""
    witnesses: list[str] = field(default_factory=list, metadata=UNLESS_EMPTY)
    """The keys of the few samples on which every check tries `run` with the source models."""

    def __post_init__(self) -> None:
        if self.determinism not in DETERMINISM:
            raise ValueError(f'"determinism" cannot be {self.determinism!r}')
        for rule in self.tolerance:
            if rule.probes is not None and not list(map(float, rule.probes.split())):
                raise ValueError('"probes" is empty')

    def unprobed(self) -> MatchedSet:
        scores = [replace(score, probes="") for score in self.scores]
        return replace(self, tolerance=[rule.unprobed() for rule in self.tolerance], probed=[], scores=scores)

    @property
    def accuracy(self) -> str:
        return " and ".join(map(str, (*self.tolerance, *self.scores)))

    @property
    def speed(self) -> str:
        return "; ".join(map(str, filter(None, [self.latency, *self.latencies, self.throughput])))


def changes(old: MatchedSet, new: MatchedSet) -> dict[str, str]:
    """For each part that differs, by its name in `trt_stale_on`, the difference in words."""
    found = {
        "model": ", ".join(_model_changes(old, new)),
        "data": _sample_change("data", old.data, new.data),
        "holdout": _sample_change("holdout", old.holdout, new.holdout),
    }
    if not (_each_is_among(old, new) and _each_is_among(new, old)):
        found["tolerance"] = f"tolerance {old.accuracy} -> {new.accuracy}"
        if old.accuracy == new.accuracy:
            found["tolerance"] = f"tolerance {new.accuracy} gives other losses"
    if old.determinism != new.determinism:
        levels = f"determinism {old.determinism or 'none'} -> {new.determinism or 'none'}"
        found["tolerance"] = "; ".join(filter(None, [found.get("tolerance"), levels]))
    if old.speed != new.speed:
        found["latency"] = f"latency {old.speed} -> {new.speed}"
    elif not all(was.covers(now) and now.covers(was) for was, now in zip(old.latencies, new.latencies, strict=True)):
        found["latency"] = "latency (when= selects other calls)"
    for part in ("routes", "search"):
        if getattr(old, part) != getattr(new, part):
            found[part] = f"{part} {getattr(old, part) or 'none'} -> {getattr(new, part) or 'none'}"
    if old.supplied != new.supplied:
        found["routes"] = f"engine= was {'added' if new.supplied else 'removed'}"
    if old.footprint != new.footprint:
        budgets = f"budgets {old.footprint} -> {new.footprint}"
        found["latency"] = "; ".join(filter(None, [found.get("latency"), budgets]))
    for part in ("groups", "shapes"):
        before, after = getattr(old, part), getattr(new, part)
        names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
        if names:
            found[part] = f"{part} " + listing(
                [f"{n}: {before.get(n, 'none')} -> {after.get(n, 'none')}" for n in names]
            )
    for part in PLATFORM_PARTS:
        before, after = getattr(old.platform, part), getattr(new.platform, part)
        if before != after:
            found[part] = f"{part} {before} -> {after}"
    return {part: text for part, text in found.items() if text}


def weakenings(old: MatchedSet, new: MatchedSet, gone: dict[str, int]) -> list[str]:
    """Every way in which `new` is not plainly as strict. `gone` counts the pinned samples missing from each set."""
    found = []
    for rule in old.tolerance:
        covering = [other for other in new.tolerance if other.is_as_strict_as(rule)]
        if not set(rule.outputs) <= {name for other in covering for name in other.outputs}:
            if any(str(rule) == str(other) for other in new.tolerance):
                found.append(f"the tolerance {rule} gives lower losses than it did for the same errors")
            else:
                found.append(f"the tolerance was {rule}, and is now {new.accuracy}")
    if DETERMINISM.index(new.determinism) < DETERMINISM.index(old.determinism):
        found.append(f"determinism was {old.determinism}, and is now {new.determinism or 'gone'}")
    for score in old.scores:
        if not any(other.is_as_strict_as(score) for other in new.scores):
            same_text = any(str(score) == str(other) for other in new.scores)
            found.append(
                f"the score {score} drops less than it did for the same errors"
                if same_text
                else f"the score was {score}, and is now {' and '.join(map(str, new.scores)) or 'gone'}"
            )
    found += _weaker_latencies(old, new)
    found += old.throughput.weakened_in(new.throughput) if old.throughput else []
    found += old.footprint.weakened_in(new.footprint)
    for part, count in gone.items():
        if count and getattr(new, part) is None:
            found.append(f"the {part} is gone")
        elif count:
            found.append(f"{counted(count, 'pinned sample')} changed or left the {part}")
    for name, span in old.shapes.items():
        if name in new.shapes and not new.shapes[name].covers(span.min, span.max):
            found.append(f'the shapes of "{name}" narrowed from {span} to {new.shapes[name]}')
    return found


def _each_is_among(one: MatchedSet, other: MatchedSet) -> bool:
    rules = all(any(map(rule.is_equal_to, other.tolerance)) for rule in one.tolerance)
    return rules and all(any(map(score.is_equal_to, other.scores)) for score in one.scores)


def _weaker_latencies(old: MatchedSet, new: MatchedSet) -> Iterator[str]:
    for was in (old.latency, *old.latencies):
        covering = [now for now in (new.latency, *new.latencies) if now.covers(was)]
        if any(not now.weaker_than(was) for now in covering):
            continue
        if namesakes := [now for now in covering if now.name == was.name]:
            yield from (f"{was.name}: {text}" if was.name else text for text in namesakes[0].weaker_than(was))
        elif any(now.name == was.name for now in new.latencies):
            yield f'the latency "{was.name}" no longer selects all the calls that it did'
        else:
            yield f"the latency {was} is gone"


def _model_changes(old: MatchedSet, new: MatchedSet) -> Iterator[str]:
    for name in {**old.model, **new.model}:
        label = "model" if name == "default" else f'model {"part" if old.parts or new.parts else "variant"} "{name}"'
        if name not in new.model or name not in old.model:
            yield f"{label} was {'added' if name in new.model else 'removed'}"
        elif not old.model[name].same_as(new.model[name]):
            yield f"{label} ({new.model[name].name})"
    if [plugin.sha256 for plugin in old.plugins] != [plugin.sha256 for plugin in new.plugins]:
        yield f"plugins ({listing([plugin.name for plugin in new.plugins]) or 'none'})"
    if bool(old.run) != bool(new.run):
        yield f"run= was {'added' if new.run else 'removed'}"
    if old.reference != new.reference:
        yield f"model: the reference variant {old.reference} -> {new.reference}"


def _sample_change(part: str, old: Source | None, new: Source | None) -> str:
    if old is None or new is None:
        return "" if old is new else f"{part} was {'added' if new else 'removed'}"
    if old.same_as(new):
        return ""
    return f"{part} ({new.name}" + (f", {old.count} -> {new.count} samples)" if old.count != new.count else ")")
