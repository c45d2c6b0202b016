"""An export's assets as a service sees them: checked copies, which stay as they are if the export is overwritten."""

from __future__ import annotations

import weakref
from pathlib import Path

from pytest_gpt.core.problem import Problem
from pytest_gpt.store import export
from pytest_gpt.store.pin import ASSETS, Pin
from pytest_gpt.store.scratch import shared_with_forks


class LoadedAssets:
    """`folder` lasts until `close`, or for as long as this object does, since a service may never close its engine."""

    def __init__(self, exported: Path, pin: Pin) -> None:
        try:
            private = shared_with_forks()
            self.close = weakref.finalize(self, private.close)
            export.copy_checked(exported, pin, [exported / name for name in pin.exported_assets], private.path)
        except OSError as error:
            raise Problem(
                f"the assets of the export {exported} cannot be copied to a temporary folder: {error}",
                "Make them readable, and set TMPDIR to a folder with room for them.",
            ) from None
        self.folder = private.path / ASSETS
