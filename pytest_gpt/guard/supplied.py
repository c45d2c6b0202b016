"""The `engine=` keyword: an engine that the user built, as a file, an export or a function that makes one."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pytest_gpt.backends import registry
from pytest_gpt.core import files
from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.identity import function_name, source_of
from pytest_gpt.core.problem import Problem, user_code
from pytest_gpt.data.paths import Paths
from pytest_gpt.guard.declaration import Part
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.store import export
from pytest_gpt.worker.client import Worker, WorkerError
from pytest_gpt.worker.server import Server
from pytest_gpt.workloads.supplied_engine import SuppliedEngine


def resolve_parts(
    parts: Mapping[str, Part], backend: object, paths: Paths, runtimes: Runtimes
) -> tuple[Worker, dict[str, SuppliedEngine]]:
    """The backend's worker, and the engines of the parts that have one. The first of them may choose the backend."""
    engines = {}
    for name, part in parts.items():
        if part.engine is not None:
            start = Path(tempfile.mkdtemp(dir=paths.scratch)).stat().st_mtime_ns  # By the clock that files have.
            worker, engines[name], main = _resolve(part.engine, backend, paths, runtimes)
            if callable(part.engine) and main.stat().st_mtime_ns >= start:
                engines[name] = replace(engines[name], builder=source_of(part.engine) or function_name(part.engine))
            backend = worker.backend.name
    return runtimes.choose(backend), engines


def _resolve(
    declared: object, backend: object, paths: Paths, runtimes: Runtimes
) -> tuple[Worker, SuppliedEngine, Path]:
    """The backend's worker, the engine and its first path. Where that is left to `auto`, the file decides."""
    # A backend that is absent skips the guard before the user's function needs it.
    worker = None
    if runtimes.wanted(backend) != "auto":
        worker = runtimes.choose(backend)
    given = _paths(declared, paths)
    name = paths.shown(given[0])
    if len(given) > 1 and (given[0].is_dir() or any(_owners(path) for path in given[1:])):
        raise Problem(
            f"engine: a list is the files of one engine, and {name} would be the only one checked",
            "Give each engine a guard of its own.",
        )
    if not given[0].is_dir():
        for path in given:
            files.require_file(path, paths.shown(path), "engine")
        worker = worker or runtimes.choose(_backend_for(given[0], name))
        _refuse_another_kind(given[0], name, worker)
        return worker, copy_in(given, name, worker, paths), given[0]

    pin, exported = export.read(given[0])
    if pin.engine_parts:
        advice = f'Give each part its folder, as in Part(model, engine="{name}/{pin.engine_parts[0]}").'
        raise Problem(f"engine: the export {name} has several parts", advice)
    worker = worker or runtimes.choose(pin.matched.platform.backend)
    target = worker.describe().device.platform.target
    if target != pin.target:
        raise Problem(
            f"engine: the export {name} is for {pin.target}, and this guard runs on {target}",
            f"Give an export for this target, or choose its backend with {Placeholder.BACKEND}.",
        )
    folder = Path(tempfile.mkdtemp(dir=paths.scratch))
    copies = [folder / blob.file for blob in pin.engine]
    for path, copy in zip(exported, copies, strict=True):
        files.copy(path, copy)
    return worker, SuppliedEngine(name, Engine.of(copies, pin.engine_names)), given[0]


def copy_in(given: list[Path], name: str, worker: Worker, paths: Paths) -> SuppliedEngine:
    try:
        return SuppliedEngine(name, worker.ask(Server.copy_in, given, Path(tempfile.mkdtemp(dir=paths.scratch))))
    except WorkerError as fault:
        raise fault.problem(f"engine: {name} cannot be read", "Build it again.") from None


def _paths(declared: object, paths: Paths) -> list[Path]:
    what = f"engine: {repr(declared)[:60]} is"
    if callable(declared):
        name = f"engine: {function_name(declared)}()"
        with user_code(name):
            declared = declared()
        what = f"{name} returned {repr(declared)[:60]}, which is"
    listed = [declared] if isinstance(declared, str | os.PathLike) else declared
    if not (isinstance(listed, list | tuple) and listed and all(isinstance(p, str | os.PathLike) for p in listed)):
        raise Problem(f"{what} not a path", "Give the engine's path, or a function that builds it and returns that.")
    return [paths.resolve(os.fspath(path)) for path in listed]


def _owners(path: Path) -> list[str]:
    return [name for name, kind in registry.ours().items() if path.suffix.lower() in kind.suffixes]


def _backend_for(path: Path, name: str) -> str:
    owners = _owners(path)
    automatic = [owner for owner in owners if owner in registry.AUTO]
    if automatic:
        return automatic[0]
    if owners:
        choices = owners[0]
    else:
        choices = "; ".join(f"{backend} takes {', '.join(kind.suffixes)}" for backend, kind in registry.ours().items())
    raise Problem(
        f"engine: {name} is not a kind of file that the backend auto runs",
        f"Name its backend with {Placeholder.BACKEND}: {choices}.",
    )


def _refuse_another_kind(path: Path, name: str, worker: Worker) -> None:
    backend = worker.describe()
    owners = _owners(path)
    if backend.suffixes and path.suffix.lower() not in backend.suffixes and owners:
        raise Problem(
            f"engine: {name} is an engine for {owners[0]}, and this guard's backend is {backend.name}",
            f"Give a {' or '.join(backend.suffixes)} file, or choose {owners[0]} with {Placeholder.BACKEND}.",
        )
