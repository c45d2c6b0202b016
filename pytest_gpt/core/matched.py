"""The matched set that a pin holds, and how today's differs from it."""

from __future__ import annotations

import platform
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from pytest_gpt.core.problem import counted, listing
from pytest_gpt.core.schema import FORMAT_2

KEYWORDS = ("model", "data", "holdout", "tolerance", "latency", "routes", "search", "groups", "shapes")
PLATFORM_PARTS = ("runtime", "driver", "device")
DETERMINISM = (None, "repeat", "batch")
"""Each asks for all that the one before does."""

_ROUNDING = 0.01


@dataclass(frozen=True)
class Platform:
    """Where an engine runs. `target` names the pin; the rest can change under it."""

    backend: str
    target: str
    runtime: str
    device: str
    driver: str = ""


def cpu_architecture() -> str:
    """As the targets of pins spell it."""
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@dataclass(frozen=True)
class Source:
    """A model or a set of samples, known by its content. `name` is only there for the reader."""

    name: str
    sha256: str
    count: int = 1
    identity: str = field(default="", metadata=FORMAT_2)
    """A digest without what `sha256` has by accident: the order of samples, or what earlier calls left in a module."""

    def same_as(self, other: Source) -> bool:
        return self.identity == other.identity if self.identity and other.identity else self.sha256 == other.sha256


@dataclass(frozen=True)
class RuleSpec:
    """A rule as a pin stores it. A function appears as `name()`, and in format 1 as `name@digest`."""

    metric: str
    threshold: float
    outputs: list[str]
    atol: float | None = None
    rtol: float | None = None
    on: str | None = None
    k: int | None = None
    scores: str | None = None
    probes: str | None = field(default=None, metadata=FORMAT_2)
    """For a rule with a function: its losses on fixed perturbations of the references."""

    def __str__(self) -> str:
        closeness = f" (atol {self.atol:g}, rtol {self.rtol or 0:g})" if self.atol is not None else ""
        closeness += f" (k {self.k})" if self.k else f" (into {self.scores})" if self.scores else ""
        return f"{self.metric} < {self.threshold:g}{closeness} on {self.on or listing(self.outputs)}"

    def is_as_strict_as(self, other: RuleSpec) -> bool:
        """Whether passing this rule implies passing `other`, on the outputs that they share."""
        mine = (self.threshold, self.atol or 0, self.rtol or 0)
        theirs = (other.threshold, other.atol or 0, other.rtol or 0)
        limits_hold = all(a <= b for a, b in zip(mine, theirs, strict=True))
        return self._kind() == other._kind() and limits_hold and not self._falls_short_of(other)

    def is_equal_to(self, other: RuleSpec) -> bool:
        return self.outputs == other.outputs and self.is_as_strict_as(other) and other.is_as_strict_as(self)

    @property
    def has_function(self) -> bool:
        return "()" in self._kind()

    def unprobed(self) -> RuleSpec:
        """For a comparison in which nothing is known of what its functions do."""
        metric, on, scores = (text and re.sub(r"@[0-9a-f]{12}$", "()", text) for text in self._functions())
        return replace(self, metric=metric or "", on=on, scores=scores, probes=None)

    def _functions(self) -> tuple[str | None, ...]:
        return self.metric, self.on, self.scores

    def _kind(self) -> tuple[object, ...]:
        """A function's name is only there for the reader."""
        return self.k, *("()" if text and text.endswith("()") else text for text in self._functions())

    def _falls_short_of(self, other: RuleSpec) -> bool:
        """By more than another machine's rounding. NaN, for a function that does not repeat, falls short of nothing."""
        if self.probes is None or other.probes is None:
            return False
        mine, theirs = (map(float, spec.probes.split()) for spec in (self, other) if spec.probes)
        return any(a < b * (1 - _ROUNDING) - _ROUNDING * other.threshold for a, b in zip(mine, theirs, strict=False))


@dataclass(frozen=True)
class LatencySpec:
    max_regression: float
    budget_ms: float | None
    percentile: float

    def __str__(self) -> str:
        budget = f" within {self.budget_ms:g} ms" if self.budget_ms else ""
        tail = f", p{self.percentile:g}" if budget or self.percentile != 50 else ""
        return f"max_regression {self.max_regression:g}{tail}{budget}"


@dataclass(frozen=True)
class Footprint:
    """Megabytes, of 10**6 bytes: the limits that a guard declares, or what an engine takes."""

    engine_mb: float | None = None
    memory_mb: float | None = None

    def over(self, limits: Footprint) -> list[str]:
        pairs = {"the engine has": (self.engine_mb, limits.engine_mb), "it runs in": (self.memory_mb, limits.memory_mb)}
        return [
            f"{what} {mb:.4g} MB, limit {most:g} MB" for what, (mb, most) in pairs.items() if most and (mb or 0) > most
        ]

    def __str__(self) -> str:
        parts = {"engine": self.engine_mb, "memory": self.memory_mb}
        return ", ".join(f"{what} {mb:.4g} MB" for what, mb in parts.items() if mb is not None) or "none"


@dataclass(frozen=True)
class Span:
    """The shapes that one input takes."""

    min: list[int]
    opt: list[int]
    max: list[int]

    def covers(self, low: Collection[int], high: Collection[int]) -> bool:
        return len(low) == len(self.min) and all(
            least <= a and b <= most for least, a, b, most in zip(self.min, low, high, self.max, strict=False)
        )

    def __str__(self) -> str:
        return "/".join("x".join(map(str, shape)) or "scalar" for shape in (self.min, self.opt, self.max))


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
    footprint: Footprint = Footprint()
    """The budgets for size and memory. `trt_stale_on` counts them with that for latency."""
    supplied: bool = field(default=False, metadata=FORMAT_2)
    """Whether the user builds the engine. `trt_stale_on` counts it with the routes."""
    determinism: str | None = field(default=None, metadata=FORMAT_2)
    """`trt_stale_on` counts it with the tolerance."""
    probed: list[str] = field(default_factory=list, metadata=FORMAT_2)
    """The keys of the samples that the rules' `probes` are of."""

    def __post_init__(self) -> None:
        if self.determinism not in DETERMINISM:
            raise ValueError(f'"determinism" cannot be {self.determinism!r}')
        for rule in self.tolerance:
            if rule.probes is not None and not list(map(float, rule.probes.split())):
                raise ValueError('"probes" is empty')

    def unprobed(self) -> MatchedSet:
        return replace(self, tolerance=[rule.unprobed() for rule in self.tolerance], probed=[])


def changes(old: MatchedSet, new: MatchedSet) -> dict[str, str]:
    """For each part that differs, by its name in `trt_stale_on`, the difference in words."""
    found = {
        "model": ", ".join(_model_changes(old, new)),
        "data": _sample_change("data", old.data, new.data),
        "holdout": _sample_change("holdout", old.holdout, new.holdout),
    }
    if not (_each_is_among(old, new) and _each_is_among(new, old)):
        found["tolerance"] = f"tolerance {_rules(old)} -> {_rules(new)}"
        if _rules(old) == _rules(new):
            found["tolerance"] = f"tolerance {_rules(new)} gives other losses"
    if old.determinism != new.determinism:
        levels = f"determinism {old.determinism or 'none'} -> {new.determinism or 'none'}"
        found["tolerance"] = "; ".join(filter(None, [found.get("tolerance"), levels]))
    for part in ("latency", "routes", "search"):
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
                found.append(f"the tolerance was {rule}, and is now {_rules(new)}")
    if DETERMINISM.index(new.determinism) < DETERMINISM.index(old.determinism):
        found.append(f"determinism was {old.determinism}, and is now {new.determinism or 'gone'}")
    before, after = old.latency, new.latency
    if after.max_regression > before.max_regression:
        found.append(f"max_regression grew from {before.max_regression:g} to {after.max_regression:g}")
    if before.budget_ms is not None:
        if after.budget_ms is None:
            found.append(f"the budget of {before.budget_ms:g} ms is gone")
        elif after.budget_ms > before.budget_ms:
            found.append(f"budget_ms grew from {before.budget_ms:g} to {after.budget_ms:g}")
    if after.percentile < before.percentile and (before.budget_ms is not None or before.percentile > 50):
        found.append(f"the percentile fell from {before.percentile:g} to {after.percentile:g}")
    for name in ("engine_mb", "memory_mb"):
        was, now = getattr(old.footprint, name), getattr(new.footprint, name)
        if was is not None and (now is None or now > was):
            found.append(f"max_{name} was {was:g}, and is now {'gone' if now is None else format(now, 'g')}")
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
    return all(any(map(rule.is_equal_to, other.tolerance)) for rule in one.tolerance)


def _rules(matched: MatchedSet) -> str:
    return " and ".join(map(str, matched.tolerance))


def _model_changes(old: MatchedSet, new: MatchedSet) -> Iterator[str]:
    for name in {**old.model, **new.model}:
        label = "model" if name == "default" else f'model variant "{name}"'
        if name not in new.model or name not in old.model:
            yield f"{label} was {'added' if name in new.model else 'removed'}"
        elif not old.model[name].same_as(new.model[name]):
            yield f"{label} ({new.model[name].name})"
    if [plugin.sha256 for plugin in old.plugins] != [plugin.sha256 for plugin in new.plugins]:
        yield f"plugins ({listing([plugin.name for plugin in new.plugins]) or 'none'})"
    if old.reference != new.reference:
        yield f"model: the reference variant {old.reference} -> {new.reference}"


def _sample_change(part: str, old: Source | None, new: Source | None) -> str:
    if old is None or new is None:
        return "" if old is new else f"{part} was {'added' if new else 'removed'}"
    if old.same_as(new):
        return ""
    return f"{part} ({new.name}" + (f", {old.count} -> {new.count} samples)" if old.count != new.count else ")")
