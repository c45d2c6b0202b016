"""Named arrays in a zip of `.npy` files: no pickle, one entry in memory at a time, the same bytes every time."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType

import numpy as np

from pytest_gpt.core.metrics import Array, Arrays

FORMAT = 1
_INDEX = "index.json"


def dtype_named(name: str) -> np.dtype[np.generic]:
    """NumPy's dtype, or that of `ml_dtypes` (which ONNX installs) for bfloat16 and the like."""
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        kind: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(kind)


def write_archive(path: Path, entries: Iterable[tuple[str, Arrays]]) -> None:
    index: dict[str, list[tuple[str, str]]] = {}
    with zipfile.ZipFile(path, "w") as archive:
        for key, arrays in entries:
            index[key] = []
            for position, (name, array) in enumerate(arrays.items()):
                kind = "string" if array.dtype.kind in "OSU" else array.dtype.name
                if kind == "string":
                    array = array.astype(str)
                elif array.dtype.isbuiltin == 2:
                    array = array.view(f"u{array.itemsize}")
                index[key].append((name, kind))
                with archive.open(_member(f"{key}/{position}.npy"), "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, np.asarray(array, order="C"), allow_pickle=False)
        archive.writestr(_member(_INDEX), json.dumps({"format": FORMAT, "entries": index}))


def _member(name: str) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name)
    info.create_system = 3
    return info


class Archive:
    """Reads what `write_archive` wrote."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._zip = zipfile.ZipFile(path)
        self.entries: dict[str, list[list[str]]] = json.loads(self._zip.read(_INDEX))["entries"]

    def __getitem__(self, key: str) -> dict[str, Array]:
        arrays = {}
        for position, (name, kind) in enumerate(self.entries[key]):
            with self._zip.open(f"{key}/{position}.npy") as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
            arrays[name] = array.astype(object) if kind == "string" else array.view(dtype_named(kind))
        return arrays

    def __enter__(self) -> Archive:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._zip.close()
