"""What a guard needs of a model, and an ONNX file as one."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from pytest_gpt.core.identity import digest
from pytest_gpt.core.matched import Source, Span
from pytest_gpt.core.metrics import Arrays
from pytest_gpt.inputs import layers, outline
from pytest_gpt.inputs.signature import Signature
from pytest_gpt.store import files
from pytest_gpt.store.pin import Outline

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class Places:
    """`base` is where relative paths start, `root` is where shown ones do, and `scratch` lasts for one test."""

    base: Path
    root: Path
    scratch: Path

    def resolve(self, path: str | Path) -> Path:
        return self.base / os.path.expanduser(path)

    def shown(self, path: Path) -> str:
        return files.shown(path, self.root)


@dataclass(frozen=True)
class Graph:
    """An ONNX file that a backend can build from."""

    path: Path
    node_names: list[str]
    layers: list[str]

    @classmethod
    def of(cls, path: Path, graph: onnx.GraphProto) -> Graph:
        return cls(path, [node.name for node in graph.node], layers.names(graph))


class Model(Protocol):
    source: Source

    @property
    def outline(self) -> Outline | None:
        """None unless the model is an ONNX file."""

    @property
    def eager(self) -> Callable[[Arrays], Arrays] | None:
        """Computes references in this process. None if the graph is its own reference."""

    def signature(self, first: Callable[[], Mapping[str, object]]) -> Signature:
        """`first` gives the first sample, for a model that does not state its inputs."""

    def graph(self, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> Graph:
        """The model as ONNX. The arguments guide an export."""


class OnnxModel:
    eager = None

    def __init__(self, path: Path, name: str, known: Outline | None = None) -> None:
        """If the `known` outline still fits, the file is parsed only when its graph is needed."""
        files.require_file(path, name, "model")
        self._path, self._name = path, name
        self._graph: Graph | None = None
        hashed = functools.cache(files.sha256)

        def sha256(weights: list[str]) -> str:
            hashes = [hashed(path), *(hashed(path.parent / location) for location in weights)]
            return digest(hashes) if weights else hashes[0]

        self._signature, weights = (known and outline.recall(known, path.parent, sha256)) or self._parse()
        self.source = Source(name, sha256(weights))
        self.outline = outline.of(self.source.sha256, self._signature, weights)

    def signature(self, first: Callable[[], Mapping[str, object]]) -> Signature:
        return self._signature

    def graph(self, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> Graph:
        if self._graph is None:
            self._parse()
        assert self._graph is not None
        return self._graph

    def _parse(self) -> tuple[Signature, list[str]]:
        from pytest_gpt.inputs import onnx_files

        folder, model = self._path.parent, onnx_files.read_graph(self._path, self._name)
        weights = onnx_files.weight_files(model, folder, self._name)
        self._graph = Graph.of(self._path, model.graph)
        return onnx_files.signature(model, self._name), [path.relative_to(folder).as_posix() for path in weights]
