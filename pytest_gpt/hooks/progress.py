"""A sweep's progress on the terminal, past pytest's capture."""

from __future__ import annotations

import sys
from contextlib import nullcontext

import pytest


class PastCapture:
    """Writes lines to standard error, which an xdist worker shares with its controller."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._before = "\n"
        """The first line leaves the one on which pytest writes its dots."""

    def __call__(self, line: str) -> None:
        if self._config.get_verbosity() < -1:
            return
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            sys.stderr.write(f"{self._before}{line}\n")
            sys.stderr.flush()
        self._before = ""
