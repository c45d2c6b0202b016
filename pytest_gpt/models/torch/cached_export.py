"""An export that is paid for once. A later run takes it from the cache if the module still does the very same."""

from __future__ import annotations

import importlib.metadata
import inspect
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from pytest_gpt import __version__
from pytest_gpt.core import files
from pytest_gpt.core.identity import arrays_digest, digest
from pytest_gpt.core.problem import user_code
from pytest_gpt.data import nesting
from pytest_gpt.data.signature import as_array
from pytest_gpt.models.source import Graph
from pytest_gpt.models.torch.export import EXPORTERS, Export, Tracing
from pytest_gpt.store import cache

_KIND = "exports"
_GRAPH = "graph.json"
_CONDITIONS = "conditions.json"
_LIBRARIES = ("torch", "transformers", "pytest_gpt")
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

    A module's own digest misses its helper functions and its globals. So one call is watched, for each operation and
    the outputs. A branch that did not run shows in neither, so the code and the plain values around them count too.
    """
    with user_code(f"model: {type(tracing.module).__name__}.forward()"), torch.no_grad():
        for _ in range(2):  # Only the first call imports modules and fills caches.
            tensors = {name: tensor.clone() for name, tensor in tracing.example.items()}
            with _Operations(inspect.currentframe()) as operations:
                outputs = tracing.call(tracing.module, tensors)
    names = [[name, list(tracing.free_axes.get(name, ()))] for name in tracing.example]
    code = sorted(files.sha256(path) for path in operations.files())
    values = arrays_digest({name: as_array(tensor, name) for name, tensor in outputs.items()})
    settings = [nesting.state_of(vars(module)) for module in tracing.module.modules()]
    asked = [format, tracing.opset, _versions(), names, tracing.outputs]
    return digest([asked, identity, settings, operations.seen, code, values])


def _versions() -> list[str]:
    found = [__version__, files.sha256(Path(__file__).with_name("export.py"))]
    for package in _EXPORTING_PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found.append(importlib.metadata.version(package))
    return found


class _Operations(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, outermost: FrameType | None) -> None:
        super().__init__()
        self.seen: list[str] = []
        self._outermost = outermost
        self._namespaces: dict[int, dict[str, Any]] = {}
        """The globals of each function that led to an operation."""
        self._functions: set[CodeType] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = tree_map_only(torch.Tensor, lambda tensor: f"{tensor.dtype} {tensor.shape}", (args, kwargs))
        self.seen.append(f"{function} {arguments}")
        frame = inspect.currentframe()
        while frame and frame is not self._outermost:
            self._namespaces[id(frame.f_globals)] = frame.f_globals
            if frame.f_code not in self._functions:
                self._functions.add(frame.f_code)
                self.seen.append(_described(frame))
            frame = frame.f_back
        return function(*args, **(kwargs or {}))

    def files(self) -> set[Path]:
        """Of those functions, and of what their modules import: a helper may decide a branch without any operation."""
        names = set()
        for namespace in self._namespaces.values():
            names.add(namespace.get("__file__"))
            for value in list(namespace.values()):
                if issubclass(type(value), FunctionType | ModuleType | type):
                    names.add(getattr(inspect.getmodule(value), "__dict__", {}).get("__file__"))
        return {Path(name) for name in names if name and name.endswith(".py") and Path(name).is_file()}


def _described(frame: FrameType) -> str:
    """A running function, with the numbers, flags and strings that it can read. A library's own are in its version."""
    code = frame.f_code
    if frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return code.co_name
    readable = [code.co_consts, dict(frame.f_locals), [frame.f_globals.get(name) for name in code.co_names]]
    return f"{code.co_code.hex()} {code.co_names} {nesting.state_of(readable)}"
