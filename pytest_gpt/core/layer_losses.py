"""What the automatic search learnt about a graph's layers. A pin keeps it for the search after a retraining."""

from __future__ import annotations

from dataclasses import dataclass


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
