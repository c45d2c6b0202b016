"""A backend in use: all that it returns is checked here, and put in the forms that the rest of the package knows."""

from __future__ import annotations

import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pytest_gpt.backends.float_mode import FloatMode, InOwnMode
from pytest_gpt.backends.protocol import Backend, Device, GraphBackend, Profiler
from pytest_gpt.backends.registry import NO_TELEMETRY, Entry
from pytest_gpt.backends.runner import FunctionRunner, Runner
from pytest_gpt.backends.triton_form import TritonForm
from pytest_gpt.core.engine import Engine, check_names, stored_name
from pytest_gpt.core.explanation import OperatorTime
from pytest_gpt.core.files import lies_under, shown
from pytest_gpt.core.job import Job
from pytest_gpt.core.problem import Problem, reason
from pytest_gpt.core.routes import Knob, KnobValues
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.data.signature import Signature
from pytest_gpt.store.pin import Pin

_KNOB_NAME = re.compile(r"-[^\s=\[\]|]+")
_KNOB_VALUE = re.compile(r"[^\s\[\]|]+")


@dataclass(frozen=True)
class BackendInfo:
    """What a started backend offers, as plain data that a worker can send."""

    device: Device
    knobs: dict[str, Knob]
    """All but `-model` and `-precision:GROUP`, which belong to the declaration."""
    recipes: list[KnobValues]
    formats: tuple[str, ...]
    suffixes: tuple[str, ...]
    by_layer: bool
    """Whether groups and layers can have precisions of their own."""
    takes_plugins: bool
    profiles: bool = False
    profile_advice: str = ""
    threads_knob: str = ""
    recipes_for_generation: list[KnobValues] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.device.platform.backend


class Runtime:
    """Wraps a `Backend`. A fault in what the backend returns becomes a Problem that names its package."""

    def __init__(self, entry: Entry, temporary: str | None = None) -> None:
        """`temporary` is where engines are unpacked, if not in the system's folder."""
        self._entry = entry
        self._temporary = temporary
        try:
            with _no_telemetry():
                kind = FloatMode().run(entry.load)
                if not (isinstance(kind, type) and issubclass(kind, Backend)):
                    raise TypeError(f"{entry.target} is not a subclass of pytest_gpt.Backend")
                self._backend = FloatMode().run(kind)
        except Backend.Unavailable:
            raise
        except Exception as error:
            raise self._broken(f"cannot be loaded: {reason(error)}") from None
        self._backend.name = entry.name
        self._ours = self._backend if isinstance(self._backend, GraphBackend) else None

    def device(self) -> Device:
        """Start the runtime, or raise `Backend.Unavailable`."""
        with _no_telemetry():
            return FloatMode().run(self._backend._device)

    def describe(self, knobs: bool = True) -> BackendInfo:
        """Start the runtime and say what it offers. Without `knobs`, which can take seconds, only its device."""
        backend = self._backend
        device = self.device()
        if not knobs:
            return BackendInfo(device, {}, recipes=[], formats=(), suffixes=(), by_layer=False, takes_plugins=False)
        recipes = self._recipes(backend.recipes())
        return BackendInfo(
            device,
            self.knobs,
            recipes=recipes,
            formats=tuple(backend.formats),
            suffixes=tuple(backend.suffixes),
            by_layer=backend._takes_groups,
            takes_plugins=self._ours is not None and self._ours.takes_plugins,
            profiles=type(backend).profile is not Backend.profile,
            profile_advice=self._ours.profile_advice if self._ours else "",
            threads_knob=backend._threads_knob,
            recipes_for_generation=self._recipes(backend._recipes_for_generation()),
        )

    @cached_property
    def knobs(self) -> dict[str, Knob]:
        with _no_telemetry():
            offered: object = self._backend.knobs()
        if not isinstance(offered, Mapping):
            raise self._broken(f"returned a {type(offered).__name__} from knobs(), not a dict")
        return {name: self._knob(name, values) for name, values in offered.items()}

    def build(self, job: Job) -> Engine:
        """Build the job's route. The engine's files are left in the job's folder, under their hashes."""
        job = replace(job, route=self._whole_route(job), notes=[], recipe={})
        built: object = FloatMode().run(self._backend.build, job)
        listed = [built] if _is_path(built) else built
        if not isinstance(listed, list | tuple) or not listed or not all(map(_is_path, listed)):
            raise self._broken(f"returned no file from build(), but {repr(built)[:60]}")
        paths = [job.folder / path for path in listed]
        for path in paths:
            if not path.is_file():
                raise self._broken(f"returned {path.name} from build(), which is not a file")
        return replace(self._stored(paths, job.folder, job.folder), recipe=job.recipe, notes=job.notes)

    def copy_in(self, paths: Sequence[Path], folder: Path) -> Engine:
        """Copy the user's own engine into a folder. A lone path brings along the files that belong to it."""
        if len(paths) == 1:
            paths = self._backend.engine_files(paths[0])
        return self._stored(paths, paths[0].parent, folder)

    def load(self, engine: Engine, plugins: Sequence[Path], stack: ExitStack) -> Runner:
        """Load an engine, which stays loaded until `stack` closes."""
        mode = FloatMode()
        with _no_telemetry():
            loaded = mode.set_by(lambda: self._backend.load(self._ready_to_load(engine, plugins, stack)))
        if not callable(loaded):
            raise self._broken(f"returned a {type(loaded).__name__} from load(), not a function")
        if not isinstance(loaded, Runner):
            loaded = FunctionRunner(loaded, self._entry.name)
        runner = InOwnMode(loaded, mode)
        stack.callback(runner.close)
        return runner

    def lacks_vnni(self) -> bool:
        """Whether the runtime's int8 products can saturate on this CPU."""
        with _no_telemetry():
            return FloatMode().run(self._backend._lacks_vnni)

    def needs_vnni(self, engine: Engine, plugins: Sequence[Path] = ()) -> bool:
        """Whether an engine's results can be wrong on a CPU without VNNI."""
        with _no_telemetry(), ExitStack() as stack:
            parts = (self._ready_to_load(own, plugins, stack) for own in engine.split().values())
            return any(FloatMode().run(self._backend._needs_vnni, files) for files in parts)

    def in_triton(self, files: list[Path], pin: Pin, stated: Signature) -> TritonForm:
        """How Triton can serve the engine in these files of an export."""
        with _no_telemetry():
            return FloatMode().run(self._backend._in_triton, files, pin, stated)

    def profile(self, engine: Engine, plugins: Sequence[Path], folder: Path, stack: ExitStack) -> Profiler:
        with _no_telemetry():
            return FloatMode().run(lambda: self._backend.profile(self._ready_to_load(engine, plugins, stack), folder))

    def operators(self, profiler: Profiler) -> list[OperatorTime]:
        """End a profile, and check what the backend reports."""
        found = []
        for one in profiler.finish():
            if not (isinstance(one, OperatorTime) and isinstance(one.name, str) and 0 <= one.ms < math.inf):
                raise self._broken(f"profiled {repr(one)[:60]}, which is not a Backend.Operator with a name and a time")
            found.append(replace(one, ms=float(one.ms)))
        return found

    def kernels(self) -> dict[str, bytes]:
        if self._ours is None:
            return {}
        return self._ours.kernels()

    def _recipes(self, recipes: Sequence[KnobValues] | None) -> list[KnobValues]:
        if recipes is not None:
            return list(recipes)
        precision = self.knobs.get("-precision")
        if precision is None:
            return []
        return [{"-precision": value} for value in precision.promising]

    def _whole_route(self, job: Job) -> KnobValues:
        """The job's route as a backend expects it: with the defaults added, and each value in its usual spelling."""
        group_knobs = {f"-precision:{group}" for group in job.groups}
        route = {name: knob.default for name, knob in self.knobs.items() if not knob.native and name not in group_knobs}
        for name, value in job.route.items():
            if name in self.knobs:
                value = self.knobs[name].meaning(value)
            route[name] = value
        return route

    def _ready_to_load(self, engine: Engine, plugins: Sequence[Path], stack: ExitStack) -> list[Path]:
        """The engine's files under their own names, with its plugins loaded."""
        if self._ours:
            self._ours.load_plugins(plugins)
        return self._unpacked(engine, stack)

    def _unpacked(self, engine: Engine, stack: ExitStack) -> list[Path]:
        if not engine.names:
            return list(engine.paths)
        folder = tempfile.TemporaryDirectory(prefix="pytest-gpt-", dir=self._temporary, ignore_cleanup_errors=True)
        return engine.unpack(Path(stack.enter_context(folder)))

    def _knob(self, name: object, values: object) -> Knob:
        """One entry of the backend's `knobs()`, which is a `Knob` or a list of values with the default first."""
        if isinstance(values, Knob):
            return values
        if not isinstance(name, str) or not _KNOB_NAME.fullmatch(name) or name == "-model":
            raise self._broken(f'has a knob named {name!r}, where a name such as "-{self._entry.name}:fuse" belongs')
        listed = tuple(values) if isinstance(values, list | tuple) else ()
        if not listed or not all(isinstance(value, str) and _KNOB_VALUE.fullmatch(value) for value in listed):
            raise self._broken(f'gives {name} the values {values!r}, where a list such as ["off", "on"] belongs')
        return Knob(listed[0], listed, promising=listed[1:])

    def _stored(self, paths: Sequence[Path], home: Path, folder: Path) -> Engine:
        """Put the files into `folder` under their hashes. Their own names are their paths from `home`."""
        paths = list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths))
        names = [shown(path, home) for path in paths]
        try:
            check_names(names)
        except ValueError as error:
            raise Problem(str(error), "Rename the file.") from None
        stored = [folder / stored_name(path) for path in paths]
        # Links first, while what they lead to is still there.
        for path, place in sorted(zip(paths, stored, strict=True), key=lambda pair: not pair[0].is_symlink()):
            if path.is_symlink() or not lies_under(path, folder):
                shutil.copyfile(path, place)
            else:
                path.replace(place)
        # Our backends take any name for the first file. If the others are named by their hashes, no name matters.
        if self._ours and names[1:] == [path.name for path in stored[1:]]:
            return Engine.of(stored)
        return Engine.of(stored, names)

    def _broken(self, fault: str) -> Problem:
        entry = self._entry
        advice = f"Repair or upgrade the package {entry.package}; pytest_gpt.testing.BackendContract tests a backend."
        return Problem(f"the backend {entry.name} {fault}", advice, verdict=Verdict.UNAVAILABLE)


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


@contextmanager
def _no_telemetry() -> Iterator[None]:
    """Set the variables that turn telemetry off while a runtime starts, and then restore the environment."""
    added = [name for name in NO_TELEMETRY if name not in os.environ]
    os.environ.update({name: NO_TELEMETRY[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
