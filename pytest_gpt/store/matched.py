"""The matched set that a pin holds, and how today's differs from it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from pytest_gpt.core.arrays import Span
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.problem import counted, listing
from pytest_gpt.core.schema import UNLESS_EMPTY, one_of_each
from pytest_gpt.core.verdicts import PLATFORM_PARTS
from pytest_gpt.limits import kinds
from pytest_gpt.limits.accuracy.limit import AccuracyLimit
from pytest_gpt.limits.limit import Changed, Limit
from pytest_gpt.store.assets import check_names
from pytest_gpt.store.blob import Blob

L = TypeVar("L", bound=Limit)


@dataclass(frozen=True)
class Source:
    """A model or a set of samples, known by its content. `name` is only there for the reader."""

    name: str
    sha256: str
    count: int = 1
    identity: str = ""
    """A digest without what `sha256` has by accident: the order of samples, or what earlier calls left in a module."""
    rows: str = field(default="", metadata=UNLESS_EMPTY)
    """For a table, a digest of its rows, however they are batched. `count` is then of those."""

    @property
    def noun(self) -> str:
        return "row" if self.rows else "sample"

    def same_as(self, other: Source) -> bool:
        if self.identity and other.identity:
            return self.identity == other.identity
        return self.sha256 == other.sha256


@dataclass(frozen=True)
class MatchedSet:
    model: dict[str, Source]
    """By variant. A lone model has the name `default`."""
    reference: str
    """The variant that gives the references."""
    data: Source
    holdout: Source | None
    limits: list[Limit] = field(metadata=one_of_each(kinds.KINDS))
    routes: str
    search: str
    groups: dict[str, list[str]]
    shapes: dict[str, Span]
    platform: Platform
    plugins: list[Source] = field(default_factory=list)
    """A runtime's plugin libraries, which count as part of the model."""
    supplied: bool = False
    """Whether the user builds the engine. `trt_stale_on` counts it with the routes."""
    run: str = field(default="", metadata=UNLESS_EMPTY)
    """The name of the user's loop, for the reader. The loop is known by what it returns, and by its calls."""
    parts: list[str] = field(default_factory=list, metadata=UNLESS_EMPTY)
    """With these, `model` is by part, and `routes`, `groups` and `shapes` have the part before each name."""
    witnesses: list[str] = field(default_factory=list, metadata=UNLESS_EMPTY)
    """The keys of the few samples on which every check tries `run` with the source models."""
    assets: dict[str, Blob] = field(default_factory=dict, metadata=UNLESS_EMPTY)
    """By their paths in the folder of assets. They count as part of the model."""

    def __post_init__(self) -> None:
        check_names(self.assets)

    def limit(self, kind: type[L]) -> L:
        return next(limit for limit in self.limits if isinstance(limit, kind))

    def with_limit(self, new: Limit) -> MatchedSet:
        """With `new` in place of the limit of its kind."""
        return replace(self, limits=[new if type(limit) is type(new) else limit for limit in self.limits])

    @property
    def accuracy(self) -> AccuracyLimit:
        return self.limit(AccuracyLimit)

    def unprobed(self) -> MatchedSet:
        return self.with_limit(self.accuracy.unprobed())


def changes(old: MatchedSet, new: MatchedSet) -> dict[str, Changed]:
    """For each part that differs, by its word in `trt_stale_on`, the difference in words."""
    found = {}
    of_models = list(_model_changes(old, new))
    if of_models:
        found["model"] = Changed(", ".join(one.text for one in of_models), of_models[-1].needs_verb)
    for name, before, after in (("data", old.data, new.data), ("holdout", old.holdout, new.holdout)):
        change = _sample_change(name, before, after)
        if change:
            found[name] = change
    found |= kinds.changes(old.limits, new.limits)
    for name, was, now in (("routes", old.routes, new.routes), ("search", old.search, new.search)):
        if was != now:
            found[name] = Changed(f"{name} {was or 'none'} -> {now or 'none'}")
    if old.supplied != new.supplied:
        found["routes"] = _added_or_removed("engine=", new.supplied)
    if old.groups != new.groups:
        found["groups"] = _entry_changes("groups", old.groups, new.groups)
    if old.shapes != new.shapes:
        found["shapes"] = _entry_changes("shapes", old.shapes, new.shapes)
    for name in PLATFORM_PARTS:
        was, now = getattr(old.platform, name), getattr(new.platform, name)
        if was != now:
            found[name] = Changed(f"{name} {was} -> {now}")
    return found


def weakenings(old: MatchedSet, new: MatchedSet, gone: Mapping[str, int]) -> list[str]:
    """Every way in which `new` is not plainly as strict. `gone` counts the pinned samples missing from each set."""
    found = kinds.weakenings(old.limits, new.limits)
    for name, count in gone.items():
        if count and getattr(new, name) is None:
            found.append(f"the {name} is gone")
        elif count:
            found.append(f"{counted(count, f'pinned {getattr(old, name).noun}')} changed or left the {name}")
    for name, span in old.shapes.items():
        if name in new.shapes and not new.shapes[name].covers(span.min, span.max):
            found.append(f'the shapes of "{name}" narrowed from {span} to {new.shapes[name]}')
    return found


def same_subject(one: MatchedSet, other: MatchedSet) -> bool:
    """Whether both guard the same model on the same data and target, whatever their files are called."""
    return one.platform.target == other.platform.target and all(likeness(one, other))


def likeness(one: MatchedSet, other: MatchedSet) -> tuple[bool, bool]:
    """Whether they have the same model, and the same data."""
    has_same_rows = bool(one.data.rows) and one.data.rows == other.data.rows
    return one.model[one.reference].same_as(other.model[other.reference]), has_same_rows or one.data.same_as(other.data)


def _added_or_removed(what: str, is_there: bool) -> Changed:
    return Changed(f"{what} was {'added' if is_there else 'removed'}")


def _model_changes(old: MatchedSet, new: MatchedSet) -> Iterator[Changed]:
    kind = "part" if old.parts or new.parts else "variant"
    for name in {**old.model, **new.model}:
        label = "model" if name == "default" else f'model {kind} "{name}"'
        if name not in new.model or name not in old.model:
            yield _added_or_removed(label, name in new.model)
        elif not old.model[name].same_as(new.model[name]):
            yield Changed(f"{label} ({new.model[name].name})", needs_verb=True)
    if [plugin.sha256 for plugin in old.plugins] != [plugin.sha256 for plugin in new.plugins]:
        names = listing([plugin.name for plugin in new.plugins])
        yield Changed(f"plugins ({names or 'none'})", needs_verb=True)
    assets = [name for name in {**old.assets, **new.assets} if old.assets.get(name) != new.assets.get(name)]
    if assets:
        yield Changed(f"assets ({listing(assets)})", needs_verb=True)
    if bool(old.run) != bool(new.run):
        yield _added_or_removed("run=", bool(new.run))
    if old.reference != new.reference:
        yield Changed(f"model: the reference variant {old.reference} -> {new.reference}")


def _sample_change(name: str, old: Source | None, new: Source | None) -> Changed | None:
    if old is None and new is None:
        return None
    if old is None or new is None:
        return _added_or_removed(name, new is not None)
    if old.same_as(new):
        return None
    if old.count == new.count:
        return Changed(f"{name} ({new.name})", needs_verb=True)
    return Changed(f"{name} ({new.name}, {old.count} -> {new.count} {new.noun}s)", needs_verb=True)


def _entry_changes(keyword: str, before: Mapping[str, object], after: Mapping[str, object]) -> Changed:
    names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    entries = [f"{name}: {before.get(name, 'none')} -> {after.get(name, 'none')}" for name in names]
    return Changed(f"{keyword} {listing(entries)}")
