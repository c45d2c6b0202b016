"""A guard's progress on the terminal, past pytest's capture."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import pytest

from pytest_gpt.core.progress import Progress
from pytest_gpt.report.progress import progress_for, terminal_width, to_stderr


def progress_of(item: pytest.Item) -> Progress:
    """xdist's workers share standard error, where their bars would overwrite each other."""
    stream = _PastCapture(item.config)
    is_worker = hasattr(item.config, "workerinput")
    return progress_for(item.name, stream.write, 0 if is_worker else stream.width())


class _PastCapture:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._before = "\n"
        """The first text leaves the line on which pytest writes its dots."""

    def write(self, text: str) -> None:
        if self._config.get_verbosity() < -1:
            return
        with self._uncaptured():
            to_stderr(self._before + text)
        self._before = ""

    def width(self) -> int:
        with self._uncaptured():
            return terminal_width()

    def _uncaptured(self) -> AbstractContextManager[None]:
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        return capture.global_and_fixture_disabled() if capture else nullcontext()
