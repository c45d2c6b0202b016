"""What a guard asks of a runtime. All of it runs in the worker process, except for `trt_engine`'s own runner."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from pytest_gpt.core.matched import Platform, Span
from pytest_gpt.core.metrics import Array, Arrays
from pytest_gpt.core.routes import Knob, Route
from pytest_gpt.core.timing import Call


class Unavailable(Exception):
    """The backend cannot run here. The text says why, and what to install if that would help."""


@dataclass(frozen=True)
class Device:
    platform: Platform
    lock: str
    """Names the physical device, for its lock. It is never stored."""
    exclusive: bool
    """Whether builds and untimed runs take that lock too. On a CPU they are just load."""
    suffix: str
    """Of this backend's engine files."""
    parallel_builds: bool = True
    """False where a build times kernels, which another build would disturb."""
    compiles_on_load: bool = False
    """Whether an engine's first load compiles its kernels, which can take longer than its build."""


@dataclass(frozen=True)
class Job:
    """One route to build. `route` has no `-model`: that chose `model`."""

    model: Path
    route: Route
    groups: dict[str, list[str]]
    """Node names by group."""
    spans: dict[str, Span]
    samples: list[Path]
    """Archives: that of `data`, which alone may be calibrated on, then any holdout's."""
    folder: Path
    """New and empty, for this build alone."""
    shared: Path
    """For caches that the builds of one guard share."""
    plugins: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class Engine:
    """`files` are named by their SHA-256. The first is the engine; any others are its weights or settings."""

    files: list[Path]
    recipe: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return " ".join(path.name for path in self.files)

    def moved_to(self, folder: Path) -> Engine:
        return replace(self, files=[Path(shutil.move(path, folder / path.name)) for path in self.files])


class Runner(Protocol):
    """A loaded engine."""

    clock: str
    single_threaded: bool

    def run(self, inputs: Arrays) -> dict[str, Array]:
        """The outputs, in arrays that the caller owns."""

    def timer(self, inputs: Arrays) -> Callable[[], Call]:
        """A function that times one call on these inputs."""

    def memory_bytes(self) -> int:
        """The most memory taken by the load and the timed calls so far. It must be the first engine of its process."""

    def close(self) -> None: ...


class Backend(Protocol):
    def device(self) -> Device:
        """Start the runtime and describe it, or raise Unavailable."""

    def knobs(self) -> dict[str, Knob]:
        """Every knob but `-model` and `-precision:GROUP`, which belong to the declaration."""

    def build(self, job: Job) -> Engine: ...

    def load(self, engine: Sequence[Path], plugins: Sequence[Path] = ()) -> Runner: ...

    def kernels(self) -> dict[str, bytes]:
        """What the latest loads compiled, by the engine's file name. A load starts from its entry here."""
