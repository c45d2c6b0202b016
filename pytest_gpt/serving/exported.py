"""Loading an export's engines so that they give what was checked, whatever happens to the folder."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pytest_gpt.backends import cpu
from pytest_gpt.backends.registry import Entry
from pytest_gpt.backends.runner import Runner
from pytest_gpt.backends.runtime import Runtime
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem
from pytest_gpt.store import export, scratch
from pytest_gpt.store.pin import Pin


class ExportRuntime(Runtime):
    """The runtime of one export."""

    def __init__(self, entry: Entry, pin: Pin, folder: Path) -> None:
        super().__init__(entry)
        self._pin, self._folder = pin, folder
        self._backend._checked_without_vnni = cpu.lacked_vnni(pin.matched.platform.device)
        self._backend._checked_shapes = pin.matched.shapes

    def load(self, engine: Engine, plugins: Sequence[Path], stack: ExitStack) -> Runner:
        """A runtime may map a file or read it late, so it gets copies. They last until `stack` closes."""
        try:
            scratch.remove_abandoned()
            private = scratch.Scratch()
            # A service may never close its engine. The copies then go with this object, or as Python exits.
            owner = stack.enter_context(ExitStack())
            owner.callback(weakref.finalize(owner, private.close))
            copy = Engine(export.copy_checked(self._folder, self._pin, engine.files, private.path))
        except OSError as error:
            raise Problem(
                f"the export {self._folder} cannot be copied to a temporary folder: {error}",
                "Make its files readable, and set TMPDIR to a folder with room for them.",
            ) from None
        self._refuse_weaker_cpu(copy)
        return super().load(copy, plugins, stack)

    def _refuse_weaker_cpu(self, engine: Engine) -> None:
        checked = self._pin.matched.platform.device
        if cpu.lacked_vnni(checked, self.device().platform.device):  # Any saturation was part of the check.
            return
        if self.lacks_vnni() and self.needs_vnni(engine):
            raise Problem(
                f"the int8 engine in {self._folder} can give wrong results on this CPU: its products saturate without "
                f"VNNI, and it was checked on {checked}",
                "Tune and export it with -int8:reduce_range=on in routes=, or quantise your own engine's weights to 7 "
                "bits. Or tune and export it on this machine.",
            )
