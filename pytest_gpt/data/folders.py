"""Which files and folders hold data, and which one-array files belong to one sample, going by their names."""

from __future__ import annotations

import glob
import heapq
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pytest_gpt.core.files import lies_under
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.data import formats

_REFERENCE = re.compile(r"(?<![a-z])(out|output|ref|reference|expected|golden|target|label|logit|y)s?(?![a-z])", re.I)
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "lost+found"}


def is_pattern(text: str) -> bool:
    return bool(re.search(r"[*?\[]", text))


def matches(pattern: str, base: Path) -> list[Path]:
    """The paths that a recursive glob matches.

    `glob.glob` itself would follow a loop of links, and enter a folder once under each of its names.
    """
    found = [base]
    for component in Path(pattern).parts:
        folders = [path for path in found if os.path.isdir(path)]
        if component == "**":
            found = list(tree(folders))
            continue
        found = []
        for folder in _distinct(folders):
            found += _matches_in(folder, component)
    if pattern.endswith(("/", os.sep)):
        return [path for path in found if os.path.isdir(path)]
    return found


def _matches_in(folder: Path, component: str) -> list[Path]:
    if is_pattern(component):
        paths = [folder / name for name in glob.glob(component, root_dir=folder)]
        return [path for path in paths if not _is_clutter(path)]
    if os.path.lexists(folder / component):
        return [folder / component]
    return []


def tree(tops: Iterable[Path]) -> set[Path]:
    """These folders and all below them, each once. Of several paths to one, that with the fewest links counts."""
    waiting = sorted((int(top.is_symlink()), top) for top in tops)
    found: dict[str, Path] = {}
    while waiting:
        links, folder = heapq.heappop(waiting)
        real = os.path.realpath(folder)
        if real in found:
            continue
        found[real] = folder
        with suppress(OSError):  # Whoever reads the folder reports it.
            for entry in entries(folder):
                if os.path.isdir(entry):
                    heapq.heappush(waiting, (links + entry.is_symlink(), entry))
    return set(found.values())


def entries(folder: Path) -> list[Path]:
    """What a folder holds, without hidden files and clutter."""
    return [entry for entry in folder.iterdir() if not entry.name.startswith(".") and not _is_clutter(entry)]


def is_wanted_file(path: Path) -> bool:
    """Whether to read this path as a file of samples."""
    if formats.is_data_file(path):
        return not os.path.isdir(path)
    try:
        path.stat()
    except OSError as error:
        # A broken link without a suffix may stand for a folder of samples. Reading it tells the user that it is broken.
        return isinstance(error, FileNotFoundError) and not path.suffix
    return False


def _distinct(folders: list[Path]) -> list[Path]:
    """Drop the paths that lead to the same folder as another. A real folder wins over a link to it."""
    found: dict[str, Path] = {}
    for folder in sorted(folders, key=lambda folder: (folder.is_symlink(), folder)):
        found.setdefault(os.path.realpath(folder), folder)
    return list(found.values())


def _is_clutter(path: Path) -> bool:
    """Whether an operating system left this about, or it is a link back to a folder above it."""
    if path.name in _SYSTEM_FOLDERS or path.name.startswith("._"):
        return True
    if not (os.path.islink(path) and os.path.isdir(path)):
        return False
    return any(lies_under(above, path) for above in Path(os.path.abspath(path)).parents)


def samples_in(arrays: Sequence[Path], listed: bool, what: str) -> list[dict[str, Path]]:
    """Group the one-array files of a folder into samples, and return each sample's files by key.

    The list is empty if every file is a sample of its own, as 0.npy and 1.npy are. That also holds for files that a
    glob has `listed`, unless some look like references.
    """
    one_sample = [{path.stem: path for path in arrays}]
    if arrays and all(path.suffix == ".pb" for path in arrays) and not listed:  # ONNX's test_data_set_0
        return one_sample
    kinds = {_kind(path) for path in arrays}
    has_references = any(_REFERENCE.search(kind) for kind in kinds)
    if len(kinds) < 2 or (listed and not has_references):
        return []
    if len(kinds) == len(arrays):  # ids.npy and mask.npy
        return one_sample
    by_number: dict[tuple[str, ...], dict[str, Path]] = {}
    for path in arrays:
        numbers = tuple(re.findall(r"\d+", path.stem))
        by_number.setdefault(numbers, {})[_kind(path)] = path
    numbered = list(by_number.values())
    every_file_is_used = sum(map(len, numbered)) == len(arrays)
    if every_file_is_used and all(len(sample) == len(kinds) for sample in numbered):  # x_0, y_0, x_1, y_1
        return numbered
    if all(re.fullmatch(r"(input|output)_\d+", path.stem) for path in arrays):  # input_0, input_1, output_0
        return one_sample
    if has_references:
        raise Problem(
            f"{what}: {listing([path.name for path in arrays])} look like inputs and references, and do not pair up",
            "Give each number one file of each kind, or save each sample as one .npz file.",
        )
    return []


def _kind(path: Path) -> str:
    """A file's name without its numbers: "mask" for mask_07.npy."""
    return re.sub(r"\d+", "", path.stem).strip("_-. ")
