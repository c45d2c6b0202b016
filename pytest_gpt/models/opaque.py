"""Models that we cannot look into: a file in a backend's own format, and the model of a guard that has none."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from pytest_gpt.core import files
from pytest_gpt.core.arrays import Arrays, Span
from pytest_gpt.core.identity import digest
from pytest_gpt.models.source import Graph
from pytest_gpt.store.matched import Source


class _Opaque:
    eager = None
    stated = None

    def __init__(self, fingerprint: Source, formats: tuple[str, ...]) -> None:
        self.fingerprint = fingerprint
        self.formats = formats
        self.weight_files: list[str] = []

    def signature(self, first: Mapping[str, object]) -> None:
        return None

    def signature_of_call(self, arguments: Mapping[str, object]) -> None:
        return None

    def sources_of_variation(self, example: Arrays) -> list[str]:
        return []


class OpaqueFile(_Opaque):
    """A file in a backend's own format. The engine of the default route gives its signature and its references."""

    def __init__(self, path: Path, name: str, format: str) -> None:
        files.require_file(path, name, "model")
        super().__init__(Source(name, files.sha256(path)), (format,))
        self.path = path

    def export(self, format: str, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> Graph:
        return Graph(self.path)


class NoModel(_Opaque):
    """Stands in where no model is declared. The user's engine gives the signature, and the samples the references."""

    def __init__(self) -> None:
        super().__init__(Source("(none)", digest(None)), ())

    def export(self, format: str, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> Graph:
        raise AssertionError("it has no formats")
