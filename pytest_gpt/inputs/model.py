"""What a guard needs of a model, and an ONNX file as one."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import onnx

from pytest_gpt.core.identity import digest
from pytest_gpt.core.matched import Source, Span
from pytest_gpt.core.metrics import Arrays
from pytest_gpt.inputs import layers, onnx_files
from pytest_gpt.inputs.signature import Signature
from pytest_gpt.store import files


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
    def eager(self) -> Callable[[Arrays], Arrays] | None:
        """Computes references in this process. None if the graph is its own reference."""

    def signature(self, first: Callable[[], Mapping[str, object]]) -> Signature:
        """`first` gives the first sample, for a model that does not state its inputs."""

    def graph(self, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> Graph:
        """The model as ONNX. The arguments guide an export."""


class OnnxModel:
    eager = None

    def __init__(self, path: Path, name: str) -> None:
        model = onnx_files.read_graph(path, name)
        weights = onnx_files.weight_files(model, path.parent, name)
        hashes = [files.sha256(part) for part in (path, *weights)]
        self.source = Source(name, digest(hashes) if weights else hashes[0])
        self._signature = onnx_files.signature(model, name)
        self._graph = Graph.of(path, model.graph)

    def signature(self, first: Callable[[], Mapping[str, object]]) -> Signature:
        return self._signature

    def graph(self, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> Graph:
        return self._graph
