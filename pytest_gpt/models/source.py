"""What a guard needs of a model, whatever its kind."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from pytest_gpt.core.arrays import Arrays, Span
from pytest_gpt.data.conditions import Shapes
from pytest_gpt.data.signature import Signature
from pytest_gpt.store.matched import Source

ONNX, PT2 = "onnx", "pt2"
"""Formats go by their files' suffix."""


@dataclass(frozen=True)
class Graph:
    """A file that a backend can build from. Only of ONNX is more known than its path."""

    path: Path
    node_names: list[str] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)
    quantised: bool = False
    random_nodes: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    """For a node that two modules were fused into: its name after the other."""
    of_modules: bool = False
    """Whether `node_names` are those of PyTorch modules."""


class ModelSource(Protocol):
    fingerprint: Source
    weight_files: list[str]
    """Those that lie beside the model's file, from its folder."""

    @property
    def stated(self) -> Signature | None:
        """The signature that its file states."""

    @property
    def formats(self) -> Sequence[str]:
        """What it can be exported as."""

    @property
    def eager(self) -> Callable[[Arrays], Arrays] | None:
        """Computes references in this process. None if a runtime has to."""

    def signature(self, first: Mapping[str, object]) -> Signature | None:
        """Stated, or as the `first` sample shows it. None if only an engine can tell."""

    def signature_of_call(self, arguments: Mapping[str, object]) -> Signature | None:
        """The same for one call of a loop, which has no references among its arguments."""

    def export(self, format: str, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> Graph:
        """The model in one of its `formats`. The other arguments guide a tracer."""

    def sources_of_variation(self, example: Arrays) -> list[str]:
        """What in it can make two calls on one sample differ, in words."""


@runtime_checkable
class Traced(Protocol):
    """A model whose export follows one path through its code, and so may be valid for some shapes only."""

    def conditions(
        self, format: str, example: Arrays, spans: Mapping[str, Span], checked: Collection[Shapes]
    ) -> list[str]:
        """Of the export that was made with these arguments. `checked` are the calls that its engine passed on."""
