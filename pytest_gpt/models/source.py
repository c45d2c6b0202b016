"""What a guard needs of a model, whatever its kind."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from pytest_gpt.core.arrays import Arrays, Span
from pytest_gpt.core.timing import Call
from pytest_gpt.data.conditions import Shapes
from pytest_gpt.data.signature import Signature
from pytest_gpt.store.matched import Source

# A format is named after its files' suffix.
ONNX = "onnx"
PT2 = "pt2"


@dataclass(frozen=True)
class Graph:
    """A file that a backend can build from, and what we know of the nodes in it."""

    path: Path
    node_names: list[str] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)
    quantised: bool = False
    random_nodes: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    """Second names for `groups=`, by node name.

    The exporter folds a batch norm into its convolution, and the node is then named after the norm: `/bn1/Conv`.
    Without the alias `/conv1/Conv`, a glob for the user's convolutions would silently leave that one out.
    """
    of_modules: bool = False
    """Whether `node_names` are those of PyTorch modules."""
    operators: list[str] | None = None
    """The types of its nodes. None if they are not known."""
    is_from_cache: bool = False


class ModelSource(Protocol):
    """A model of any kind: an ONNX file, a module, or a file that only its backend reads."""

    fingerprint: Source
    weight_files: list[str]
    """The files that hold the model's weights, relative to its folder."""

    @property
    def stated(self) -> Signature | None:
        """The signature, if the model's file states one."""

    @property
    def formats(self) -> Sequence[str]:
        """What it can be exported as."""

    @property
    def eager(self) -> Callable[[Arrays], Arrays] | None:
        """The function that computes references in this process. None if a runtime has to compute them."""

    def signature(self, first: Mapping[str, object]) -> Signature | None:
        """The stated signature, or else the one that the `first` sample shows. None if only an engine can tell."""

    def signature_of_call(self, arguments: Mapping[str, object]) -> Signature | None:
        """As `signature`, but from the arguments of one call of a loop. Those have no references among them."""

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
        """The conditions on shapes under which the export that was made with these arguments is valid.

        `checked` has the shapes of the calls on which its engine passed.
        """

    def frees_batch(self, format: str, example: Arrays) -> bool:
        """Whether its export takes any number of rows, even if all calls have the same."""


class ServedModel(Protocol):
    """A model that runs in this process as a service would run it, without the checks that references get."""

    @property
    def name(self) -> str:
        """What runs and where, in words."""

    def __call__(
        self, inputs: Mapping[str, Any], on_device: Collection[str], state: Collection[str]
    ) -> tuple[dict[str, Any], Call]:
        """One call's outputs, and the time that a service would wait for them.

        The inputs that are named `on_device` start there, and the outputs that are named `state` stay there.
        """


@runtime_checkable
class Servable(Protocol):
    """A model that needs no engine to be served."""

    def served(self, on_gpu: bool, threads: int | None) -> AbstractContextManager[ServedModel]:
        """The user's model and its framework's settings are as they were once the block ends."""
