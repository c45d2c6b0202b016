"""An export's assets as a service sees them: checked copies, which stay as they are if the export is overwritten."""

from __future__ import annotations

import weakref
from pathlib import Path

from pytest_gpt.core.problem import Problem
from pytest_gpt.store import export
from pytest_gpt.store.pin import ASSETS, Pin
from pytest_gpt.store.scratch import Scratch


class LoadedAssets:
    """`folder` is None for an export without assets. It lasts until `close`, or for as long as this object does."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self._remove: weakref.finalize[[], LoadedAssets] | None = None

    @classmethod
    def of(cls, folder: Path, pin: Pin) -> LoadedAssets:
        assets = cls()
        if not pin.matched.assets:
            return assets
        try:
            private = Scratch()
            assets._remove = weakref.finalize(assets, private.close)
            export.copy_checked(folder, pin, [folder / name for name in pin.exported_assets], private.path)
        except OSError as error:
            raise Problem(
                f"the assets of the export {folder} cannot be copied to a temporary folder: {error}",
                "Make them readable, and set TMPDIR to a folder with room for them.",
            ) from None
        assets.folder = private.path / ASSETS
        return assets

    def close(self) -> None:
        if self._remove:
            self._remove()


class WithAssets:
    """An engine, or the mapping of an engine's parts."""

    _assets = LoadedAssets()

    @property
    def assets(self) -> Path | None:
        """The folder with the guard's `assets=`, until the engine is closed. None if it had none."""
        return self._assets.folder
