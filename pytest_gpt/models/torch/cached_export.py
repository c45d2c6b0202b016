"""An export that is paid for once. A later run takes it from the cache if the module still does the very same."""

from __future__ import annotations

import importlib.metadata
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from pytest_gpt import __version__
from pytest_gpt.core import files
from pytest_gpt.core.identity import arrays_digest, digest
from pytest_gpt.core.problem import user_code
from pytest_gpt.data.signature import as_array
from pytest_gpt.models.source import Graph
from pytest_gpt.models.torch.export import EXPORTERS, Export, Tracing
from pytest_gpt.store import cache

_KIND = "exports"
_GRAPH = "graph.json"
_CONDITIONS = "conditions.json"
_EXPORTING_PACKAGES = ("torch", "onnx", "onnxscript", "onnx-ir")


class CachedExport:
    def __init__(self, format: str, tracing: Tracing, identity: str, folder: Path) -> None:
        """Export, or fetch. `identity` is the module's digest, and the files go under `folder`."""
        self.tracing = tracing
        self._format = format
        self._folder = folder
        self._key = _key(format, tracing, identity)
        fetched = self._new_folder()
        if cache.fetch(_KIND, self._key, fetched):
            stored = json.loads((fetched / _GRAPH).read_bytes())
            self.graph = replace(Graph(**stored), path=fetched / stored["path"], is_from_cache=True)
        else:
            self.graph = self._export.graph
            own = self.graph.path.parent
            (own / _GRAPH).write_text(json.dumps({**asdict(self.graph), "path": self.graph.path.name}))
            cache.keep(_KIND, self._key, own)

    @property
    def program(self) -> Any:
        """The cache cannot hold what a tracer assumed, so after a fetch this exports again."""
        return self._export.program

    def conditions(self, question: object, find: Callable[[], list[str]]) -> list[str]:
        """What `find` says of the `program`, from the cache if the same `question` was asked before."""
        key, folder = digest([self._key, question]), self._new_folder()
        if not cache.fetch(_KIND, key, folder):
            (folder / _CONDITIONS).write_text(json.dumps(find()))
            cache.keep(_KIND, key, folder)
        return list(json.loads((folder / _CONDITIONS).read_bytes()))

    @cached_property
    def _export(self) -> Export:
        return EXPORTERS[self._format](self.tracing, self._new_folder())

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))


def _key(format: str, tracing: Tracing, identity: str) -> str:
    """A digest of all that an export depends on.

    A module's own digest misses its helper functions and its globals. So one call is watched: each operation with
    its plain arguments, the outputs, and the files of all the code that ran, which hold the branches that did not.
    """
    with user_code(f"model: {type(tracing.module).__name__}.forward()"), torch.no_grad():
        for _ in range(2):  # Only the first call imports modules and fills caches.
            tensors = {name: tensor.clone() for name, tensor in tracing.example.items()}
            with _Operations() as operations, _files_run() as paths:
                outputs = tracing.call(tracing.module, tensors)
    names = [[name, list(tracing.free_axes.get(name, ()))] for name in tracing.example]
    code = sorted(files.sha256(path) for path in map(Path, paths) if path.is_file())
    values = arrays_digest({name: as_array(tensor, name) for name, tensor in outputs.items()})
    return digest([format, tracing.opset, _versions(), identity, names, tracing.outputs, operations.seen, code, values])


def _versions() -> list[str]:
    found = [__version__, files.sha256(Path(__file__).with_name("export.py"))]
    for package in _EXPORTING_PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found.append(importlib.metadata.version(package))
    return found


class _Operations(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = tree_map_only(torch.Tensor, lambda tensor: f"{tensor.dtype} {tensor.shape}", (args, kwargs))
        self.seen.append(f"{function} {arguments}")
        return function(*args, **(kwargs or {}))


@contextmanager
def _files_run() -> Iterator[set[str]]:
    """Collects the files of the functions that are called."""
    paths: set[str] = set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        paths.add(frame.f_code.co_filename)

    before = sys.gettrace()
    sys.settrace(note)
    try:
        yield paths
    finally:
        sys.settrace(before)
