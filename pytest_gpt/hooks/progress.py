"""A sweep's progress on the terminal, past pytest's capture."""

from __future__ import annotations

import sys
import time
from contextlib import nullcontext

import pytest

from pytest_gpt.core.record import route_label
from pytest_gpt.core.text import printable
from pytest_gpt.guard.progress import Position
from pytest_gpt.report import figures

_QUIET_SECONDS = 5
_SHORT_SWEEP = 64


class TerminalProgress:
    """Writes to standard error, which an xdist worker shares with its controller."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._last: float | None = None

    def route(self, position: Position) -> None:
        recent = self._last is not None and time.monotonic() - self._last < _QUIET_SECONDS
        if position.total == 1 or (recent and (position.total or position.number) > _SHORT_SWEEP):
            return
        parts = [f"route {position.number}" + (f" of {position.total}" if position.total else "")]
        if position.seconds_left is not None:
            parts.append(f"about {figures.duration(position.seconds_left)} left")
        if position.best is not None:
            parts.append(f"best so far {figures.speedup(position.speedup)}: {route_label(position.best)}")
        self.say(", ".join(parts))

    def say(self, text: str) -> None:
        config = self._item.config
        if config.get_verbosity() < -1:
            return
        capture = config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            # The first line leaves the one on which pytest writes its dots.
            sys.stderr.write("\n" * (self._last is None) + printable(f"{self._item.name}: {text}") + "\n")
            sys.stderr.flush()
        self._last = time.monotonic()
