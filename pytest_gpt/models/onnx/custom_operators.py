"""Libraries of custom operators for ONNX Runtime, which also computes references and calibrates for other backends."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_ENTRY_POINT = b"RegisterCustomOps\0"


def is_library(path: Path) -> bool:
    """Whether a file of `plugins=` is for ONNX Runtime. It is not loaded to ask, since TensorRT's would not load."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(_ENTRY_POINT) >= 0
    except (OSError, ValueError):  # It is missing or empty.
        return False


def register(options: Any, plugins: Iterable[Path]) -> None:
    """Add those of the plugins that are for ONNX Runtime to a session's options."""
    for path in filter(is_library, plugins):
        options.register_custom_ops_library(str(path.absolute()))
