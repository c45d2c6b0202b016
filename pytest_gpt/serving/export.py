"""Opening an export so that its engines give the results that were checked, whatever later happens to the folder."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pytest_gpt.backends import cpu, registry
from pytest_gpt.backends.protocol import Unavailable
from pytest_gpt.backends.runtime import Runtime
from pytest_gpt.core import files
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem, listing, reason
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.data.signature import Signature
from pytest_gpt.models import outline
from pytest_gpt.serving.assets import LoadedAssets
from pytest_gpt.serving.loaded import LoadedEngine, LoadedParts
from pytest_gpt.store import export, scratch
from pytest_gpt.store.pin import Pin

PathLike = str | os.PathLike[str]


def open_export(
    folder: PathLike,
    plugins: PathLike | Sequence[PathLike],
    *,
    threads: int | None = None,
    outputs_on_device: bool = False,
) -> LoadedEngine | LoadedParts:
    """Load an export's engine, or each of its parts.

    Raises:
        Problem: The export or a plugin is refused: it is damaged, or is not for this machine.
        RuntimeError: Nothing is wrong with the files, but the runtime cannot load them.
    """
    path = Path(folder).expanduser()
    pin = export.read_pin(path)
    runtime = _start_runtime(pin, path)
    if threads is not None:
        runtime.use_threads(threads)
    libraries = _checked_plugins(pin, plugins)
    engines = Engine.of([path / name for name in pin.exported], parts=pin.engine_parts).split()

    def load_part(part: str) -> LoadedEngine:
        with ExitStack() as copies:
            return LoadedEngine.load(
                runtime,
                runtime.private_copy(engines[part], libraries, copies),
                libraries,
                _model_signature(pin, part),
                name=part or "engine",
                is_own=pin.matched.supplied,
                valid=outline.valid_shapes(pin, part),
                model=pin.models_digest,
                outputs_on_device=outputs_on_device,
                files=copies,
            )

    assets = LoadedAssets(path, pin) if pin.matched.assets else None
    try:
        loaded = LoadedParts(load_part, engines) if pin.engine_parts else load_part("")
        if assets:
            loaded.take_assets(assets)
        return loaded
    except Exception as error:  # Each runtime has exceptions of its own.
        if isinstance(error, Problem) and error.verdict is Verdict.INVALID:
            raise
        advice = _advice_for_failed_load(pin, libraries)
        raise RuntimeError(f"The engine in {path} does not load: {reason(error)}\n\n{advice}") from None


def _start_runtime(pin: Pin, folder: Path) -> ExportRuntime:
    """Start the export's backend. Refuse another target, and warn of another version of the runtime."""
    checked = pin.matched.platform
    if checked.backend not in registry.names():
        raise Problem(
            f"the export {folder} is for the backend {checked.backend}, which is not installed",
            "Install the package that offers it.",
        )
    advice = "Load it where it was made for, or tune and export it on this machine."
    cannot_run = f"the export {folder} is for {checked.target}, which cannot run here"
    try:
        runtime = ExportRuntime(registry.find(checked.backend), pin, folder)
        here = runtime.device().platform
    except Problem:
        raise
    except Unavailable as error:
        raise Problem(f"{cannot_run}: {error}", advice) from None
    except Exception as error:
        raise Problem(f"{cannot_run}: {reason(error)}", advice) from None
    # Releases before 0.4.0 gave all CPUs with SVE one target. The same model of CPU has the same width.
    is_same_arm_cpu = checked.target.endswith("-sve") and here.device == checked.device
    if here.target != checked.target and not is_same_arm_cpu:
        raise Problem(f"the export {folder} is for {checked.target}, and this is {here.target}", advice)
    if here.runtime != checked.runtime:
        message = f"The engine in {folder} was checked with {checked.runtime}, and runs with {here.runtime}."
        # The level is that of the line that called load().
        warnings.warn(f"{message} Its accuracy and speed may differ.", stacklevel=4)
    return runtime


def _checked_plugins(pin: Pin, given: PathLike | Sequence[PathLike]) -> list[Path]:
    """The paths of the given plugin libraries. Each must be one that the engine was checked with."""
    if isinstance(given, str | os.PathLike):
        given = [given]
    paths = [Path(path).expanduser().absolute() for path in given]
    pinned_hashes = {plugin.sha256 for plugin in pin.matched.plugins}
    for path in paths:
        files.require_file(path, path.name, "plugins")
        if files.sha256(path) not in pinned_hashes:
            raise Problem(
                f"plugins: the engine was not checked with this {path.name}",
                f"Give the guard's: {_plugin_names(pin) or 'none'}.",
            )
    return paths


def _plugin_names(pin: Pin) -> str:
    return listing([plugin.name for plugin in pin.matched.plugins])


def _model_signature(pin: Pin, part: str) -> Signature | None:
    """The inputs and outputs of a part's source model, if the pin recorded them."""
    own_pin = pin.of_part(part) if part else pin
    recorded = pin.outlines.get(own_pin.matched.reference)
    if not recorded:
        return None
    return outline.signature(recorded)


def _advice_for_failed_load(pin: Pin, libraries: Sequence[Path]) -> str:
    if len(libraries) < len(pin.matched.plugins):
        return f"Give its libraries as plugins=: {_plugin_names(pin)}."
    return f"It was checked with {pin.matched.platform.runtime}. Install that, or tune and export it again."


class ExportRuntime(Runtime):
    """A runtime for one export. It makes checked copies of the files, and refuses a CPU on which they are wrong."""

    def __init__(self, entry: registry.Entry, pin: Pin, folder: Path) -> None:
        super().__init__(entry)
        self._pin = pin
        self._folder = folder
        self._backend._checked_without_vnni = cpu.lacked_vnni(pin.matched.platform.device)
        self._backend._checked_shapes = pin.matched.shapes
        self._backend._is_served = True

    def use_threads(self, count: int) -> None:
        """Load with this many threads for a call, in place of the route's count."""
        backend = self._backend
        if not backend.takes_threads:
            raise Problem(
                f"threads= cannot be applied to an engine of the backend {backend.name}",
                "Leave it out. If the backend has a knob for threads, set that in routes= and tune again.",
            )
        backend.threads = count

    def private_copy(self, engine: Engine, plugins: Sequence[Path], stack: ExitStack) -> Engine:
        """Copies that last until `stack` closes, since a runtime may map a file or read it late."""
        try:
            scratch.remove_abandoned()
            private = scratch.shared_with_forks()
            # A service may never close its engine. The copies then go with this object, or as Python exits.
            owner = stack.enter_context(ExitStack())
            owner.callback(weakref.finalize(owner, private.close))
            copy = Engine.of(export.copy_checked(self._folder, self._pin, engine.paths, private.path))
        except OSError as error:
            raise Problem(
                f"the export {self._folder} cannot be copied to a temporary folder: {error}",
                "Make its files readable, and set TMPDIR to a folder with room for them.",
            ) from None
        self._refuse_weaker_cpu(copy, plugins)
        return copy

    def _refuse_weaker_cpu(self, engine: Engine, plugins: Sequence[Path]) -> None:
        checked = self._pin.matched.platform.device
        if cpu.lacked_vnni(checked, self.device().platform.device):  # Any saturation was part of the check.
            return
        if self.lacks_vnni() and self.needs_vnni(engine, plugins):
            raise Problem(
                f"the int8 engine in {self._folder} can give wrong results on this CPU: its products saturate without "
                f"VNNI, and it was checked on {checked}",
                "Tune and export it with -int8:reduce_range=on in routes=, or quantise your own engine's weights to 7 "
                "bits. Or tune and export it on this machine.",
            )
