"""The modes of a run, as a table: where the candidate comes from, and whether it is pinned."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_gpt.core.verdicts import Origin

PINNED, REBUILT, SEARCHED = Origin.PINNED, Origin.REBUILT, Origin.SEARCHED


@dataclass(frozen=True)
class Mode:
    """An origin of None means that the guard fails. With `engine=`, the user's file stands in for any other."""

    name: str
    without_pin: Origin | None
    with_fresh_pin: Origin
    with_stale_pin: Origin | None
    pins: bool = False

    @property
    def races_versus(self) -> bool:
        """Whether a new engine is raced against what the team serves today. A check and a replay race only the pin."""
        return self.pins or self.with_fresh_pin is SEARCHED


CHECK = Mode("check", None, PINNED, None)
REPLAY = Mode("replay", None, REBUILT, REBUILT)
TUNE = Mode("tune", SEARCHED, SEARCHED, SEARCHED)
UPDATE = Mode("update", SEARCHED, PINNED, SEARCHED, pins=True)
UPDATE_BY_REPLAY = Mode("update", None, REBUILT, REBUILT, pins=True)
UPDATE_BY_SEARCH = Mode("update", SEARCHED, SEARCHED, SEARCHED, pins=True)
DRY_RUN = Mode("dry run", SEARCHED, SEARCHED, SEARCHED)
"""It ends once the routes are listed."""
