"""What an export is made of, and the packages that `load()` will need for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_gpt import __version__
from pytest_gpt.backends import registry
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.routes import SUPPLIED_ROUTE
from pytest_gpt.models import outline
from pytest_gpt.models.generation import layout
from pytest_gpt.store import export
from pytest_gpt.store.pin import Pin

_OWN_NEEDS = ("filelock>=3.13", "numpy>=1.26")
_FOR_OTHER_TYPES = "ml_dtypes>=0.5"
_FOR_GENERATION = ("# For engine.model and engine.processor:", "torch>=2.9", "transformers>=5.17")


@dataclass(frozen=True)
class Exportable:
    pin: Pin
    engine: Engine
    assets: Mapping[str, Path]
    """The files of the pin's assets, by name."""

    def write(self, folder: Path) -> dict[str, str]:
        """Write the export to a new or empty folder, and return each file's SHA-256."""
        return export.write(folder, self.pin, self.engine, self.assets, requirements(self.pin))


def requirements(pin: Pin) -> str:
    """The text of an export's `requirements.txt`.

    This package is only named in a comment, since pip would add pytest and ONNX for it.
    """
    lines = [
        "# What pytest_gpt.load() needs for this export, with the runtime that it was checked on. Then add:",
        f"#   pip install --no-deps CLONE-OR-WHEEL  (pytest-gpt {__version__} or later)",
        *_OWN_NEEDS,
    ]
    if _may_have_types_that_numpy_lacks(pin):
        lines.append(_FOR_OTHER_TYPES)
    lines += registry.requirements(pin.matched.platform)
    if layout.is_among(pin.matched.assets):
        lines += _FOR_GENERATION
    return "".join(f"{line}\n" for line in lines)


def _may_have_types_that_numpy_lacks(pin: Pin) -> bool:
    """Whether an input or output may be bfloat16 or the like. The user's own engine may have any type."""
    if SUPPLIED_ROUTE in pin.matched.routes or pin.matched.supplied or not pin.outlines:
        return True
    for recorded in pin.outlines.values():
        signature = outline.signature(recorded)
        for tensor in [*signature.inputs.values(), *signature.outputs.values()]:
            if tensor.dtype.type.__module__ != "numpy":
                return True
    return False
