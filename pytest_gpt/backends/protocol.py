"""What a guard asks of a runtime."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol

from pytest_gpt.backends import cpu
from pytest_gpt.backends.triton_form import TritonForm
from pytest_gpt.core import routes
from pytest_gpt.core.arrays import Span
from pytest_gpt.core.explanation import OperatorTime
from pytest_gpt.core.files import slug
from pytest_gpt.core.job import Job
from pytest_gpt.core.platform import Platform, cpu_architecture
from pytest_gpt.data.signature import Signature
from pytest_gpt.store.pin import Pin


class Unavailable(Exception):
    """The backend cannot run here. The text says why, and what to install if that would help."""


GPU_TIME_SLACK = 1.2
"""The `recorded_time_slack` of a GPU, whose speed is steadier than a shared CPU's."""


@dataclass(frozen=True)
class Device:
    """The hardware that a backend runs on, and what that means for building and timing."""

    platform: Platform
    lock: str = "cpu"
    """Names the physical device, for its lock. It is never stored."""
    exclusive: bool = False
    """Whether builds and untimed runs take that lock too. On a CPU they are just load."""
    parallel_builds: bool = True
    """False where a build times kernels, which another build would disturb."""
    timing_knobs: tuple[str, ...] = ()
    """Switches with which a build times kernels, where other builds do not."""
    compiles_on_load: bool = False
    """Whether an engine's first load compiles its kernels, which can take longer than its build."""
    has_own_clock: bool = False
    """Whether its runners time a call on the device alone, which is less than a caller waits."""
    fixes_shapes: bool = False
    """Whether an engine takes only the range of shapes that it was built for."""
    recorded_time_slack: float = 2.0
    """How far over its limit a time must be to fail against one that was recorded on another day.

    A shared CPU's speed drifts by half with no sign of it inside the machine.
    """


@dataclass(frozen=True)
class TunerFlags:
    """The command line of a runtime's own tuner, in our knobs."""

    built: routes.KnobValues = field(default_factory=dict)
    """Settings that are part of its engine."""
    timed: routes.KnobValues = field(default_factory=dict)
    """Settings that it ran the engine with. Any other value would do too."""
    unknown: list[str] = field(default_factory=list)
    """Flags that shape the engine and have no knob."""
    fallback: routes.KnobValues = field(default_factory=dict)
    """What it takes in place of `timed`, for an engine that does not run with those."""


class Profiler(Protocol):
    """A loaded engine under its runtime's profiler."""

    def run(self, inputs: dict[str, Any]) -> object:
        """Make one call."""

    def finish(self) -> Iterable[OperatorTime]:
        """Unload the engine. Return each operator of each call, in the order in which they ran."""


class Backend(ABC):
    """A runtime that engines are built for. A package offers one in the entry point group `pytest_gpt.backends`.

    Four methods are required. It is made without arguments, in a process of its own, so it may crash.
    """

    Unavailable: ClassVar = Unavailable
    Knob: ClassVar = routes.Knob
    Operator: ClassVar = OperatorTime
    _TritonForm: ClassVar = TritonForm

    name = ""
    """The name of its entry point. It is set before any method is called."""
    formats: Sequence[str] = ("onnx",)
    """What `job.model` can be, best first: `onnx`, `pt2` or the suffix of the runtime's own model files."""
    suffixes: Sequence[str] = ()
    """The suffixes of the files that `engine=` takes."""
    takes_threads = False
    """Whether `load` obeys `threads`."""
    threads: int | None = None
    """Set by `load(threads=)`: how many threads one call may use, in place of the route's count."""
    _threads_knob = ""
    """The knob that says how many threads one call may use. Its value 0 leaves that to the runtime."""
    _takes_groups = False
    """Whether a route may have `-precision:GROUP`."""
    _instruction_limits: Sequence[str] = ()
    """Variables of the environment that keep the runtime from using some of the CPU's instructions."""
    _checked_without_vnni = False
    """Set by `load()` for an export that was checked on a CPU without VNNI."""
    _checked_shapes: Mapping[str, Span] = {}
    """Set by `load()` for an export: by input, the shapes that its guard covered."""
    _is_served = False
    """Set by `load()`. The output is then a service's, where the runtime's log does not belong."""

    @abstractmethod
    def version(self) -> str:
        """The runtime's version. Raise `Backend.Unavailable("why")` where it cannot run."""

    @abstractmethod
    def knobs(self) -> Mapping[str, Sequence[str] | routes.Knob]:
        """Each knob's values, as in `{"-mine:fuse": ["off", "on"]}`. The first is the default."""

    @abstractmethod
    def build(self, job: Job) -> Sequence[Path]:
        """Write an engine of `job.model` for `job.route` into `job.folder`. Return its files, the main one first."""

    @abstractmethod
    def load(self, files: list[Path]) -> Callable[[dict[str, Any]], Mapping[str, Any]]:
        """A function from inputs to outputs, both NumPy arrays by name. It may have these attributes:

        - `close()`, which is called at the end;
        - `reset()`, if a call leaves state in the engine for the next. It makes the engine start afresh;
        - `thread_safe = True`, if calls may overlap. Each must then return new arrays, which are not copied;
        - `input_types` and `output_types`, from name to `(dtype, shape)`, for `engine.inputs` and `engine.outputs`.
        """

    def engine_files(self, path: Path) -> Sequence[Path]:
        """For `engine=`: this file, then those beside it that belong to it."""
        return [path]

    def recipes(self) -> Sequence[routes.KnobValues] | None:
        """The low precisions that `routes="auto"` starts with. By default, each other value of `-precision`."""
        return None

    def profile(self, files: list[Path], folder: Path) -> Profiler:
        """Load an engine to time its operators, for an explanation. `folder` is new and empty."""
        raise Unavailable(f"the backend {self.name} has no profiler")

    def _recipes_for_generation(self) -> Sequence[routes.KnobValues] | None:
        """As `recipes`, for the engines of a model that generates."""
        return self.recipes()

    def _lacks_vnni(self) -> bool:
        """Whether the runtime's int8 products can saturate on this CPU."""
        return False

    def _needs_vnni(self, files: list[Path]) -> bool:
        """Whether this engine, as `load` runs it, can give other results on a CPU without VNNI."""
        return False

    def _in_triton(self, files: list[Path], pin: Pin, stated: Signature) -> TritonForm:
        """How Triton can serve this engine, whose source model has the signature `stated`."""
        return TritonForm(obstacle=f"Triton has no backend for the engines of {self.name}")

    @cached_property
    def _is_held_back(self) -> bool:
        """Whether one of `_instruction_limits` has it run as on a CPU without VNNI. A pin must say so."""
        return any(name in os.environ for name in self._instruction_limits) and self._lacks_vnni()

    def _device(self) -> Device:
        target = f"{slug(self.name)}-{cpu_architecture()}"
        runtime = f"{self.name} {self.version()}"
        return Device(Platform(self.name, target, runtime, cpu.model(vnni=not self._is_held_back)))


class GraphBackend(Backend):
    """One of ours that builds from our own rewrites of an ONNX graph, and so takes a precision for each layer.

    Its engine's first file may have any name. `backend="auto"` chooses among these.
    """

    knob_families: Sequence[str] = ()
    """The parts before the colon that only its knobs have."""
    distributions: Sequence[str] = ()
    """Packages that install the runtime under one name, and so overwrite each other."""
    native_knobs_advice = ""
    """What to tell a user who names a knob of the runtime's own database, where it has no database."""
    profile_advice = ""
    """What to tell a user whose profile lacks nodes or precisions."""
    takes_plugins = False
    _takes_groups = True

    @classmethod
    def absence(cls) -> str | None:
        """Why it cannot run here, if that can be told without starting it."""
        return None

    @classmethod
    def tuner_flags(cls, argv: Sequence[str]) -> TunerFlags:
        """Translate the command line in an imported tuning cache into knobs."""
        return TunerFlags()

    @classmethod
    def run_settings(cls, route: routes.KnobValues, folder: Path) -> list[Path]:
        """Write the files that make an imported engine run as this route says."""
        return []

    def load_plugins(self, paths: Sequence[Path]) -> None:
        """Load the libraries of custom operators into this process."""

    def kernels(self) -> dict[str, bytes]:
        """What the latest loads compiled, by the engine's file name. A load starts from its entry here."""
        return {}
