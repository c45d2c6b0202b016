"""How a pin changed over the commits."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_gpt.core.race import Ratio
from pytest_gpt.limits.figures import Versus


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
    """The limit on `loss`, if the guard has one tolerance only."""
    served_ms: float | None = None
    versus: Versus | None = None
    speedup: float | None = None
    race: Ratio | None = None
    """The engine's time over that of the pin before it, at the worst shape."""
    relative_speed: float | None = None
    """Its speed over that of the engine in the commit `since`, as a product of the races between them."""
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
    """The reasons why entries may be missing."""

    @property
    def changes(self) -> list[Change]:
        """The entries, after the work tree's change if it has one."""
        if self.uncommitted is None:
            return list(self.entries)
        return [self.uncommitted, *self.entries]


def short(commit: str | None) -> str:
    if not commit:
        return "work tree"
    return commit[:7]
