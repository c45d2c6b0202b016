"""Named arrays in a zip of `.npy` files: no pickle, one entry in memory at a time, the same bytes every time."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.problem import Problem, reason
from pytest_gpt.core.verdicts import Verdict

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
    with archive_writer(path) as add:
        for key, arrays in entries:
            add(key, arrays)


@contextmanager
def archive_writer(path: Path) -> Iterator[Callable[[str, Arrays], None]]:
    """Gives a function that adds one entry. The archive is whole once the block has ended."""
    index: dict[str, list[tuple[str, str]]] = {}
    with zipfile.ZipFile(path, "w") as archive:

        def add(key: str, arrays: Arrays) -> None:
            index[key] = []
            for position, (name, array) in enumerate(arrays.items()):
                kind, array = _storable(array)
                index[key].append((name, kind))
                with archive.open(_member(f"{key}/{position}.npy"), "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, np.asarray(array, order="C"), allow_pickle=False)

        yield add
        archive.writestr(_member(_INDEX), json.dumps({"format": FORMAT, "entries": index}))


def _storable(array: Array) -> tuple[str, Array]:
    """The name of an array's type, and the array in a type that a `.npy` file holds without pickle."""
    if array.dtype.kind in "OSU":
        return "string", array.astype(str)
    if array.dtype.isbuiltin == 2:  # A type that a package added to NumPy, such as bfloat16.
        return array.dtype.name, array.view(f"u{array.itemsize}")
    return array.dtype.name, array


def _member(name: str) -> zipfile.ZipInfo:
    """A zip entry with a fixed date and system, so that the archive's bytes are the same everywhere."""
    info = zipfile.ZipInfo(name)
    info.create_system = 3
    return info


class Archive:
    """Reads what `write_archive` wrote."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading(), ExitStack() as stack:
            self._zip = stack.enter_context(zipfile.ZipFile(path))
            self.entries = self._index()
            stack.pop_all()

    def __getitem__(self, key: str) -> dict[str, Array]:
        entry = self.entries[key]
        arrays = {}
        with self._reading():
            for position, (name, kind) in enumerate(entry):
                with self._zip.open(f"{key}/{position}.npy") as file:
                    array = np.lib.format.read_array(file, allow_pickle=False)
                if kind == "string":
                    arrays[name] = array.astype(object)
                else:
                    arrays[name] = array.view(dtype_named(kind))
        return arrays

    def _index(self) -> dict[str, list[list[str]]]:
        # Nothing is compressed, so no entry can unpack to more than the file's own size.
        if any(member.compress_type != zipfile.ZIP_STORED for member in self._zip.infolist()):
            raise ValueError("it has a compressed entry")
        index = json.loads(self._zip.read(_INDEX))
        if index["format"] > FORMAT:
            headline = f"{self.path.name} has format {index['format']}, from a newer pytest-gpt"
            raise Problem(headline, "Upgrade pytest-gpt.", verdict=Verdict.BROKEN_PIN)
        entries: dict[str, list[list[str]]] = index["entries"]
        for entry in entries.values():
            if not all(isinstance(name, str) and isinstance(kind, str) for name, kind in entry):
                raise ValueError("its index has an entry that is not a name and a type")
        return entries

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (Problem, FileNotFoundError, PermissionError):
            raise
        except Exception as error:  # zipfile and NumPy have a dozen kinds between them.
            raise Problem(
                f"{self.path.name} cannot be read as an archive of arrays: {reason(error, 200)}",
                "If a pin names it, restore the pin from version control, or delete it and pin again.",
                verdict=Verdict.BROKEN_PIN,
            ) from None

    def __enter__(self) -> Archive:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._zip.close()
