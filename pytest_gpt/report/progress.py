"""A sweep's progress as lines of text."""

from __future__ import annotations

import time
from collections.abc import Callable

from pytest_gpt.core.routes import route_label
from pytest_gpt.core.text import one_line
from pytest_gpt.report import figures
from pytest_gpt.search.progress import Position

_QUIET_SECONDS = 5
_SHORT_SWEEP = 64
"""A sweep of more routes gets a line only every _QUIET_SECONDS."""


class ProgressLines:
    def __init__(self, name: str, write: Callable[[str], None]) -> None:
        self._name = name
        self._write = write
        self._last: float | None = None

    def route(self, position: Position) -> None:
        recent = self._last is not None and time.monotonic() - self._last < _QUIET_SECONDS
        is_long = (position.total or position.number) > _SHORT_SWEEP
        if position.total == 1 or (is_long and recent):
            return
        place = f"route {position.number}"
        if position.total:
            place += f" of {position.total}"
        parts = [place]
        if position.seconds_left is not None:
            parts.append(f"about {figures.duration(position.seconds_left)} left")
        if position.best is not None:
            parts.append(f"best so far {figures.speedup(position.speedup)}: {route_label(position.best)}")
        self.say(", ".join(parts))

    def say(self, text: str) -> None:
        self._write(one_line(f"{self._name}: {text}"))
        self._last = time.monotonic()
