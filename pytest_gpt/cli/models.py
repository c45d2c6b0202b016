"""What a command can tell of a pin's model without running the tests."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pytest_gpt.core.problem import Problem
from pytest_gpt.inputs.model import OnnxModel
from pytest_gpt.store.pin import Pin


def changed_files(pin: Pin, root: Path) -> Iterator[str]:
    """A sentence for each ONNX file of the project that is no longer the one in the pin."""
    for source in pin.matched.model.values():
        # A pin's text names the file, so it may be no path at all, or lead out of the project.
        with suppress(Problem, OSError, ValueError):
            path = root / source.name
            inside = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))
            if inside and path.is_file() and OnnxModel(path, source.name).source.sha256 != source.sha256:
                yield f"{source.name} has changed since {pin.test} was pinned, and the engine is of the earlier model"
