"""Progress as a bar on a terminal, and as plain lines in a log."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable

from pytest_gpt.core.platform import in_ci
from pytest_gpt.core.progress import Position, Progress
from pytest_gpt.core.text import one_line
from pytest_gpt.report import figures

Write = Callable[[str], None]

_SECONDS_BETWEEN_LINES = 5
_SECONDS_BETWEEN_BARS = 0.1
_BAR_WIDTH = 12
_ERASE_LINE = "\r\x1b[K"


def to_stderr(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


def terminal_width() -> int:
    """Of standard error. 0 if that is no terminal."""
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except (OSError, ValueError):
        return 0


def progress_for(name: str, write: Write = to_stderr, width: int | None = None) -> Progress:
    """A `width` of 0 stands for a log."""
    if width is None:
        width = terminal_width()
    # Some CI systems give a job a terminal, and keep all that is written to it.
    if width and os.environ.get("TERM") != "dumb" and not in_ci():
        return ProgressBar(name, write, width)
    return ProgressLines(name, write)


class ProgressLines(Progress):
    def __init__(self, name: str, write: Write) -> None:
        self._name = name
        self._write = write
        self._last = -math.inf

    def show(self, position: Position) -> None:
        if position.deserves_a_line or time.monotonic() - self._last >= _SECONDS_BETWEEN_LINES:
            self.say(_in_words(position))

    def say(self, text: str) -> None:
        self._write(one_line(f"{self._name}: {text}") + "\n")
        self._last = time.monotonic()


class ProgressBar(Progress):
    def __init__(self, name: str, write: Write, width: int) -> None:
        self._width = width
        self._name = name
        self._write = write
        self._last = -math.inf
        self._is_drawn = False

    def show(self, position: Position) -> None:
        if not position.deserves_a_line and time.monotonic() - self._last < _SECONDS_BETWEEN_BARS:
            return
        bar = "#" * round(position.share_done * _BAR_WIDTH)
        line = one_line(f"[{bar:.<{_BAR_WIDTH}}] {self._name}: {_in_words(position)}")
        self._write(_ERASE_LINE + line[: self._width - 1])
        self._last, self._is_drawn = time.monotonic(), True

    def say(self, text: str) -> None:
        self.end()
        self._write(one_line(f"{self._name}: {text}") + "\n")

    def end(self) -> None:
        if self._is_drawn:
            self._write(_ERASE_LINE)
        self._is_drawn = False


def _in_words(position: Position) -> str:
    left = ""
    if position.seconds_left is not None:
        left = f"about {figures.duration(position.seconds_left)} left"
        if not position.is_whole:
            left += " in this stage"
    return ", ".join(filter(None, [position.stage, left, position.remark]))
