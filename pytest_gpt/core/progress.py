"""What long work tells its user while it runs."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

_WORTH_SHOWING = 2.0
"""In seconds."""


@dataclass(frozen=True)
class Position:
    stage: str
    share_done: float
    seconds_left: float | None
    is_whole: bool = True
    """Whether the share and the seconds are of the whole job, and not of this stage alone."""
    remark: str = ""
    deserves_a_line: bool = False
    """In a log, any other gets a line only now and then."""


class Progress:
    """This one shows nothing. `report/progress.py` has those that do."""

    def show(self, position: Position) -> None:
        """Each position replaces the one before."""

    def say(self, text: str) -> None:
        """A line that stays."""

    def end(self) -> None:
        """The work is over."""


def tracked(progress: Progress, stage: str, items: Iterable[T], total: int) -> Iterator[T]:
    """The items. Once they have taken a noticeable time, their progress shows."""
    start = time.monotonic()
    for done, item in enumerate(items):
        seconds = time.monotonic() - start
        if seconds > _WORTH_SHOWING and 0 < done < total:
            progress.show(Position(stage, done / total, seconds * (total - done) / done, is_whole=False))
        yield item
