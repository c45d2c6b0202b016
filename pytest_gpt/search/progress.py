"""What a sweep tells its user while it runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Position:
    """A sweep that is about to build route `number` of `total`. The automatic search knows no total."""

    number: int
    total: int | None
    best: str | None
    """The best route so far, less the knobs that are at their baseline."""
    speedup: float | None
    seconds_left: float | None


class Progress(Protocol):
    def route(self, position: Position) -> None: ...

    def say(self, text: str) -> None: ...
