"""An ONNX file as a model."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_gpt.core import files
from pytest_gpt.core.arrays import Arrays, Span
from pytest_gpt.core.identity import digest
from pytest_gpt.data.formats import UNNAMED
from pytest_gpt.data.signature import Signature
from pytest_gpt.models import outline
from pytest_gpt.models.source import ONNX, Graph
from pytest_gpt.store.matched import Source
from pytest_gpt.store.pin import Outline


class _Parsed(NamedTuple):
    graph: Graph
    signature: Signature
    weight_files: list[str]


class OnnxModel:
    eager = None
    formats = (ONNX,)

    def __init__(self, path: Path, name: str, known: Outline | None = None) -> None:
        """If the `known` outline still fits, the file is parsed only when its graph is needed."""
        files.require_file(path, name, "model")
        self._path = path
        self._name = name
        self._was_called = False
        hashed = functools.cache(files.sha256)

        def sha256(weights: list[str]) -> str:
            if not weights:
                return hashed(path)
            return digest([hashed(path), *(hashed(path.parent / location) for location in weights)])

        recalled = None
        if known:
            recalled = outline.recall(known, path.parent, sha256)
        if recalled:
            self.stated, self.weight_files = recalled
        else:
            self.stated = self._parsed.signature
            self.weight_files = self._parsed.weight_files
        self.fingerprint = Source(name, sha256(self.weight_files))

    def signature(self, first: Mapping[str, object]) -> Signature:
        """An input with a default counts as an input if the first sample gives it, and else as a weight."""
        given = first.keys() - self.stated.outputs.keys()
        as_recalled = given - {UNNAMED} <= self.stated.inputs.keys() and len(given) == len(self.stated.inputs)
        if not as_recalled:
            self.stated = self._parsed.signature.taking(first)
        return self.stated

    def signature_of_call(self, arguments: Mapping[str, object]) -> Signature:
        """The first call settles it for all."""
        if not self._was_called:
            self._was_called = True
            self.signature(arguments)
        return self.stated

    def export(self, format: str, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> Graph:
        return self._parsed.graph

    def sources_of_variation(self, example: Arrays) -> list[str]:
        return [f"the node {node} draws random numbers" for node in self._parsed.graph.random_nodes]

    @functools.cached_property
    def _parsed(self) -> _Parsed:
        from pytest_gpt.models.onnx import onnx_files  # A plain check does without ONNX, which is slow to import.

        folder = self._path.parent
        model = onnx_files.read_graph(self._path, self._name)
        weights = [path.relative_to(folder).as_posix() for path in onnx_files.weight_files(model, folder, self._name)]
        return _Parsed(onnx_files.describe(self._path, model), onnx_files.signature(model, self._name), weights)
