"""One small protocol, and the runtimes behind it."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_gpt.backends.protocol import Backend

_CLASSES = {"tensorrt": ("trt.backend", "TrtBackend"), "onnxruntime": ("ort.backend", "OrtBackend")}

NAMES = tuple(_CLASSES)
"""In the order in which `auto` prefers them."""


def get(name: str) -> Backend:
    module, kind = _CLASSES[name]
    backend: Backend = getattr(import_module(f"{__name__}.{module}"), kind)()
    return backend
