"""What a search found, as pins and reports keep it."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_gpt.core.verdicts import Verdict


@dataclass(frozen=True)
class Trial:
    """One route of a sweep."""

    route: str
    status: Verdict
    loss: float | None = None
    latency_ms: float | None = None
    speedup: float | None = None
    message: str = ""
    log: str = ""
    """What the runtime printed. A pin does not keep it."""


@dataclass(frozen=True)
class LayerLoss:
    knob: str
    """Of a layer, or of a family of layers."""
    share: float
    """Of the tolerance, when it alone is in low precision."""


@dataclass(frozen=True)
class LayerLosses:
    graph: str
    """A digest of the layers' names."""
    dearest_first: list[LayerLoss]
    """By loss for the time that each saves. Empty if the whole graph fitted."""
