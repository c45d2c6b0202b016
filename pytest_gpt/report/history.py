"""How a pin changed over the commits."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_gpt.core.race import Ratio


@dataclass(frozen=True, kw_only=True)
class Change:
    """One commit's change to a pin. A figure is None where the pin was deleted, or cannot be read."""

    commit: str | None
    """None for the work tree."""
    date: str = ""
    subject: str = ""
    file: str
    status: str
    renamed_from: str | None = None
    changes: list[str] = field(default_factory=list)
    weaker: list[str] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)
    route: str | None = None
    loss: float | None = None
    threshold: float | None = None
    """Where the guard has one limit only, so that `loss` is under that."""
    speedup: float | None = None
    race: Ratio | None = None
    """The engine's time over that of the pin before it, at the worst shape."""
    relative_speed: float | None = None
    """Over the engine of `since`, as a product of races."""
    since: str | None = None

    @property
    def label(self) -> str:
        return short(self.commit)


@dataclass(frozen=True)
class History:
    title: str
    entries: list[Change]
    """Newest first."""
    uncommitted: Change | None
    gaps: list[str]
    """Why it may not be whole."""

    @property
    def changes(self) -> list[Change]:
        return [*filter(None, [self.uncommitted]), *self.entries]


def short(commit: str | None) -> str:
    return commit[:7] if commit else "work tree"
