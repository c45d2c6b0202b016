"""One route to build, as a backend gets it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from pytest_gpt.core.arrays import Span
from pytest_gpt.core.routes import KnobValues


@dataclass(frozen=True)
class Job:
    model: Path
    """The model's file, in one of the backend's `formats`."""
    route: KnobValues
    """A value for each of the backend's knobs. It has no `-model`: that chose `model`."""
    groups: dict[str, list[str]]
    """Node names by group."""
    spans: dict[str, Span]
    """The least, the usual and the greatest shape of each input."""
    samples: list[Path]
    """The archive of `data`, then the holdout's if there is one. Calibrate only on the first."""
    folder: Path
    """New and empty, for this build alone."""
    shared: Path
    """For caches that the builds of one guard share."""
    plugins: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """For the build to add to: what its user should know, such as a knob that had no effect."""
    recipe: dict[str, str] = field(default_factory=dict)
    """For the build to add to: the knobs that a replay must keep at today's values, even if their defaults change."""
