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
    """As a recursive `glob.glob`, which would follow a loop of links, and enter a folder under each of its names."""
    found = [base]
    for part in Path(pattern).parts:
        folders = [path for path in found if os.path.isdir(path)]
        if part == "**":
            found = list(tree(folders))
        elif is_pattern(part):
            named = (folder / name for folder in _distinct(folders) for name in glob.glob(part, root_dir=folder))
            found = [path for path in named if not _is_clutter(path)]
        else:
            found = [folder / part for folder in _distinct(folders) if os.path.lexists(folder / part)]
    return [path for path in found if os.path.isdir(path) or not pattern.endswith(("/", os.sep))]


def tree(tops: Iterable[Path]) -> set[Path]:
    """These folders and all below them. One with several names has that with the fewest links."""
    waiting = sorted((int(top.is_symlink()), top) for top in tops)
    found: dict[str, Path] = {}
    while waiting:
        links, folder = heapq.heappop(waiting)
        if (real := os.path.realpath(folder)) in found:
            continue
        found[real] = folder
        with suppress(OSError):  # Whoever reads the folder reports it.
            for entry in filter(os.path.isdir, entries(folder)):
                heapq.heappush(waiting, (links + entry.is_symlink(), entry))
    return set(found.values())


def entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not entry.name.startswith(".") and not _is_clutter(entry)]


def is_wanted_file(path: Path) -> bool:
    """A link to nothing that has no suffix may stand for a folder of samples, so it is read, and fails."""
    if formats.is_data_file(path):
        return not os.path.isdir(path)
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError) and not path.suffix
    return False


def _distinct(folders: list[Path]) -> list[Path]:
    found: dict[str, Path] = {}
    for folder in sorted(folders, key=lambda folder: (folder.is_symlink(), folder)):
        found.setdefault(os.path.realpath(folder), folder)
    return list(found.values())


def _is_clutter(path: Path) -> bool:
    """What an operating system leaves about, or a link back to a folder that it was reached through."""
    if path.name in _SYSTEM_FOLDERS or path.name.startswith("._"):
        return True
    if not (os.path.islink(path) and os.path.isdir(path)):
        return False
    return any(lies_under(above, path) for above in Path(os.path.abspath(path)).parents)


def samples_in(arrays: Sequence[Path], listed: bool, what: str) -> list[dict[str, Path]]:
    """Each sample's files by key; nothing if every file is a sample of its own, as 0.npy and 1.npy are.

    Files that a glob has `listed` are samples of their own, unless some look like references.
    """
    if arrays and all(path.suffix == ".pb" for path in arrays) and not listed:
        return [{path.stem: path for path in arrays}]
    kinds = {_kind(path) for path in arrays}
    has_references = any(_REFERENCE.search(kind) for kind in kinds)
    if len(kinds) < 2 or (listed and not has_references):
        return []
    if len(kinds) == len(arrays):  # ids.npy and mask.npy
        return [{path.stem: path for path in arrays}]
    numbered: dict[tuple[str, ...], dict[str, Path]] = {}
    for path in arrays:
        numbered.setdefault(tuple(re.findall(r"\d+", path.stem)), {})[_kind(path)] = path
    if len(numbered) * len(kinds) == len(arrays) == sum(map(len, numbered.values())):  # x_0, y_0, x_1, y_1
        return list(numbered.values())
    if all(re.fullmatch(r"(input|output)_\d+", path.stem) for path in arrays):  # input_0, input_1, output_0
        return [{path.stem: path for path in arrays}]
    if has_references:
        raise Problem(
            f"{what}: {listing([path.name for path in arrays])} look like inputs and references, and do not pair up",
            "Give each number one file of each kind, or save each sample as one .npz file.",
        )
    return []


def _kind(path: Path) -> str:
    return re.sub(r"\d+", "", path.stem).strip("_-. ")
