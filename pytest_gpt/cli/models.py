"""What a command can tell of a pin's model without running the tests."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem
from pytest_gpt.models.onnx.model import OnnxModel
from pytest_gpt.store.pin import Outline, Pin


class ModelFiles:
    """The project's ONNX files. Each is read once, however many pins name it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._digests: dict[str, str | None] = {}

    def changed(self, pin: Pin) -> Iterator[str]:
        """A sentence for each file that is no longer the one in the pin."""
        for variant, source in pin.matched.model.items():
            if source.name not in self._digests:
                self._digests[source.name] = self._digest(source.name, pin.outlines.get(variant))
            if self._digests[source.name] not in (None, source.sha256):
                yield f"{source.name} has changed since {pin.test} was pinned, and the engine is of the earlier model"

    def _digest(self, name: str, outline: Outline | None) -> str | None:
        # A pin's text names the file, so it may be no path at all, or lead out of the project.
        with suppress(Problem, OSError, ValueError):
            path = self._root / name
            if files.lies_under(path, self._root) and path.is_file():
                return OnnxModel(path, name, outline).fingerprint.sha256
        return None
